"""The precision of float32 products on accelerators."""

import contextlib
from collections.abc import Iterator

import keras


@contextlib.contextmanager
def disable_tf32() -> Iterator[None]:
    """Makes float32 matrix products and convolutions use all of their bits, for the duration of the `with` block."""
    with contextlib.ExitStack() as stack:
        if keras.backend.backend() == "tensorflow":
            import tensorflow as tf

            set_enabled = tf.config.experimental.enable_tensor_float_32_execution
            stack.callback(set_enabled, tf.config.experimental.tensor_float_32_execution_enabled())
            set_enabled(False)
        elif keras.backend.backend() == "jax":
            import jax

            stack.enter_context(jax.default_matmul_precision("highest"))
        elif keras.backend.backend() == "torch":
            import torch

            # Unlike `cuda.matmul.allow_tf32`, this setting also covers "medium", which multiplies in bfloat16.
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
            stack.callback(setattr, torch.backends.cudnn, "allow_tf32", torch.backends.cudnn.allow_tf32)
            torch.backends.cudnn.allow_tf32 = False
        yield
