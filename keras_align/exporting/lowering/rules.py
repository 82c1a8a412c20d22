"""Which operation is replaced for which format."""

from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from keras_align.exporting.lowering import elementwise, indexing, kernels, reductions
from keras_align.exporting.lowering.nodes import Node

_ONNX = ("onnx",)
_LITERT = ("litert",)
_BOTH = (*_ONNX, *_LITERT)


class Rule(NamedTuple):
    """The replacement of an operation that has one output.

    Attributes:
        op_type: The TensorFlow op.
        format_names: The formats that need the replacement.
        compute: Takes the node and its input tensors, and returns its output.
        applies_to: Returns whether a node of that op needs the replacement.
        replaces_producer: Whether `compute` takes the inputs of the node's producer instead of the node's own.
    """

    op_type: str
    format_names: tuple[str, ...]
    compute: Callable[..., tf.Tensor]
    applies_to: Callable[[Node], bool] = lambda node: True
    replaces_producer: bool = False


_RULES = (
    Rule("Bitcast", _BOTH, elementwise.compute_float_sign_bit, elementwise.is_cast_for_sign_bit),
    Rule("BitwiseAnd", _BOTH, elementwise.compute_integer_sign_bit, elementwise.is_sign_bit_mask),
    Rule("Cumprod", _BOTH, indexing.compute_cumulative_product, indexing.has_constant_axis),
    Rule("GatherV2", _LITERT, kernels.gather_with_flat_indices, kernels.has_static_index_matrix),
    Rule("LogSoftmax", _LITERT, kernels.compute_log_softmax),
    Rule("MatrixBandPart", _BOTH, indexing.select_band),
    Rule("Pad", _LITERT, kernels.pad_at_rank_4, kernels.pads_static_low_rank),
    Rule("StridedSlice", _LITERT, indexing.slice_and_expand, indexing.adds_axes_to_dynamic_shape),
    Rule("StridedSlice", _LITERT, kernels.slice_and_squeeze, kernels.removes_static_axes),
    Rule("XlaDynamicUpdateSlice", _ONNX, kernels.update_static_slice, kernels.updates_one_static_axis),
    Rule("XlaDynamicUpdateSlice", _ONNX, indexing.update_slice),
    Rule("Roll", _BOTH, indexing.roll, indexing.has_constant_axis),
    Rule("MatrixDiagPartV3", _LITERT, indexing.gather_diagonal, indexing.has_one_constant_diagonal),
    Rule("DenseBincount", _BOTH, indexing.count_bins, indexing.has_known_weight_count),
    Rule("Bucketize", _ONNX, elementwise.count_boundaries_below),
    Rule("TruncateMod", _BOTH, elementwise.compute_truncated_remainder),
    Rule("IsFinite", _LITERT, elementwise.compare_with_infinity),
    Rule("IsInf", _LITERT, elementwise.detect_infinity),
    Rule("ResizeNearestNeighbor", _ONNX, indexing.gather_nearest_pixels, indexing.samples_pixel_centers),
    Rule("Erf", _LITERT, elementwise.compute_erf, elementwise.is_outside_gelu),
    Rule("Erfc", _LITERT, elementwise.compute_erfc, elementwise.is_outside_gelu),
    Rule("Softplus", _LITERT, elementwise.compute_softplus),
    Rule("Sinh", _LITERT, elementwise.compute_sinh),
    Rule("Cosh", _LITERT, elementwise.compute_cosh),
    Rule("Tan", _LITERT, elementwise.compute_tan),
    Rule("Asin", _LITERT, elementwise.compute_asin),
    Rule("Acos", _LITERT, elementwise.compute_acos),
    Rule("Atan", _LITERT, elementwise.compute_atan),
    Rule("Asinh", _LITERT, elementwise.compute_asinh),
    Rule("Acosh", _LITERT, elementwise.compute_acosh),
    Rule("Atanh", _LITERT, elementwise.compute_atanh),
    *(
        Rule(op_type, _LITERT, elementwise.compute_in_float32, elementwise.is_float64_position)
        for op_type in elementwise.FLOAT64_OPERATIONS
    ),
    Rule("Einsum", _LITERT, reductions.multiply_with_broadcasting, reductions.is_einsum_without_contraction),
    Rule("MaxPool3D", _LITERT, reductions.pool_volume, reductions.is_channels_last_volume),
    Rule("AvgPool3D", _LITERT, reductions.pool_volume, reductions.is_channels_last_volume),
    *(
        Rule(op_type, _ONNX, reductions.compute_fourier_part, reductions.is_part_of_short_transform, True)
        for op_type in ("Real", "Imag", "ComplexAbs")
    ),
)


def get_rules(format_name: str) -> dict[str, list[Rule]]:
    """Returns the rules of a format, by op type."""
    rules: dict[str, list[Rule]] = {}
    for rule in _RULES:
        if format_name in rule.format_names:
            rules.setdefault(rule.op_type, []).append(rule)
    return rules
