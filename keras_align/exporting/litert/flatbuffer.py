"""Editing the tensors and operators of a LiteRT model."""

import copy
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.tools import flatbuffer_utils

Operator = schema.BuiltinOperator
TensorType = schema.TensorType
_TENSOR_TYPES = {"int8": TensorType.INT8, "float16": TensorType.FLOAT16, "float32": TensorType.FLOAT32}
# The oldest kernel versions that accept int8, with per-channel scales where they use scales.
_OPERATOR_VERSIONS = {
    Operator.FULLY_CONNECTED: 12,
    Operator.DEQUANTIZE: 5,
    Operator.GATHER: 2,
    Operator.CAST: 1,
    Operator.MUL: 1,
}
_BUFFER_ALIGNMENT = 16  # bytes; the kernels read constants in place, with vector instructions


class _AlignedBuffer(schema.BufferT):
    """Applies the schema's `force_align` attribute, which the generated Python code ignores."""

    def Pack(self, builder: Any) -> int:
        if self.data is not None:
            builder.Prep(_BUFFER_ALIGNMENT, len(self.data))
        return int(super().Pack(builder))


class FlatBufferEditor:
    """A parsed LiteRT model. Tensors are identified by their index in a subgraph."""

    def __init__(self, flatbuffer: bytes) -> None:
        self.model: Any = flatbuffer_utils.read_model_from_bytearray(bytearray(flatbuffer))
        self._buffer_indices: dict[bytes, int] = {}
        self._detached_buffers: set[int] = set()

    def serialize(self) -> bytes:
        """Returns the FlatBuffer, without the data of detached buffers that no tensor uses."""
        used_buffers = {tensor.buffer for subgraph in self.model.subgraphs for tensor in subgraph.tensors}
        for buffer_index in self._detached_buffers - used_buffers:
            self.model.buffers[buffer_index].data = None
        self.model.buffers = [_AlignedBuffer(data=buffer.data) for buffer in self.model.buffers]
        return bytes(flatbuffer_utils.convert_object_to_bytearray(self.model))

    def read_float_constant(self, subgraph: Any, index: int) -> np.ndarray | None:
        """Returns the values of a float32 constant, or `None` for any other tensor."""
        tensor = subgraph.tensors[index]
        data = self.model.buffers[tensor.buffer].data
        if tensor.type != TensorType.FLOAT32 or data is None or not len(data):
            return None
        return np.frombuffer(data, np.float32).reshape(() if tensor.shape is None else tensor.shape)

    def detach_buffer(self, subgraph: Any, index: int) -> None:
        """Turns a constant into a tensor that an operator may compute."""
        self._detached_buffers.add(subgraph.tensors[index].buffer)
        subgraph.tensors[index].buffer = 0

    def add_constant(self, subgraph: Any, values: np.ndarray) -> int:
        """Adds a constant tensor. Equal constants share one buffer, across subgraphs too."""
        data = values.tobytes()
        if data not in self._buffer_indices:
            self._buffer_indices[data] = len(self.model.buffers)
            self.model.buffers.append(schema.BufferT(data=np.frombuffer(data, np.uint8)))
        tensor_type = _TENSOR_TYPES[values.dtype.name]
        tensor = schema.TensorT(shape=list(values.shape), type=tensor_type, buffer=self._buffer_indices[data], name="")
        subgraph.tensors.append(tensor)
        return len(subgraph.tensors) - 1

    def add_tensor_like(self, subgraph: Any, index: int, tensor_type: int) -> int:
        """Adds a tensor with the shape of tensor `index`."""
        tensor = copy.copy(subgraph.tensors[index])
        tensor.type = tensor_type
        tensor.name = ""
        subgraph.tensors.append(tensor)
        return len(subgraph.tensors) - 1

    def create_operator(self, builtin_code: int, inputs: list[int], output: int, version: int | None = None) -> Any:
        return schema.OperatorT(
            opcodeIndex=self.get_opcode_index(builtin_code, version), inputs=inputs, outputs=[output]
        )

    def get_builtin_code(self, operator: Any) -> int:
        operator_code = self.model.operatorCodes[operator.opcodeIndex]
        return int(flatbuffer_utils.get_builtin_code_from_operator_code(operator_code))

    def get_opcode_index(self, builtin_code: int, version: int | None = None) -> int:
        """Returns the index of an operator in the model's table, which is extended if necessary."""
        version = version or _OPERATOR_VERSIONS[builtin_code]
        operator_codes = self.model.operatorCodes
        for index, operator_code in enumerate(operator_codes):
            if operator_code.builtinCode == builtin_code and operator_code.version == version:
                return index
        operator_codes.append(
            schema.OperatorCodeT(deprecatedBuiltinCode=builtin_code, version=version, builtinCode=builtin_code)
        )
        return len(operator_codes) - 1
