"""Stores the weights of an ONNX model in float16, or in int8 with dynamically quantized activations."""

import numpy as np
import onnx_ir as ir

from keras_align.exporting.onnx.graph_utils import get_constant, is_weight, replace_node
from keras_align.exporting.onnx.integer_matmul import QuantizedMatrix, replace_with_integer_matmuls
from keras_align.exporting.quantization import (
    compute_column_scales,
    compute_int8_scales,
    round_convolution_kernel,
    should_quantize,
)

# A smaller table is converted to float32 when the file is loaded, which saves three operators per lookup.
_MIN_INT8_LOOKUP_SIZE = 4_000_000  # elements
# With a smaller kernel, quantizing and rescaling each row takes longer than the integer product saves.
_MIN_INTEGER_KERNEL_SIZE = 256 * 256  # elements


def quantize_weights(model: ir.Model, mode: str) -> None:
    """Stores the weights of `model` as `mode`: "int8" or "float16". Every constant must be in the main graph."""
    arrays = {weight: get_constant(weight) for weight in filter(is_weight, model.graph.initializers.values())}
    arrays = {weight: values for weight, values in arrays.items() if should_quantize(values, mode)}
    if mode == "float16":
        for weight, values in arrays.items():
            _store_as_float16(model.graph, weight, values)
        return
    # All of a model's layers multiply in int8, or none: a float product rounds one row differently from several, and
    # quantizing its result would amplify that difference. A tied output projection comes last, so it is exempt.
    has_large_kernel = any(_is_large(values) and _is_kernel(weight) for weight, values in arrays.items())
    kernels: dict[ir.Value, QuantizedMatrix] = {}
    for weight, values in arrays.items():
        weight_kernels = _store_as_int8(model.graph, weight, values)
        if has_large_kernel or _is_large(values):
            kernels |= weight_kernels
    replace_with_integer_matmuls(model.graph, kernels)


def _is_large(values: np.ndarray) -> bool:
    return values.size >= _MIN_INTEGER_KERNEL_SIZE


def _is_kernel(weight: ir.Value) -> bool:
    return any(node.op_type == "MatMul" and input_index == 1 for node, input_index in weight.uses())


def _add_initializer(graph: ir.Graph, name: str, array: np.ndarray) -> ir.Value:
    value = ir.val(name, const_value=ir.tensor(array))
    graph.register_initializer(value)
    return value


def _store_as_float16(graph: ir.Graph, weight: ir.Value, values: np.ndarray) -> None:
    """The runtime converts the weight to float32 when it loads the file, and computes in float32."""
    stored_weight = _add_initializer(graph, f"{weight.name}/float16", values.astype(np.float16))
    cast = ir.node("Cast", [stored_weight], {"to": ir.DataType.FLOAT})
    graph.insert_before(graph[0], cast)
    weight.replace_all_uses_with(cast.outputs[0])


def _store_as_int8(graph: ir.Graph, weight: ir.Value, values: np.ndarray) -> dict[ir.Value, QuantizedMatrix]:
    """Stores a weight once, with a scale per output channel. Returns the int8 form of each matrix made from it."""
    is_matrix = values.ndim == 2
    # An embedding is gathered by row and multiplied transposed, so its channels are its rows.
    is_embedding = is_matrix and any(node.op_type in ("Transpose", "Gather") for node in weight.consumers())
    column_factors = compute_column_scales(values) if is_embedding else None
    column_scales = None
    if column_factors is not None:
        values = values / column_factors
        column_scales = _add_initializer(graph, f"{weight.name}/column_scales", column_factors)
    scales = _compute_scales(values.T).T if is_embedding else _compute_scales(values)
    is_convolution = values.ndim >= 4  # (window..., input channels, output channels)
    integers = round_convolution_kernel(values / scales, -2, -1) if is_convolution else np.round(values / scales)
    quantized = QuantizedMatrix(
        _add_initializer(graph, f"{weight.name}/int8", integers.astype(np.int8)),
        _add_initializer(graph, f"{weight.name}/scales", scales.ravel().astype(np.float32)),
        column_scales,
    )
    # The runtime constant-folds these nodes when it loads the file.
    tape = ir.tape.Tape()
    scale_shape = _add_initializer(graph, f"{weight.name}/shape", np.array(scales.shape, np.int64))
    broadcast_scales = tape.op("Reshape", [quantized.scales, scale_shape])
    dequantized = _dequantize(quantized.integers, broadcast_scales, column_scales, tape)
    if is_embedding:
        kernels = _quantize_transposed_embeddings(weight, quantized, tape)
    else:
        kernels = {dequantized: quantized} if is_matrix else {}
    graph.insert_before(graph[0], tape.nodes)
    if is_embedding and values.size >= _MIN_INT8_LOOKUP_SIZE:
        _dequantize_after_lookups(weight, quantized, broadcast_scales)
    weight.replace_all_uses_with(dequantized)
    return kernels


def _dequantize(integers: ir.Value, scales: ir.Value, column_scales: ir.Value | None, tape: ir.tape.Tape) -> ir.Value:
    values = tape.op("Mul", [tape.op("Cast", [integers], {"to": ir.DataType.FLOAT}), scales])
    return values if column_scales is None else tape.op("Mul", [values, column_scales])


def _dequantize_after_lookups(embedding: ir.Value, quantized: QuantizedMatrix, row_scales: ir.Value) -> None:
    """Converts only the rows that are looked up, so that the table is never in memory as float32."""
    for node in filter(_is_row_lookup, embedding.consumers()):
        tape = ir.tape.Tape()
        rows, scales = (tape.op("Gather", [table, node.inputs[1]]) for table in (quantized.integers, row_scales))
        output = _dequantize(rows, scales, quantized.input_scales, tape)
        replace_node(node, tape.nodes, output)


def _is_row_lookup(node: ir.Node) -> bool:
    return node.op_type == "Gather" and node.attributes.get_int("axis", 0) == 0


def _quantize_transposed_embeddings(
    embedding: ir.Value, quantized: QuantizedMatrix, tape: ir.tape.Tape
) -> dict[ir.Value, QuantizedMatrix]:
    """Maps each transpose of `embedding`, or of a constant subset of its rows such as a shortlist, to its int8 form."""
    tables = {embedding: quantized}
    for node in embedding.consumers():
        row_ids = node.inputs[1] if _is_row_lookup(node) else None
        if row_ids is not None and row_ids.is_initializer() and get_constant(row_ids).ndim == 1:
            integers, scales = (tape.op("Gather", [value, row_ids]) for value in (quantized.integers, quantized.scales))
            tables[node.outputs[0]] = quantized._replace(integers=integers, scales=scales)
    return {
        node.outputs[0]: quantized_table._replace(integers=tape.op("Transpose", [quantized_table.integers]))
        for table, quantized_table in tables.items()
        for node in table.consumers()
        if node.op_type == "Transpose"
    }


def _compute_scales(values: np.ndarray) -> np.ndarray:
    """Returns one scale per index of the last axis."""
    if values.ndim == 2:
        # AVX2 adds the products of adjacent rows in 16 bits, so each pair's sum must fit in int8 too.
        values = np.concatenate([values, values[0:-1:2] + values[1::2]])
    return compute_int8_scales(values, channel_axis=-1)
