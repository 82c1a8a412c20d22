"""The only module that uses tf2onnx. It relies on internals, so setup.cfg has an upper bound on its version."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

import onnx
import onnx_ir as ir
import tensorflow as tf
from tf2onnx import tf_loader, tfonnx
from tf2onnx.onnx_opset.logical import GreaterLess
from tf2onnx.onnx_opset.math import FloorDiv, FloorMod
from tf2onnx.onnx_opset.tensor import ScatterND

from keras_align.exporting.onnx.graph_utils import TRACED_SHAPE_KEY

_SIGNED_INTEGER_TYPES = (onnx.TensorProto.INT32, onnx.TensorProto.INT64)


def convert_concrete_function(function: Any, input_names: list[str], output_names: list[str], opset: int) -> ir.Model:
    """Converts a traced function without optimizing it. An operation that has no converter keeps its TensorFlow type.

    Args:
        function: A TensorFlow concrete function.
        input_names: The names of its input tensors, which become the names of the graph's inputs.
        output_names: Likewise for the outputs.
        opset: The ONNX opset version.

    Returns:
        The model. Each value carries the shape that TensorFlow inferred; see `get_traced_shape`.
    """
    converters = {
        "FloorDiv": _convert_floor_division,
        "FloorMod": _convert_modulo,
        "Greater": _convert_comparison,
        "Less": _convert_comparison,
        "ScatterNd": _convert_scatter,
        "SelectV2": _convert_select,
    }
    with _silence_logger("tf2onnx"), tf.device("/cpu:0"):
        graph_def = tf_loader.from_function(function, input_names, output_names)
        with tf.Graph().as_default() as tf_graph:
            tf.import_graph_def(graph_def, name="")
            graph = tfonnx.process_tf_graph(
                tf_graph,
                continue_on_error=True,
                opset=opset,
                input_names=input_names,
                output_names=output_names,
                custom_op_handlers={op_type: (converter, []) for op_type, converter in converters.items()},
            )
        model = ir.from_proto(graph.make_model("keras_align"))
    shapes = dict(_list_output_shapes(graph))
    for node in model.graph.all_nodes():
        for value in node.outputs:
            value.meta[TRACED_SHAPE_KEY] = shapes.get(value.name)
    return model


def _list_output_shapes(graph: Any) -> Iterator[tuple[str | None, list[int] | None]]:
    for node in graph.get_nodes():
        yield from zip(node.output, node.output_shapes, strict=True)
        for body in (node.get_body_graphs() or {}).values():
            yield from _list_output_shapes(body)


def _convert_floor_division(graph: Any, node: Any, *_: Any) -> None:
    """Rounds an integer quotient down. tf2onnx would round it toward zero."""
    if graph.get_dtype(node.input[0]) in _SIGNED_INTEGER_TYPES:
        dividend, divisor = node.input
        remainder = graph.make_node("Mod", [dividend, divisor])
        multiple = graph.make_node("Sub", [dividend, remainder.output[0]])
        graph.replace_input(node, dividend, multiple.output[0], 0)
    FloorDiv.version_6(graph, node)


def _convert_modulo(graph: Any, node: Any, *_: Any) -> None:
    """Gives an integer remainder the sign of the divisor. tf2onnx would give it the sign of the dividend."""
    if graph.get_dtype(node.input[0]) in _SIGNED_INTEGER_TYPES:
        node.type = "Mod"
    else:
        FloorMod.version_7(graph, node)


def _convert_comparison(graph: Any, node: Any, *_: Any) -> None:
    """Compares integers exactly. tf2onnx would cast them to float32, which rounds values above 2^24."""
    dtype = graph.get_dtype(node.input[0])
    if dtype not in _SIGNED_INTEGER_TYPES:
        GreaterLess.version_7(graph, node)
        return
    # tf2onnx later changes a loop's counter and limit to int64. A runtime removes the casts that change nothing.
    for input_index, name in enumerate(list(node.input)):
        cast = graph.make_node("Cast", [name], {"to": dtype}, shapes=[graph.get_shape(name)], dtypes=[dtype])
        graph.replace_input(node, name, cast.output[0], input_index)


def _convert_select(graph: Any, node: Any, *_: Any) -> None:
    """Emits `Where`. tf2onnx would multiply both branches by masks, which propagates an unselected NaN."""
    node.type = "Where"
    if graph.get_dtype(node.output[0]) != onnx.TensorProto.BOOL:
        return
    # ONNX Runtime's `Where` has no boolean kernel.
    for input_index in (1, 2):
        to_integer = graph.make_node("Cast", [node.input[input_index]], {"to": onnx.TensorProto.INT32})
        graph.replace_input(node, node.input[input_index], to_integer.output[0], input_index)
    to_boolean = graph.insert_new_node_on_output("Cast", node.output[0], to=onnx.TensorProto.BOOL)
    graph.set_dtype(to_boolean.output[0], onnx.TensorProto.BOOL)
    graph.set_dtype(node.output[0], onnx.TensorProto.INT32)


def _convert_scatter(graph: Any, node: Any, *_: Any) -> None:
    """Sums the rows that have the same index, as TensorFlow does. tf2onnx would keep only one of them."""
    updates = node.input[1]
    scatters_rows = graph.get_rank(updates) == 2 and graph.get_shape(node.input[0])[1:] == [1]
    ScatterND.version_11(graph, node)
    if scatters_rows:  # `ScatterND` has a reduction too, but ONNX Runtime's threads race in it
        element_indices = graph.make_node("Expand", [node.input[1], graph.make_node("Shape", [updates]).output[0]])
        graph.replace_input(node, node.input[1], element_indices.output[0], 1)
        node.set_attr("reduction", "add")
    node.type = "ScatterElements" if scatters_rows else "ScatterND"


@contextlib.contextmanager
def _silence_logger(name: str) -> Iterator[None]:
    logger = logging.getLogger(name)
    previous_level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(previous_level)
