"""Replacements of elementwise operations. Each takes the node and its inputs, as `Rule` describes."""

import numpy as np
import tensorflow as tf

from keras_align.exporting.lowering.nodes import Node

_SIGN_BIT = np.iinfo(np.int32).min
_ERFC_SCALE = 0.3275911
_ERFC_COEFFICIENTS = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)
FLOAT64_OPERATIONS = {"AddV2": tf.add, "Ceil": tf.math.ceil, "Mul": tf.multiply, "Sub": tf.subtract}


def is_sign_bit_mask(node: Node) -> bool:
    """Returns whether `node` is the `BitwiseAnd` of `keras.ops.signbit`, which `argmax` and `argmin` call."""
    mask = node.get_constant_input(1) if node.op_type == "BitwiseAnd" else None
    return mask is not None and mask.dtype == np.int32 and mask.shape == () and int(mask) == _SIGN_BIT


def is_cast_for_sign_bit(node: Node) -> bool:
    """Returns whether only the sign bit of a `Bitcast`'s result is read."""
    consumers = node.list_consumers()
    return node.input_specs[0].dtype == tf.float32 and all(map(is_sign_bit_mask, consumers))


def compute_float_sign_bit(node: Node, x: tf.Tensor) -> tf.Tensor:
    """The reciprocal distinguishes -0.0 from 0.0."""
    is_negative = (x < 0) | (1 / x < 0)
    return tf.cast(is_negative, tf.int32) * _SIGN_BIT


def compute_integer_sign_bit(node: Node, x: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
    return tf.cast(x < 0, tf.int32) * mask


def is_outside_gelu(node: Node) -> bool:
    """LiteRT's converter fuses the error function of a GELU into its built-in operator."""
    return "Gelu/" not in node.node_def.name


def compute_erfc(node: Node, x: tf.Tensor) -> tf.Tensor:
    """Abramowitz and Stegun's formula 7.1.26, whose absolute error is below 1.5e-7."""
    t = 1 / (1 + _ERFC_SCALE * tf.abs(x))
    polynomial = t * tf.math.polyval(list(_ERFC_COEFFICIENTS), t)
    tail = polynomial * tf.exp(-tf.square(x))
    return tf.where(x < 0, 2 - tail, tail)


def compute_erf(node: Node, x: tf.Tensor) -> tf.Tensor:
    return 1 - compute_erfc(node, x)


def compute_sinh(node: Node, x: tf.Tensor) -> tf.Tensor:
    """A difference of exponentials would lose the precision of small values."""
    return tf.tanh(x) * compute_cosh(node, x)


def compute_cosh(node: Node, x: tf.Tensor) -> tf.Tensor:
    return (tf.exp(x) + tf.exp(-x)) / 2


def compute_softplus(node: Node, x: tf.Tensor) -> tf.Tensor:
    """LiteRT's converter emits `log(1 + exp(x))`, which saturates at 88."""
    return tf.nn.relu(x) + tf.math.log(1 + tf.exp(-tf.abs(x)))


def compute_tan(node: Node, x: tf.Tensor) -> tf.Tensor:
    return tf.sin(x) / tf.cos(x)


def compute_atan(node: Node, x: tf.Tensor) -> tf.Tensor:
    return tf.atan2(x, tf.ones_like(x))


def compute_asin(node: Node, x: tf.Tensor) -> tf.Tensor:
    return tf.atan2(x, tf.sqrt((1 - x) * (1 + x)))


def compute_acos(node: Node, x: tf.Tensor) -> tf.Tensor:
    return tf.atan2(tf.sqrt((1 - x) * (1 + x)), x)


def compute_asinh(node: Node, x: tf.Tensor) -> tf.Tensor:
    return tf.sign(x) * tf.math.log(tf.abs(x) + tf.sqrt(tf.square(x) + 1))


def compute_acosh(node: Node, x: tf.Tensor) -> tf.Tensor:
    return tf.math.log(x + tf.sqrt(x - 1) * tf.sqrt(x + 1))


def compute_atanh(node: Node, x: tf.Tensor) -> tf.Tensor:
    return tf.math.log((1 + x) / (1 - x)) / 2


def compare_with_infinity(node: Node, x: tf.Tensor) -> tf.Tensor:
    """Replaces `IsFinite`, which LiteRT's converter simplifies to a constant."""
    return tf.abs(x) < np.inf


def detect_infinity(node: Node, x: tf.Tensor) -> tf.Tensor:
    """Replaces `IsInf`. LiteRT's arithmetic kernels return the largest float in place of infinity."""
    return tf.abs(x) >= x.dtype.max


def compute_truncated_remainder(node: Node, x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    remainder = tf.math.floormod(tf.abs(x), tf.abs(y))
    return tf.where(x < 0, -remainder, remainder)


def is_float64_position(node: Node) -> bool:
    """Returns whether the node computes in float64 from only shapes and constants, as `median` and `quantile` do.

    Float64 data, such as timestamps, would lose its precision in float32.
    """
    return node.input_specs[0].dtype == tf.float64 and not node.depends_on_input_values()


def compute_in_float32(node: Node, *inputs: tf.Tensor) -> tf.Tensor:
    """LiteRT's arithmetic has no float64 kernels."""
    output = FLOAT64_OPERATIONS[node.op_type](*(tf.cast(x, tf.float32) for x in inputs))
    return tf.cast(output, tf.float64)


def count_boundaries_below(node: Node, x: tf.Tensor) -> tf.Tensor:
    """Returns the bucket index of `Discretization`."""
    boundaries = tf.constant(list(node.node_def.attr["boundaries"].list.f), tf.float32)
    is_below = tf.expand_dims(tf.cast(x, tf.float32), -1) < boundaries
    return tf.reduce_sum(tf.cast(~is_below, tf.int32), axis=-1)
