"""Matrix products in int8, with one activation scale per row, so that a row's result is independent of its batch.

`DynamicQuantizeLinear` has one scale for the whole tensor, so the scales are computed by separate operators.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from keras_align.exporting.onnx.graph_utils import (
    create_int_constant,
    get_first_producer_input,
    get_traced_shape,
    replace_node,
)

_MIN_ROW_SCALE = np.float32(1e-30)  # keeps an all-zero row finite
_ZERO_POINT = np.uint8(128)  # x86 kernels multiply unsigned activations by signed weights


class QuantizedMatrix(NamedTuple):
    """An int8 matrix (input channels, output channels)."""

    integers: ir.Value
    scales: ir.Value  # one per output channel
    input_scales: ir.Value | None  # one per input channel, applied to the activations


class _QuantizedRows(NamedTuple):
    """The matrix `(integers − zero_point) · scales`."""

    integers: ir.Value
    zero_point: ir.Value | None
    scales: ir.Value  # one per row


def replace_with_integer_matmuls(graph: ir.Graph, kernels: Mapping[ir.Value, QuantizedMatrix]) -> None:
    """Replaces each `MatMul` whose right operand is a key of `kernels`. Products of one input quantize it once."""
    quantized_inputs: dict[tuple[ir.Value, ir.Graph | None], _QuantizedRows] = {}
    for node in list(graph.all_nodes()):
        if node.op_type != "MatMul" or node.inputs[1] not in kernels:
            continue
        x, weight = node.inputs
        assert x is not None and weight is not None
        kernel = kernels[weight]
        is_matrix = len(get_traced_shape(x)) == 2
        tape = ir.tape.Tape()
        if kernel.input_scales is not None:
            x = tape.op("Mul", [x, kernel.input_scales])
        if (x, node.graph) not in quantized_inputs:
            quantized_inputs[x, node.graph] = _quantize_rows(x, is_matrix, tape)
        rows = quantized_inputs[x, node.graph]
        product = tape.op("MatMulInteger", [rows.integers, kernel.integers, rows.zero_point])
        output = tape.op("Mul", [tape.op("DequantizeLinear", [product, rows.scales], {"axis": 0}), kernel.scales])
        if not is_matrix:
            leading_shape = tape.op("Shape", [_get_preactivation(x) or x], {"end": -1})
            shape = tape.op("Concat", [leading_shape, tape.op("Shape", [kernel.scales])], {"axis": 0})
            output = tape.op("Reshape", [output, shape], {"allowzero": 1})
        output.meta.update(node.outputs[0].meta)
        replace_node(node, tape.nodes, output)


def _quantize_rows(x: ir.Value, is_matrix: bool, tape: ir.tape.Tape) -> _QuantizedRows:
    # After a ReLU, all 255 levels go to the positive values, and saturation at 0 replaces the `Relu` node.
    preactivation = _get_preactivation(x)
    matrix = preactivation or x
    if not is_matrix:
        matrix = tape.op("Flatten", [matrix], {"axis": -1})
    magnitudes = matrix if preactivation else tape.op("Abs", [matrix])
    maxima = tape.op("ReduceMax", [magnitudes, create_int_constant(tape, 1)], {"keepdims": 0})
    scales = tape.op("Mul", [maxima, _create_constant(tape, np.float32(1 / (255 if preactivation else 127)))])
    scales = tape.op("Clip", [scales, _create_constant(tape, _MIN_ROW_SCALE)])
    if preactivation:
        return _QuantizedRows(tape.op("QuantizeLinear", [matrix, scales], {"axis": 0}), None, scales)
    zero_point = _create_constant(tape, _ZERO_POINT)
    # Each row needs its own copy of the zero point. Quantizing with the largest scale gives them in one operator.
    max_scale = _create_constant(tape, np.finfo(np.float32).max)
    row_zero_points = tape.op("QuantizeLinear", [scales, max_scale, zero_point])
    integers = tape.op("QuantizeLinear", [matrix, scales, row_zero_points], {"axis": 0})
    return _QuantizedRows(integers, zero_point, scales)


def _get_preactivation(x: ir.Value) -> ir.Value | None:
    return get_first_producer_input(x, "Relu")


def _create_constant(tape: ir.tape.Tape, value: np.generic) -> ir.Value:
    return tape.op("Constant", [], {"value": ir.tensor(np.asarray(value))})
