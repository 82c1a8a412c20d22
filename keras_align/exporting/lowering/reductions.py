"""Replacements of products, pooling and Fourier transforms. Each takes the arguments that `Rule` describes."""

import numpy as np
import tensorflow as tf

from keras_align.exporting.lowering.indexing import get_size
from keras_align.exporting.lowering.nodes import Node

_MAX_FOURIER_LENGTH = 4096  # the matrix of this length takes 32 MiB


def is_einsum_without_contraction(node: Node) -> bool:
    """Returns whether an `Einsum` is no matrix product, which LiteRT's converter requires at dynamic shapes."""
    if all(spec.shape.is_fully_defined() for spec in node.input_specs):
        return False
    operand_labels, output_labels = _parse_equation(node)
    if any("." in labels or len(set(labels)) < len(labels) for labels in (*operand_labels, output_labels)):
        return False
    return len(operand_labels) == 1 or set(operand_labels[0]) & set(operand_labels[1]) <= set(output_labels)


def multiply_with_broadcasting(node: Node, *operands: tf.Tensor) -> tf.Tensor:
    """Aligns each operand with the output's axes, and multiplies them."""
    operand_labels, output_labels = _parse_equation(node)
    factors = []
    for x, labels in zip(operands, operand_labels, strict=True):
        summed_axes = [axis for axis, label in enumerate(labels) if label not in output_labels]
        factor = tf.reduce_sum(x, summed_axes) if summed_axes else x
        kept_labels = [label for label in labels if label in output_labels]
        permutation = [kept_labels.index(label) for label in output_labels if label in kept_labels]
        if permutation != sorted(permutation):
            factor = tf.transpose(factor, permutation)
        for axis, label in enumerate(output_labels):
            if label not in kept_labels:
                factor = tf.expand_dims(factor, axis)
        factors.append(factor)
    return factors[0] if len(factors) == 1 else factors[0] * factors[1]


def _parse_equation(node: Node) -> tuple[list[str], str]:
    operands, output_labels = node.get_attribute("equation").split("->")
    return operands.split(","), output_labels


def is_channels_last_volume(node: Node) -> bool:
    """Returns whether a 3D pooling takes (batch, depth, height, width, channels)."""
    return bool(node.get_attribute("data_format") == "NDHWC")


def pool_volume(node: Node, x: tf.Tensor) -> tf.Tensor:
    """Pools each plane, and then the depth. Maxima and averages over a box are both separable."""
    pool = tf.nn.max_pool2d if node.op_type == "MaxPool3D" else tf.nn.avg_pool2d
    window, strides, padding = map(node.get_attribute, ("ksize", "strides", "padding"))
    batch_size, depth, height, width, channel_count = (get_size(x, axis) for axis in range(5))
    planes = tf.reshape(x, [batch_size * depth, height, width, channel_count])
    planes = pool(planes, window[2:4], strides[2:4], padding)
    height, width = get_size(planes, 1), get_size(planes, 2)
    columns = tf.reshape(planes, [batch_size, depth, height * width, channel_count])
    columns = pool(columns, [window[1], 1], [strides[1], 1], padding)
    return tf.reshape(columns, [batch_size, get_size(columns, 1), height, width, channel_count])


def is_part_of_short_transform(node: Node) -> bool:
    """Returns whether `node` reads an `RFFT` of a constant length, on a last axis of static size."""
    transform = node.get_producer(0)
    if transform is None or transform.op_type != "RFFT":
        return False
    length = transform.get_constant_input(1)
    shape = transform.input_specs[0].shape
    return length is not None and length.item() <= _MAX_FOURIER_LENGTH and bool(shape.rank) and shape[-1] is not None


def compute_fourier_part(node: Node, x: tf.Tensor, length_tensor: tf.Tensor) -> tf.Tensor:
    """Computes the `Real`, `Imag` or `ComplexAbs` of the `RFFT` of `x` by matrix products, without complex numbers."""
    length = tf.get_static_value(length_tensor).item()
    basis = np.fft.rfft(np.eye(x.shape[-1], length))

    def project(matrix: np.ndarray) -> tf.Tensor:
        return tf.tensordot(x, tf.constant(matrix, x.dtype), axes=1)

    if node.op_type == "ComplexAbs":
        return tf.sqrt(tf.square(project(basis.real)) + tf.square(project(basis.imag)))
    return project(basis.real if node.op_type == "Real" else basis.imag)
