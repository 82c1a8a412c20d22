"""Conversion to LiteRT, with built-in operators only."""

import re

import keras
import tensorflow as tf

from keras_align.backend.trace_mode import TraceMode, trace_mode_scope
from keras_align.errors import ExportError
from keras_align.exporting.diagnostics import describe_unsupported_operators
from keras_align.exporting.functions import ForwardFunction
from keras_align.exporting.litert.flatbuffer import FlatBufferEditor
from keras_align.exporting.litert.quantization import quantize_weights
from keras_align.exporting.lowering.rewriter import lower_operations
from keras_align.exporting.recurrent.overrides import describe_custom_loops


def convert(function: ForwardFunction, quantize: str | None) -> bytes:
    """Returns the FlatBuffer of `function`, with its weights in the `quantize` dtype if that is given."""
    # The converter freezes variables itself. As graph constants, the weights would be copied at each of its stages.
    variables = [weight.value for weight in function.model.weights]
    # A search is a loop in any case, so unrolling the loops within it would gain nothing.
    is_for_delegates = function.is_static and function.source_spec is None

    def call_with_constants(*inputs: tf.Tensor) -> dict[str, tf.Tensor]:
        constants = [variable.read_value() for variable in variables]
        with trace_mode_scope(TraceMode.DELEGATE if is_for_delegates else TraceMode.CONVERSION):
            return function.call_with_weights(dict(zip(function.input_specs, inputs, strict=True)), constants)

    traced_function = tf.function(call_with_constants, list(function.input_specs.values()), autograph=False)
    lowered_function = lower_operations(traced_function.get_concrete_function(), "litert")
    # Given an untracked variable, such as a recurrent cell's seed state, the converter silently omits the signature.
    trackable = tf.Module()
    trackable.function_variables = list(lowered_function.variables)
    converter = tf.lite.TFLiteConverter.from_concrete_functions([lowered_function], trackable)
    converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS]
    converter.experimental_enable_resource_variables = False  # every variable must be frozen
    try:
        flatbuffer = bytes(converter.convert())
    except Exception as error:  # the converter's exception type is not public
        raise ExportError(_summarize_error(error, function.model)) from error
    flatbuffer = _restore_input_names(flatbuffer, function)
    return quantize_weights(flatbuffer, function.model.get_weights(), quantize) if quantize else flatbuffer


def _restore_input_names(flatbuffer: bytes, function: ForwardFunction) -> bytes:
    """Replaces the argument names of the traced function with the model's input names in the signature."""
    input_names = {spec.name.encode(): name.encode() for name, spec in function.input_specs.items()}
    if all(argument_name == name for argument_name, name in input_names.items()):
        return flatbuffer
    editor = FlatBufferEditor(flatbuffer)
    (signature,) = editor.model.signatureDefs
    for signature_input in signature.inputs:
        signature_input.name = input_names[signature_input.name]
    return editor.serialize()


def _summarize_error(error: Exception, model: keras.Model) -> str:
    """Reduces the converter's message, which holds pages of MLIR, to the operator and the layer that created it."""
    message = str(error)
    if "TensorList" in message and (description := describe_custom_loops(model)):
        return description
    node_names = {operator: location for location, operator in re.findall(r"(.*)'tf\.(\w+)' op", message)}
    for details in getattr(error, "errors", ()):  # when the message has a source line instead of the node's name
        operator = details.operator.name.removeprefix("tf.")
        if operator in node_names and details.location.call:
            node_names[operator] = details.location.call[0].name
    if not node_names:
        return message
    return f"LiteRT has no built-in operator for {describe_unsupported_operators(model, node_names)}"
