"""Backend differences in shapes and shape inference."""

import keras
from keras import ops

from keras_align.backend.trace_mode import TraceMode, is_mode_active
from keras_align.types import Shape, Tensor


def is_shape_probe(x: Tensor) -> bool:
    """Returns whether the sizes of `x` may be arbitrary: on torch, Keras replaces dynamic axes by 83 and by 89."""
    if keras.backend.backend() != "torch":
        return False
    return x.device.type == "meta" or is_mode_active(TraceMode.SHAPE_INFERENCE)


def can_be_axis_size(tensor: Tensor) -> bool:
    """Returns whether the value of `tensor` may determine a shape, which JAX forbids for a traced value."""
    if keras.backend.backend() != "jax":
        return True
    import jax

    return not isinstance(tensor, jax.core.Tracer)


def is_symbolic_size(size: Tensor) -> bool:
    """Returns whether `size`, from `ops.shape`, is a symbolic dimension of JAX's shape inference."""
    return not isinstance(size, int) and not ops.is_tensor(size)


def split_batch(x: Tensor, select_second: Tensor) -> list[Tensor]:
    """Returns `x` and an empty batch, in reverse order if the scalar `select_second` is true. It copies nothing.

    Only TensorFlow graphs need it: the other backends know all sizes while they trace.
    """
    import tensorflow as tf

    batch_size = tf.shape(x)[0]
    second_size = batch_size * tf.cast(select_second, tf.int32)
    return tf.split(x, tf.stack([batch_size - second_size, second_size]), num=2)


def restore_static_shape(x: Tensor, shape: Shape) -> Tensor:
    """Returns `x` with the sizes in `shape` that TensorFlow could not infer."""
    if keras.backend.backend() == "tensorflow":
        x.set_shape(shape)
    return x
