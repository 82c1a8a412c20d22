"""Runs exports with each runtime's own API and default settings, without keras_align."""

import onnxruntime
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

FORMATS = ("saved_model", "onnx", "litert")


def load_export(directory, format_name, signature="serving_default"):
    """Returns a function from named input arrays to named output arrays."""
    if format_name == "saved_model":
        loaded = tf.saved_model.load(str(directory / "saved_model" / "1"))

        def run_saved_model(inputs):
            outputs = loaded.signatures[signature](**{name: tf.constant(x) for name, x in inputs.items()})
            return {name: x.numpy() for name, x in outputs.items()}

        return run_saved_model
    if format_name == "onnx":
        session = onnxruntime.InferenceSession(directory / "model.onnx")
        output_names = [output.name for output in session.get_outputs()]
        return lambda inputs: dict(zip(output_names, session.run(None, inputs), strict=True))
    signature_runner = Interpreter(str(directory / "model.tflite")).get_signature_runner(signature)
    return lambda inputs: signature_runner(**inputs)


def run_export(directory, format_name, inputs, signature="serving_default"):
    return load_export(directory, format_name, signature)(inputs)
