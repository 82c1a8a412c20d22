"""Assertions on tensor values, in the execution modes that can raise an error."""

import keras

from keras_align.backend.trace_mode import TraceMode, is_mode_active
from keras_align.types import Tensor


def has_concrete_value(tensor: Tensor) -> bool:
    """Returns whether the value of `tensor` can be read now, which is false while a function is being traced."""
    if is_mode_active(TraceMode.SHAPE_INFERENCE):
        return False
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        return not tf.is_symbolic_tensor(tensor)
    if keras.backend.backend() == "jax":
        import jax

        return not isinstance(tensor, jax.core.Tracer)
    if keras.backend.backend() == "torch":
        import torch

        return not (tensor.is_meta or torch.compiler.is_compiling())
    return True


def add_graph_assertion(condition: Tensor, message: str, values: Tensor) -> None:
    """Makes the `tf.function` that is being traced fail with `message` and `values` if `condition` is false.

    It has no effect on other backends. XLA ignores assertions, and ONNX and LiteRT have none.
    """
    if keras.backend.backend() == "tensorflow" and not is_mode_active(TraceMode.CONVERSION):
        import tensorflow as tf

        tf.debugging.Assert(condition, [message, values], summarize=20)
