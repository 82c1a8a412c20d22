"""Random sampling with a faster TensorFlow variant."""

import math

import keras
from keras import ops

from keras_align.types import Shape, Tensor

_MAX_BYTE_RATE = 0.99  # above this, the threshold could exceed the range of uint8
_STREAM_STRIDE = 1_000_003


def sample_keep_mask(shape: Shape, rate: float, seed: keras.random.SeedGenerator | Tensor) -> Tensor:
    """Returns a boolean mask of `shape`, each element of which is false with probability `rate`.

    Args:
        shape: The sizes, as from `ops.shape`.
        rate: The dropout rate.
        seed: A generator, or a result of `derive_seed`.
    """
    is_generator = isinstance(seed, keras.random.SeedGenerator)
    if keras.backend.backend() == "torch" and not is_generator:
        seed = int(seed.sum())  # Keras accepts no tensor there
    if keras.backend.backend() != "tensorflow":
        return keras.random.uniform(shape, dtype="float32", seed=seed) >= rate
    import tensorflow as tf

    seed = tf.cast(seed.next() if is_generator else seed, tf.int32)
    if rate > _MAX_BYTE_RATE:
        return tf.random.stateless_uniform(shape, seed) >= rate
    # RNG dominates the cost, so each uint32 is split into four uint8 samples.
    element_count = math.prod(shape)
    words = tf.random.stateless_uniform([element_count // 4 + 2], seed, None, None, tf.uint32)
    samples = tf.reshape(tf.bitcast(words, tf.uint8), [-1])[:element_count]
    # Stochastic rounding of the threshold keeps the expected rate exact.
    rounding_offset = tf.cast(words[-1] // 256, tf.float32) / 2**24
    threshold = tf.cast(tf.floor(256 * rate + rounding_offset), tf.uint8)
    return tf.reshape(samples, shape) >= threshold


def derive_seed(seed: Tensor, index: Tensor) -> Tensor:
    """Returns the seed of random stream `index`. It differs from the following seeds of the generator of `seed`."""
    # A generator increments the second element, and torch seeds with the sum of both.
    offset = ops.cast(index, seed.dtype) * _STREAM_STRIDE
    return seed + ops.stack([offset, ops.zeros_like(offset)])
