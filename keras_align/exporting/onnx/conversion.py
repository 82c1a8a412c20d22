"""Conversion to ONNX, with standard operators only."""

from collections.abc import Mapping

import keras
import numpy as np
import onnx
import onnx_ir as ir
import tensorflow as tf

from keras_align.backend.trace_mode import TraceMode, trace_mode_scope
from keras_align.errors import ExportError
from keras_align.exporting.diagnostics import describe_unsupported_operators
from keras_align.exporting.functions import ForwardFunction
from keras_align.exporting.lowering.rewriter import lower_operations
from keras_align.exporting.onnx import passes, quantization
from keras_align.exporting.onnx.axis_names import set_axis_names
from keras_align.exporting.onnx.graph_utils import register_weight, replace_node
from keras_align.exporting.onnx.recurrent_operators import replace_recurrent_placeholders
from keras_align.exporting.onnx.tf2onnx_adapter import convert_concrete_function
from keras_align.exporting.samples import Axis

OPSET = 18


def convert(
    function: ForwardFunction,
    quantize: str | None,
    opset: int | None = None,
    axis_names: Mapping[Axis, str] | None = None,
) -> bytes:
    """Returns the serialized ONNX model of `function`. `quantize` and `opset` are the arguments of `ka.export`."""
    model = _convert_graph(function)
    replace_recurrent_placeholders(model)
    _decompose_nonstandard_operators(model, function.model)
    passes.simplify(model, opset)
    _set_opset(model, opset or model.opset_imports[""])
    if quantize:
        quantization.quantize_weights(model, quantize)
    passes.move_constants_into_loops(model)
    set_axis_names(model.graph, function, axis_names or {})
    proto = ir.to_proto(model)
    onnx.checker.check_model(proto)
    return bytes(proto.SerializeToString())


def _set_opset(model: ir.Model, opset: int) -> None:
    """Declares `opset` with the oldest IR version that supports it, so that older runtimes load the file."""
    model.opset_imports[""] = opset
    model.ir_version = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])


def _convert_graph(function: ForwardFunction) -> ir.Model:
    """Converts with the weights as inputs and binds them afterwards.

    tf2onnx then neither copies nor folds them, which keeps conversion fast and stores a tied embedding once.
    """
    weights = function.model.weights
    input_count = len(function.input_specs)
    specs = [*function.input_specs.values(), *(tf.TensorSpec(weight.shape, weight.dtype) for weight in weights)]

    def call_with_weight_inputs(*tensors: tf.Tensor) -> dict[str, tf.Tensor]:
        inputs = dict(zip(function.input_specs, tensors[:input_count], strict=True))
        with trace_mode_scope(TraceMode.ONNX):
            return function.call_with_weights(inputs, tensors[input_count:])

    traced_function = tf.function(call_with_weight_inputs, specs, autograph=False).get_concrete_function()
    traced_function = lower_operations(traced_function, "onnx")
    traced_inputs = [tensor.name for tensor in traced_function.inputs[: len(specs)]]
    traced_outputs = {name: tensor.name for name, tensor in traced_function.structured_outputs.items()}
    model = convert_concrete_function(traced_function, traced_inputs, list(traced_outputs.values()), OPSET)

    _set_opset(model, OPSET)
    for domain in set(model.opset_imports) - {""}:
        del model.opset_imports[domain]
    values = {value.name: value for value in (*model.graph.inputs, *model.graph.outputs)}
    model.graph.inputs[:] = [values[traced_name] for traced_name in traced_inputs[:input_count]]
    for traced_name, weight in zip(traced_inputs[input_count:], weights, strict=True):
        register_weight(model.graph, values[traced_name], np.asarray(weight.numpy()))
    for name, traced_name in (*zip(function.input_specs, traced_inputs, strict=False), *traced_outputs.items()):
        values[traced_name].name = name
    return model


def _decompose_nonstandard_operators(model: ir.Model, keras_model: keras.Model) -> None:
    """Rewrites the activation operations that tf2onnx leaves unconverted, and raises for any others."""
    unsupported_nodes: dict[str, str] = {}
    for node in list(model.graph.all_nodes()):
        if node.op_type in ("Erfc", "Expm1", "Log1p"):
            (x,) = node.inputs
            tape = ir.tape.Tape()
            one = tape.op("CastLike", [tape.op("Constant", [], {"value_float": 1.0}), x])
            if node.op_type == "Erfc":
                output = tape.op("Sub", [one, tape.op("Erf", [x])])
            elif node.op_type == "Expm1":
                output = tape.op("Sub", [tape.op("Exp", [x]), one])
            else:
                output = tape.op("Log", [tape.op("Add", [one, x])])
            replace_node(node, tape.nodes, output)
        elif node.domain or not onnx.defs.has(node.op_type):
            unsupported_nodes.setdefault(node.op_type, node.name or "")
    if unsupported_nodes:
        description = describe_unsupported_operators(keras_model, unsupported_nodes)
        raise ExportError(f"ONNX has no standard operator for {description}")
