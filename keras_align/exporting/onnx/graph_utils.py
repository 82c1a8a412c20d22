"""Helpers for reading and editing an ONNX graph."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

TRACED_SHAPE_KEY = "traced_shape"
_IS_WEIGHT_KEY = "is_weight"


def replace_node(node: ir.Node, new_nodes: Sequence[ir.Node], output: ir.Value) -> None:
    """Replaces `node` with `new_nodes`, which compute `output`."""
    assert node.graph is not None
    ir.convenience.replace_nodes_and_values(node.graph, node, [node], new_nodes, node.outputs, [output])


def get_subgraphs(node: ir.Node) -> list[ir.Graph]:
    return [attribute.value for attribute in node.attributes.values() if attribute.type == ir.AttributeType.GRAPH]


def is_movable(node: ir.Node) -> bool:
    """Returns whether `node` may be moved to another graph or merged with an equal node."""
    is_output = any(output.is_graph_output() for output in node.outputs)
    return not (is_output or get_subgraphs(node) or node.op_type.startswith("Random"))


def get_constant(value: Any) -> Any:
    """Returns the array of a constant, looking through one `Cast`; `None` for any other value."""
    tensor = value and ir.convenience.get_const_tensor((get_producer_inputs(value, "Cast") or (value,))[0])
    return None if tensor is None else tensor.numpy()


def get_traced_shape(value: Any) -> list[int]:
    """Returns the shape that TensorFlow inferred, with -1 for a dynamic size; empty if the rank is unknown."""
    return list(value and value.meta.get(TRACED_SHAPE_KEY) or ())


def create_int_constant(tape: ir.tape.Tape, *values: int) -> ir.Value:
    return tape.op("Constant", [], {"value_ints": [int(value) for value in values]})


def get_producer_inputs(value: ir.Value | None, op_type: str) -> Sequence[Any]:
    """Returns the inputs of the node that produces `value` if that node has type `op_type`, and else `()`."""
    producer = None if value is None else value.producer()
    return producer.inputs if producer and producer.op_type == op_type else ()


def get_first_producer_input(value: ir.Value | None, op_type: str) -> Any:
    """Returns the first input of the node that produces `value` if that node has type `op_type`, and else `None`."""
    return next(iter(get_producer_inputs(value, op_type)), None)


def register_weight(graph: ir.Graph, value: ir.Value, array: np.ndarray) -> None:
    """Makes `value` an initializer and marks it as a model weight. Other constants are never quantized."""
    value.const_value = ir.tensor(array, name=value.name)
    value.meta[_IS_WEIGHT_KEY] = True
    graph.register_initializer(value)


def is_weight(value: ir.Value) -> bool:
    return bool(value.meta.get(_IS_WEIGHT_KEY))
