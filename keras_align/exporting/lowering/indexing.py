"""Replacements of operations that select or scan elements. Each takes the node and its inputs, as `Rule` describes."""

from typing import Any

import numpy as np
import tensorflow as tf

from keras_align.exporting.lowering.nodes import Node


def has_constant_axis(node: Node) -> bool:
    """Returns whether the last input, the axis, is a constant, and the rank of the first is known."""
    return node.get_constant_input(-1) is not None and node.input_specs[0].shape.rank is not None


def get_size(x: tf.Tensor, axis: int) -> Any:
    """Returns the size of an axis: an integer if it is static, and else a tensor."""
    return tf.shape(x)[axis] if x.shape[axis] is None else x.shape[axis]


def samples_pixel_centers(node: Node) -> bool:
    return bool(node.get_attribute("half_pixel_centers"))


def gather_nearest_pixels(node: Node, images: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    """Resizes with TensorFlow's rounding: ONNX's `Resize` can pick the other pixel where a center lies between two."""
    for axis in (1, 2):
        input_size = tf.shape(images)[axis]
        output_size = size[axis - 1]
        scale = tf.cast(input_size, tf.float32) / tf.cast(output_size, tf.float32)
        centers = (tf.cast(tf.range(output_size), tf.float32) + 0.5) * scale
        images = tf.gather(images, tf.minimum(tf.cast(centers, tf.int32), input_size - 1), axis=axis)
    return images


def compute_cumulative_product(node: Node, x: tf.Tensor, axis_tensor: tf.Tensor) -> tf.Tensor:
    """A parallel prefix scan in log2(length) steps. Unlike a sum of logarithms, it accepts zeros and negatives."""
    axis = int(tf.get_static_value(axis_tensor)) % x.shape.rank
    length = get_size(x, axis)

    def shift(values: tf.Tensor, offset: Any) -> tf.Tensor:
        padded = tf.concat([tf.ones_like(values), values], axis)
        shifted = tf.gather(padded, tf.range(length) + (length - offset), axis=axis)
        return tf.ensure_shape(shifted, x.shape)

    def double_window(offset: Any, products: tf.Tensor) -> tuple[Any, tf.Tensor]:
        return 2 * offset, products * shift(products, offset)

    factors = tf.reverse(x, [axis]) if node.get_attribute("reverse") else x
    if node.get_attribute("exclusive"):
        factors = shift(factors, 1)
    if isinstance(length, int):
        offset, products = 1, factors
        while offset < length:
            offset, products = double_window(offset, products)
    else:
        _, products = tf.while_loop(lambda offset, _: offset < length, double_window, (1, factors))
    # A window after a zero may overflow, which would make the product NaN instead of 0.
    follows_zero = tf.cumsum(tf.cast(tf.equal(factors, 0), tf.int32), axis) > 0
    products = tf.where(follows_zero, tf.zeros_like(products), products)
    return tf.reverse(products, [axis]) if node.get_attribute("reverse") else products


def select_band(node: Node, x: tf.Tensor, lower_count: tf.Tensor, upper_count: tf.Tensor) -> tf.Tensor:
    """Compares row and column indices. A negative count keeps the whole triangle."""
    offsets = tf.expand_dims(tf.range(get_size(x, -2)), 1) - tf.range(get_size(x, -1))
    lower_count = tf.cast(lower_count, tf.int32)
    upper_count = tf.cast(upper_count, tf.int32)
    is_in_band = ((lower_count < 0) | (offsets <= lower_count)) & ((upper_count < 0) | (-offsets <= upper_count))
    return x & is_in_band if x.dtype == tf.bool else tf.where(is_in_band, x, tf.zeros((), x.dtype))


def adds_axes_to_dynamic_shape(node: Node) -> bool:
    """LiteRT's converter adds the axes of `x[:, None]` by a constant reshape, which allows one dynamic size."""
    if not node.get_attribute("new_axis_mask"):
        return False
    shape = node.input_specs[0].shape
    return shape.rank is not None and list(shape).count(None) > 1


def slice_and_expand(node: Node, x: tf.Tensor, begin: tf.Tensor, end: tf.Tensor, strides: tf.Tensor) -> tf.Tensor:
    """Slices without the new axes, and then inserts them."""
    entry_count = begin.shape[0]

    def has_flag(name: str, entry: int) -> bool:
        return bool(node.get_attribute(f"{name}_mask") >> entry & 1)

    def get_entry(values: tf.Tensor, entry: int) -> Any:
        constants = tf.get_static_value(values)
        return values[entry] if constants is None else int(constants[entry])

    explicit_count = sum(not has_flag("new_axis", i) and not has_flag("ellipsis", i) for i in range(entry_count))
    indices: list[Any] = []
    new_axes: list[int] = []
    for entry in range(entry_count):
        if has_flag("ellipsis", entry):
            indices += [slice(None)] * (x.shape.rank - explicit_count)
        elif has_flag("new_axis", entry):
            new_axes.append(len(new_axes) + sum(isinstance(index, slice) for index in indices))
        elif has_flag("shrink_axis", entry):
            indices.append(get_entry(begin, entry))
        else:
            start = None if has_flag("begin", entry) else get_entry(begin, entry)
            stop = None if has_flag("end", entry) else get_entry(end, entry)
            indices.append(slice(start, stop, get_entry(strides, entry)))
    output = x if all(map(_is_whole_axis, indices)) else x[tuple(indices)]
    for axis in new_axes:
        output = tf.expand_dims(output, axis)
    return output


def _is_whole_axis(index: Any) -> bool:
    is_unbounded = isinstance(index, slice) and index.start is None and index.stop is None
    return is_unbounded and isinstance(index.step, int | None) and index.step in (None, 1)


def update_slice(node: Node, x: tf.Tensor, update: tf.Tensor, start: tf.Tensor) -> tf.Tensor:
    """Pads the update to the shape of `x`, and selects it. As in XLA, `start` is clamped so that the update fits."""
    slack = tf.shape(x) - tf.shape(update)
    before = tf.maximum(tf.minimum(tf.cast(start, tf.int32), slack), 0)
    paddings = tf.stack([before, slack - before], axis=1)
    is_updated = tf.pad(tf.ones_like(update, tf.int32), paddings) > 0
    values = tf.cast(update, tf.int32) if x.dtype == tf.bool else update
    updated = tf.where(is_updated, tf.cast(tf.pad(values, paddings), x.dtype), x)
    return tf.ensure_shape(updated, x.shape)


def roll(node: Node, x: tf.Tensor, shifts: tf.Tensor, axis_tensor: tf.Tensor) -> tf.Tensor:
    """Gathers each axis at rotated indices."""
    output = x
    for index, axis in enumerate(np.ravel(tf.get_static_value(axis_tensor)) % x.shape.rank):
        length = get_size(x, axis)
        shift = tf.cast(tf.reshape(shifts, [-1])[index], tf.int32)
        output = tf.gather(output, tf.math.floormod(tf.range(length) - shift, length), axis=axis)
    return tf.ensure_shape(output, x.shape)


def has_one_constant_diagonal(node: Node) -> bool:
    """Returns whether a `MatrixDiagPartV3` reads one diagonal, whose offset is a constant."""
    offset = node.get_constant_input(1)
    return offset is not None and offset.size == 1 and node.input_specs[0].shape.rank is not None


def gather_diagonal(node: Node, x: tf.Tensor, offset_tensor: tf.Tensor, padding_value: tf.Tensor) -> tf.Tensor:
    """Gathers from the flattened matrices."""
    offset = tf.get_static_value(offset_tensor).item()
    first_row, first_column = max(-offset, 0), max(offset, 0)
    *batch_sizes, row_count, column_count = (get_size(x, axis) for axis in range(x.shape.rank))
    steps = tf.range(tf.minimum(row_count - first_row, column_count - first_column))
    indices = (first_row + steps) * column_count + first_column + steps
    return tf.gather(tf.reshape(x, [*batch_sizes, row_count * column_count]), indices, axis=x.shape.rank - 2)


def has_known_weight_count(node: Node) -> bool:
    """Returns whether it is known that a `DenseBincount` has weights or that it has none."""
    weights_shape = node.input_specs[2].shape
    return weights_shape.num_elements() == 0 or weights_shape.rank == 2 or weights_shape.is_fully_defined()


def count_bins(node: Node, ids: tf.Tensor, bin_count: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
    """Sums one-hot rows, for `CategoryEncoding`."""
    hits = tf.one_hot(tf.cast(ids, tf.int32), tf.cast(bin_count, tf.int32))
    if node.get_attribute("binary_output"):
        return tf.cast(tf.reduce_max(hits, axis=-2), weights.dtype)
    if weights.shape.num_elements() != 0:
        hits *= tf.expand_dims(tf.cast(weights, tf.float32), -1)
    return tf.cast(tf.reduce_sum(hits, axis=-2), weights.dtype)
