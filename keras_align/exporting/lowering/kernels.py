"""Replacements for operations that convert, but into operators that a runtime runs slowly or not at all."""

import numpy as np
import tensorflow as tf

from keras_align.exporting.lowering.nodes import Node


def compute_log_softmax(node: Node, logits: tf.Tensor) -> tf.Tensor:
    """XNNPACK has a softmax but no log-softmax, and LiteRT's own kernel takes a tenth of a search's time."""
    max_logit = tf.reduce_max(logits, axis=-1, keepdims=True)
    max_probability = tf.reduce_max(tf.nn.softmax(logits), axis=-1, keepdims=True)  # at least 1 / class count
    return logits - max_logit + tf.math.log(max_probability)


def updates_one_static_axis(node: Node) -> bool:
    """Returns whether a slice update has static shapes, and covers all but one axis entirely, as in a cache."""
    x, update, _ = node.input_specs
    is_static = x.shape.is_fully_defined() and update.shape.is_fully_defined()
    return bool(is_static and np.count_nonzero(np.not_equal(x.shape, update.shape)) == 1)


def update_static_slice(node: Node, x: tf.Tensor, update: tf.Tensor, start: tf.Tensor) -> tf.Tensor:
    """Gathers from `x` and `update` concatenated, so that no shape depends on `start`. It is clamped as in XLA."""
    axis = int(np.argmax(np.not_equal(x.shape, update.shape)))
    size = x.shape[axis]
    update_size = update.shape[axis]
    first_index = tf.maximum(tf.minimum(tf.cast(tf.gather(start, axis), tf.int32), size - update_size), 0)
    positions = tf.constant(np.arange(size, dtype=np.int32))
    offsets = positions - first_index
    indices = tf.where((offsets >= 0) & (offsets < update_size), offsets + size, positions)
    return tf.gather(tf.concat([x, update], axis), indices, axis=axis)


def has_static_index_matrix(node: Node) -> bool:
    """Returns whether a gather has static shapes, a constant axis, and indices of rank 2 or more."""
    table, indices, _ = node.input_specs
    is_static = table.shape.is_fully_defined() and indices.shape.is_fully_defined()
    is_plain = not node.get_attribute("batch_dims") and node.get_constant_input(2) is not None
    return bool(is_static and is_plain and indices.shape.rank > 1)


def gather_with_flat_indices(node: Node, table: tf.Tensor, indices: tf.Tensor, axis: tf.Tensor) -> tf.Tensor:
    """LiteRT's GPU delegate takes only a vector of indices."""
    axis_index = int(tf.get_static_value(axis)) % table.shape.rank
    slices = tf.gather(table, tf.reshape(indices, [-1]), axis=axis_index)
    return tf.reshape(slices, [*table.shape[:axis_index], *indices.shape, *table.shape[axis_index + 1 :]])


def removes_static_axes(node: Node) -> bool:
    """Returns whether a slice of a static shape has a constant integer index, as in `x[:, -1]`."""
    has_other_masks = node.get_attribute("ellipsis_mask") or node.get_attribute("new_axis_mask")
    has_constant_bounds = all(node.get_constant_input(index) is not None for index in (1, 2, 3))
    shape = node.input_specs[0].shape
    is_supported_shape = shape.is_fully_defined() and shape.rank in (3, 4)  # the ranks that the GPU delegate slices
    return bool(
        node.get_attribute("shrink_axis_mask") and has_constant_bounds and is_supported_shape and not has_other_masks
    )


def slice_and_squeeze(node: Node, x: tf.Tensor, *bounds: tf.Tensor) -> tf.Tensor:
    """LiteRT's GPU delegate takes only slices that keep their rank."""
    begin_mask, end_mask, shrink_mask = (node.get_attribute(f"{name}_mask") for name in ("begin", "end", "shrink_axis"))
    slices = []
    for axis, (begin, end, stride) in enumerate(zip(*map(tf.get_static_value, bounds), strict=True)):
        if shrink_mask >> axis & 1:
            index = int(begin) % x.shape[axis]
            slices.append(slice(index, index + 1))
        else:
            start = None if begin_mask >> axis & 1 else int(begin)
            stop = None if end_mask >> axis & 1 else int(end)
            slices.append(slice(start, stop, int(stride)))
    return tf.squeeze(x[tuple(slices)], [axis for axis in range(len(slices)) if shrink_mask >> axis & 1])


def pads_static_low_rank(node: Node) -> bool:
    """Returns whether a tensor of static shape and of rank 2 or 3 is padded by constant amounts."""
    shape = node.input_specs[0].shape
    return bool(shape.is_fully_defined() and shape.rank in (2, 3) and node.get_constant_input(1) is not None)


def pad_at_rank_4(node: Node, x: tf.Tensor, paddings: tf.Tensor) -> tf.Tensor:
    """LiteRT's GPU delegate rejects a padding of rank 2, and computes one of rank 3 incorrectly."""
    new_axes = list(range(1, 5 - x.shape.rank))
    expanded = tf.reshape(x, [x.shape[0], *[1] * len(new_axes), *x.shape[1:]])
    first_padding, *other_paddings = tf.get_static_value(paddings).tolist()
    return tf.squeeze(tf.pad(expanded, [first_padding, *[[0, 0]] * len(new_axes), *other_paddings]), new_axes)
