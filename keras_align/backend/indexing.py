"""Indexing for decoding loops, where the `keras.ops` equivalents add operators or need static sizes."""

import keras
import numpy as np
from keras import ops

from keras_align.backend.trace_mode import TraceMode, is_mode_active
from keras_align.types import Nest, Tensor


def create_range(size: Tensor) -> Tensor:
    """Returns the int32 indices from 0 to `size - 1`."""
    return ops.arange(size, dtype="int32")


def gather(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    """Returns `ops.take(x, indices, axis)` for indices in `[0, size)`, without the operators that handle others."""
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        return tf.gather(x, indices, axis=axis)
    if keras.backend.backend() == "jax":
        return ops.convert_to_tensor(x).take(indices, axis, mode="clip")
    return ops.convert_to_tensor(x)[(slice(None),) * axis + (ops.convert_to_tensor(indices),)]


def gather_rows(nest: Nest, row_indices: Tensor) -> Nest:
    """Applies `gather` on axis 0 to every tensor in `nest`."""
    return keras.tree.map_structure(lambda tensor: gather(tensor, row_indices), nest)


def gather_columns(x: Tensor, columns: Tensor) -> Tensor:
    """Returns (R, k, ...), in which row r holds the elements `columns[r]` of row r of `x` (R, C, ...)."""
    row_count, column_count, *element_shape = ops.shape(x)
    row_offsets = ops.expand_dims(create_range(row_count) * column_count, 1)
    return gather(ops.reshape(x, (-1, *element_shape)), columns + row_offsets)


def find_true_indices(condition: Tensor) -> Tensor:
    """Returns the ascending int32 indices at which the vector `condition` is true."""
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        return tf.cast(tf.reshape(tf.where(condition), [-1]), tf.int32)
    return ops.nonzero(condition)[0]


def pad_steps(x: Tensor, step_count: Tensor) -> Tensor:
    """Appends `step_count`, a scalar tensor, zeros along axis 1."""
    unit_padding = np.array([[0, axis == 1] for axis in range(len(x.shape))], np.int32)
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        return tf.pad(x, step_count * unit_padding)
    return ops.pad(x, (int(step_count) * unit_padding).tolist())


def write_step(buffer: Tensor, value: Tensor, index: Tensor) -> Tensor:
    """Returns `buffer` (R, T, ...) with `value` (R, ...) at position `index` of axis 1. XLA updates it in place."""
    value = ops.expand_dims(value, 1)
    trailing_rank = len(buffer.shape) - 2
    if is_mode_active(TraceMode.CONVERSION):
        positions = np.arange(buffer.shape[1], dtype=np.int32).reshape(1, -1, *[1] * trailing_rank)
        return ops.where(ops.equal(positions, index), value, buffer)
    return ops.slice_update(buffer, ops.stack([0, index, *[0] * trailing_rank]), value)
