"""Facts that are read from a model's TensorFlow graph, so that they hold for any layer and any nesting."""

import dataclasses
import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

_SINGLE_SOURCE_OPS = (
    "BroadcastTo",
    "Cast",
    "ClipByValue",
    "EnsureShape",
    "ExpandDims",
    "GatherV2",
    "Identity",
    "Pad",
    "PadV2",
    "Reshape",
    "ReverseV2",
    "Slice",
    "SplitV",
    "Squeeze",
    "StopGradient",
    "StridedSlice",
    "Tile",
    "Transpose",
    "Unpack",
)
# For each op that selects or rearranges the values of some of its inputs, the indices of those inputs.
_VALUE_PRESERVING_OPS = {
    **dict.fromkeys(_SINGLE_SOURCE_OPS, slice(0, 1)),
    **dict.fromkeys(("Maximum", "Minimum", "Pack"), slice(None)),
    **dict.fromkeys(("Select", "SelectV2", "Split"), slice(1, None)),
    "ConcatV2": slice(0, -1),
}
_ORDERING_OPS = ("Greater", "GreaterEqual", "Less", "LessEqual")
_MATMUL_OPS = ("BatchMatMulV2", "BatchMatMulV3", "Einsum", "MatMul")
_OPS_AFTER_PROJECTION = ("AddV2", "BiasAdd", "Cast", "EnsureShape", "Identity", "Reshape", "Squeeze", "StridedSlice")


@dataclasses.dataclass
class InputUsage:
    """How a model uses the values of one input.

    Attributes:
        vocabulary_size: The size of the smallest table that the values index, or `None` if they index no table.
        padding_value: The constant with which the values are compared to compute a mask, or `None`.
        is_mask: Whether the values are boolean or are cast to boolean.
        is_length: Whether the values are compared with positions, as sequence lengths are.
    """

    vocabulary_size: int | None = None
    padding_value: float | None = None
    is_mask: bool = False
    is_length: bool = False


class GraphAnalysis:
    """Follows each input of a traced function through its graph.

    Args:
        traced: A concrete function.
        input_names: The names of its arguments, in order.
    """

    def __init__(self, traced: Any, input_names: Sequence[str]) -> None:
        self._graph = traced.graph
        placeholders = dict(zip(input_names, traced.inputs, strict=False))  # captured variables follow the arguments
        self.input_usages = {name: InputUsage(is_mask=x.dtype == tf.bool) for name, x in placeholders.items()}
        # By tensor name: the inputs whose values a tensor contains, and whether it depends on any input.
        self._value_sources = {x.name: {name} for name, x in placeholders.items()}
        self._input_dependent = set(self._value_sources)
        for operation in self._graph.get_operations():  # creation order is topological
            self._record_usage(operation)
            self._propagate_sources(operation)

    def is_linear_projection(self, tensor: tf.Tensor) -> bool:
        """Returns whether `tensor` is a product with a weight matrix, plus any bias, or a log-softmax."""
        operation = tensor.op
        operands = [x for x in operation.inputs if x.dtype.is_floating and x.name in self._input_dependent]
        if len(operands) != 1:
            return False
        if operation.type in _OPS_AFTER_PROJECTION:
            return self.is_linear_projection(operands[0])
        return operation.type in (*_MATMUL_OPS, "LogSoftmax")

    def list_op_digests(self) -> list[bytes]:
        """Returns a hash of each op's type and numeric constant. Layer names do not affect them."""
        digests = []
        for operation in self._graph.get_operations():
            digest = hashlib.sha256(operation.type.encode())
            if operation.type == "Const" and operation.outputs[0].dtype != tf.string:
                digest.update(operation.get_attr("value").SerializeToString())
            digests.append(digest.digest())
        return digests

    def _propagate_sources(self, operation: tf.Operation) -> None:
        inputs = list(operation.inputs)
        if any(x.name in self._input_dependent for x in inputs):
            self._input_dependent.update(x.name for x in operation.outputs)
        if operation.type in _VALUE_PRESERVING_OPS:
            preserved = inputs[_VALUE_PRESERVING_OPS[operation.type]]
            sources = {name for x in preserved for name in self._value_sources.get(x.name, ())}
            self._value_sources.update({x.name: sources for x in operation.outputs})

    def _record_usage(self, operation: tf.Operation) -> None:
        if operation.type in ("GatherV2", "ResourceGather", "OneHot"):
            self._record_lookup(operation)
        elif operation.type == "Cast" and operation.outputs[0].dtype == tf.bool:
            for usage in self._get_usages(operation.inputs[0]):
                usage.is_mask = True
        elif operation.type in ("Equal", "NotEqual"):
            for usage, other_operand in self._pair_with_other_operand(operation):
                constant = _get_scalar_constant(other_operand)
                # Masks are usually computed by `NotEqual`, so it takes precedence.
                if constant is not None and (operation.type == "NotEqual" or usage.padding_value is None):
                    usage.padding_value = constant
        elif operation.type in _ORDERING_OPS:
            for usage, other_operand in self._pair_with_other_operand(operation):
                usage.is_length |= other_operand.shape.rank != 0

    def _record_lookup(self, operation: tf.Operation) -> None:
        usages = self._get_usages(operation.inputs[0 if operation.type == "OneHot" else 1])
        table_size = self._get_table_size(operation) if usages else None
        if table_size:
            for usage in usages:
                usage.vocabulary_size = min(usage.vocabulary_size or table_size, table_size)

    def _get_table_size(self, operation: tf.Operation) -> int | None:
        if operation.type == "OneHot":
            depth = _get_scalar_constant(operation.inputs[1])
            return None if depth is None else int(depth)
        table = operation.inputs[0]
        if table.name in self._input_dependent:
            return None
        if operation.type == "ResourceGather":
            handles = [external for external, internal in self._graph.captures if internal is table]
            return next((x.shape[0] for x in self._graph.variables if any(x.handle is h for h in handles)), None)
        axis = _get_scalar_constant(operation.inputs[2])
        return None if axis is None or table.shape.rank is None else table.shape[int(axis)]

    def _get_usages(self, tensor: tf.Tensor) -> list[InputUsage]:
        return [self.input_usages[name] for name in self._value_sources.get(tensor.name, ())]

    def _pair_with_other_operand(self, operation: tf.Operation) -> Iterator[tuple[InputUsage, tf.Tensor]]:
        for index in (0, 1):
            for usage in self._get_usages(operation.inputs[index]):
                yield usage, operation.inputs[1 - index]


def _get_scalar_constant(tensor: tf.Tensor) -> float | None:
    if tensor.shape.rank != 0 or tensor.dtype == tf.string:
        return None
    value = tf.get_static_value(tensor)
    return None if value is None else np.asarray(value).item()
