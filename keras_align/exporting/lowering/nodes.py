"""One view of the nodes of a `GraphDef` and of its functions, such as loop bodies, which name tensors differently."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

_OUTPUT_SHAPES_ATTRIBUTE = "_output_shapes"
_SHAPE_OP_TYPES = ("Rank", "Shape", "Size")


class NodeList:
    """The nodes of a main graph or of one function.

    Args:
        graph: Any graph; it provides the definitions of the op types.
        node_defs: The repeated `NodeDef` field, which may be edited through this object.
        function_def: The `FunctionDef` that contains the nodes, or `None` for a main graph.
    """

    def __init__(self, graph: tf.Graph, node_defs: Any, function_def: Any = None) -> None:
        self.graph = graph
        self.node_defs = node_defs
        self.function_def = function_def
        self.nodes = {node_def.name: Node(self, node_def) for node_def in node_defs}

    def get_shape(self, reference: str) -> tf.TensorShape:
        """Returns the traced shape of the tensor that a node's input names."""
        name, *output = reference.split(":")
        if name not in self.nodes:
            argument_names = [argument.name for argument in self.function_def.signature.input_arg]
            return _get_shape(self.function_def.attr, "_input_shapes", argument_names.index(name))
        producer = self.nodes[name]
        index = int(output[-1]) if output else 0
        if self.function_def is not None:  # the reference is "node:output argument:index in that argument"
            index += producer.list_output_arguments().index(output[0])
        return _get_shape(producer.node_def.attr, _OUTPUT_SHAPES_ATTRIBUTE, index)


@dataclasses.dataclass(frozen=True)
class Node:
    """One operation.

    Attributes:
        node_list: The graph or function that contains it.
        node_def: Its `NodeDef`.
    """

    node_list: NodeList
    node_def: Any

    @property
    def op_type(self) -> str:
        """The name of its op, such as "Cumprod"."""
        return str(self.node_def.op)

    @property
    def input_references(self) -> list[str]:
        """The names of its input tensors, without control dependencies."""
        return [reference for reference in self.node_def.input if not reference.startswith("^")]

    @property
    def input_specs(self) -> list[tf.TensorSpec]:
        """The traced shape and the dtype of each input."""
        dtypes = [dtype for _, dtype in self._expand_arguments(self._op_def.input_arg)]
        shapes = map(self.node_list.get_shape, self.input_references)
        return [tf.TensorSpec(shape, dtype) for shape, dtype in zip(shapes, dtypes, strict=True)]

    def get_attribute(self, name: str) -> Any:
        """Returns the value of a scalar attribute, or of a list of integers."""
        attribute_def = next(attribute for attribute in self._op_def.attr if attribute.name == name)
        value = self.node_def.attr[name] if name in self.node_def.attr else attribute_def.default_value
        field = value.WhichOneof("value")
        if field == "list":
            return list(value.list.i)
        return value.s.decode() if field == "s" else getattr(value, field)

    def get_producer(self, index: int) -> "Node | None":
        """Returns the node that computes an input, or `None` for an argument of a function."""
        return self.node_list.nodes.get(self.input_references[index].split(":")[0])

    def get_constant_input(self, index: int) -> np.ndarray | None:
        """Returns the value of an input if it is a constant, and else `None`."""
        producer = self.get_producer(index)
        if producer is None or producer.op_type != "Const":
            return None
        return np.asarray(tf.make_ndarray(producer.node_def.attr["value"].tensor))

    def depends_on_input_values(self) -> bool:
        """Returns whether it reads an argument or a variable, directly or indirectly, other than for its shape."""
        pending_names = [self.node_def.name]
        visited_names = set()
        while pending_names:
            name = pending_names.pop()
            node = self.node_list.nodes.get(name)
            if node is None or node.op_type == "Placeholder":
                return True
            if name not in visited_names and node.op_type not in _SHAPE_OP_TYPES:
                visited_names.add(name)
                pending_names += [reference.split(":")[0] for reference in node.input_references]
        return False

    def list_consumers(self) -> list["Node"]:
        """Returns the nodes that read one of its outputs."""
        return [
            node
            for node in self.node_list.nodes.values()
            if any(reference.split(":")[0] == self.node_def.name for reference in node.input_references)
        ]

    def list_output_arguments(self) -> list[str]:
        """Returns, for each output tensor, the name of the op's output argument to which it belongs."""
        return [name for name, _ in self._expand_arguments(self._op_def.output_arg)]

    @property
    def _op_def(self) -> Any:
        return self.node_list.graph.op_def_for_type(self.op_type)

    def _expand_arguments(self, arguments: Sequence[Any]) -> Iterator[tuple[str, int]]:
        for argument in arguments:
            if argument.type_list_attr:
                dtypes = list(self.node_def.attr[argument.type_list_attr].list.type)
            else:
                count = self.get_attribute(argument.number_attr) if argument.number_attr else 1
                dtypes = [argument.type or self.get_attribute(argument.type_attr)] * count
            yield from ((argument.name, dtype) for dtype in dtypes)


def list_node_lists(graph: tf.Graph, graph_def: Any) -> list[NodeList]:
    """Returns the main graph of `graph_def` and each of its functions."""
    functions = [NodeList(graph, function.node_def, function) for function in graph_def.library.function]
    return [NodeList(graph, graph_def.node), *functions]


def _get_shape(attributes: Any, name: str, index: int) -> tf.TensorShape:
    shapes = attributes[name].list.shape if name in attributes else ()
    return tf.TensorShape(shapes[index] if index < len(shapes) else None)
