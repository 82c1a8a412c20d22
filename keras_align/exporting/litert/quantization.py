"""Stores the weights of a LiteRT model in int8 or float16.

The converter's own passes are not used: they also round constants that are not weights, such as position frequencies,
and the int8 pass stores a tied embedding twice, with different scales.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from keras_align.exporting.litert.flatbuffer import FlatBufferEditor, Operator, TensorType
from keras_align.exporting.quantization import (
    compute_column_scales,
    compute_int8_scales,
    round_convolution_kernel,
    should_quantize,
)

_KERNEL_OPERATORS = {
    Operator.FULLY_CONNECTED,
    Operator.CONV_2D,
    Operator.CONV_3D,
    Operator.DEPTHWISE_CONV_2D,
    Operator.TRANSPOSE_CONV,
}
_ROW_CHANNEL_OPERATORS = {Operator.FULLY_CONNECTED, Operator.GATHER, Operator.CONV_2D}
_FLOAT16_DEQUANTIZE_VERSION = 3
_SAMPLE_SIZE = 256


def quantize_weights(flatbuffer: bytes, weights: Sequence[np.ndarray], mode: str) -> bytes:
    """Returns `flatbuffer` with the constants that derive from `weights` stored as `mode`: "int8" or "float16"."""
    editor = FlatBufferEditor(flatbuffer)
    weight_index = _WeightIndex(weights)
    store = {"int8": _store_as_int8, "float16": _store_as_float16}[mode]
    for subgraph in editor.model.subgraphs:
        for index in range(len(subgraph.tensors)):
            values = editor.read_float_constant(subgraph, index)
            if values is None or not should_quantize(values, mode):
                continue
            consumers = [operator for operator in subgraph.operators if index in operator.inputs]
            is_kernel = any(
                editor.get_builtin_code(operator) in _KERNEL_OPERATORS and operator.inputs[1] == index
                for operator in consumers
            )
            if weight_index.contains(values, is_kernel):
                store(editor, subgraph, index, values, consumers)
                editor.detach_buffer(subgraph, index)
    return editor.serialize()


class _WeightIndex:
    """Recognizes weights among the constants of a converted model, where constant folding has removed their names."""

    def __init__(self, weights: Sequence[np.ndarray]) -> None:
        matrices = [weight.ravel() for weight in weights if weight.dtype == np.float32 and weight.ndim >= 2]
        self.sizes = {matrix.size for matrix in matrices}
        self.sorted_values = np.concatenate([*matrices, np.array([np.inf], np.float32)])
        self.sorted_values.sort()

    def contains(self, values: np.ndarray, is_kernel: bool) -> bool:
        # Folding a scale or a batch normalization into a kernel changes its values but not its size.
        if is_kernel and values.size in self.sizes:
            return True
        # Transposing, slicing and concatenating weights keeps their values.
        sample = np.random.default_rng(0).choice(values.ravel(), _SAMPLE_SIZE)
        return bool(np.array_equal(self.sorted_values[np.searchsorted(self.sorted_values, sample)], sample))


def _store_as_float16(
    editor: FlatBufferEditor, subgraph: Any, index: int, values: np.ndarray, consumers: list[Any]
) -> None:
    """The interpreter converts the weight to float32 once, and computes in float32."""
    stored_index = editor.add_constant(subgraph, values.astype(np.float16))
    dequantize = editor.create_operator(Operator.DEQUANTIZE, [stored_index], index, _FLOAT16_DEQUANTIZE_VERSION)
    subgraph.operators.insert(0, dequantize)


def _store_as_int8(
    editor: FlatBufferEditor, subgraph: Any, index: int, values: np.ndarray, consumers: list[Any]
) -> None:
    """Matrix products and lookups read the integers; for any other consumer they are dequantized."""
    lookups = [operator for operator in consumers if values.ndim == 2 and _is_row_lookup(editor, operator)]
    products = [
        operator
        for operator in consumers
        if editor.get_builtin_code(operator) == Operator.FULLY_CONNECTED and operator.inputs[1] == index
    ]
    needs_floats = len(lookups) + len(products) < len(consumers) or index in subgraph.outputs
    if not needs_floats and (column_scales := compute_column_scales(values)) is not None:
        values = values / column_scales
        _apply_column_scales(editor, subgraph, column_scales, lookups, products)

    builtin_codes = {editor.get_builtin_code(operator) for operator in consumers}
    channel_axis = 0 if builtin_codes & _ROW_CHANNEL_OPERATORS else values.ndim - 1
    scales = compute_int8_scales(values, channel_axis)
    if Operator.CONV_2D in builtin_codes:
        integers = round_convolution_kernel(values / scales, input_axis=-1, output_axis=0)
    elif Operator.DEPTHWISE_CONV_2D in builtin_codes:
        integers = round_convolution_kernel(values / scales, input_axis=0, output_axis=-1)
    else:
        integers = np.round(values / scales).astype(np.int8)

    for lookup in lookups:
        _replace_lookup(editor, subgraph, lookup, integers, scales)
    if not (products or needs_floats):
        return
    stored_index = editor.add_constant(subgraph, integers)
    subgraph.tensors[stored_index].quantization = schema.QuantizationParametersT(
        scale=scales.ravel(), zeroPoint=np.zeros(scales.size, np.int64), quantizedDimension=channel_axis
    )
    for product in products:
        product.inputs = [product.inputs[0], stored_index, *product.inputs[2:]]
        product.opcodeIndex = editor.get_opcode_index(Operator.FULLY_CONNECTED)
        product.builtinOptions.asymmetricQuantizeInputs = True
    if needs_floats:
        subgraph.operators.insert(0, editor.create_operator(Operator.DEQUANTIZE, [stored_index], index))


def _apply_column_scales(
    editor: FlatBufferEditor, subgraph: Any, column_scales: np.ndarray, lookups: list[Any], products: list[Any]
) -> None:
    """Multiplies the output of each lookup, and the input of each product, by `column_scales`."""
    scales_index = editor.add_constant(subgraph, column_scales)
    for lookup in lookups:
        (output,) = lookup.outputs
        lookup.outputs = [editor.add_tensor_like(subgraph, output, TensorType.FLOAT32)]
        multiply = editor.create_operator(Operator.MUL, [*lookup.outputs, scales_index], output)
        subgraph.operators.insert(subgraph.operators.index(lookup) + 1, multiply)
    for product in products:
        x, *parameters = product.inputs
        product.inputs = [editor.add_tensor_like(subgraph, x, TensorType.FLOAT32), *parameters]
        multiply = editor.create_operator(Operator.MUL, [x, scales_index], product.inputs[0])
        subgraph.operators.insert(subgraph.operators.index(product), multiply)


def _is_row_lookup(editor: FlatBufferEditor, operator: Any) -> bool:
    options = operator.builtinOptions
    return editor.get_builtin_code(operator) == Operator.GATHER and options.axis == 0 and options.batchDims == 0


def _replace_lookup(
    editor: FlatBufferEditor, subgraph: Any, lookup: Any, integers: np.ndarray, scales: np.ndarray
) -> None:
    """Gathers int8 rows and their scales, so that only the gathered rows are dequantized."""
    row_ids = lookup.inputs[1]
    (output,) = lookup.outputs
    integer_rows = editor.add_tensor_like(subgraph, output, TensorType.INT8)
    float_rows = editor.add_tensor_like(subgraph, output, TensorType.FLOAT32)
    row_scales = editor.add_tensor_like(subgraph, output, TensorType.FLOAT32)
    position = subgraph.operators.index(lookup)
    subgraph.operators[position : position + 1] = [
        editor.create_operator(Operator.GATHER, [editor.add_constant(subgraph, integers), row_ids], integer_rows),
        editor.create_operator(Operator.GATHER, [editor.add_constant(subgraph, scales), row_ids], row_scales),
        editor.create_operator(Operator.CAST, [integer_rows], float_rows),
        editor.create_operator(Operator.MUL, [float_rows, row_scales], output),
    ]
