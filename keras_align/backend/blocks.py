"""Primitives for loops over the blocks of a tensor."""

from collections.abc import Callable

import keras
from keras import ops

from keras_align.types import Nest, Tensor


def loop_over_range(start: Tensor, stop: Tensor, update_state: Callable[[Tensor, Nest], Nest], state: Nest) -> Nest:
    """Applies `state = update_state(index, state)` for `start <= index < stop`, one iteration at a time."""
    if keras.backend.backend() != "tensorflow":
        return ops.fori_loop(start, stop, update_state, state)
    import tensorflow as tf

    # `ops.fori_loop` runs up to 10 iterations of each nested loop at once, and holds all of their temporary tensors.
    _, final_state = tf.while_loop(
        lambda index, _: index < stop,
        lambda index, current_state: (index + 1, update_state(index, current_state)),
        (start, state),
        shape_invariants=(
            tf.TensorShape([]),
            tf.nest.map_structure(lambda x: tf.TensorShape([None] * x.shape.rank), state),
        ),
        parallel_iterations=1,
    )
    return final_state


def apply_if_needed(is_needed: Tensor, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Returns `function(x)`, which must equal `x` unless `is_needed`. On JAX, fusing it is cheaper than a branch."""
    if keras.backend.backend() == "jax":
        return function(x)
    return ops.cond(is_needed, lambda: function(x), lambda: x)


def get_sizes(x: Tensor) -> tuple[Tensor, ...]:
    """Returns `ops.shape(x)`. A TensorFlow graph gets two operations for it instead of four per dynamic axis."""
    if keras.backend.backend() != "tensorflow":
        return ops.shape(x)
    import tensorflow as tf

    return tuple(tf.unstack(tf.shape(x), x.shape.rank))


def pad_end(x: Tensor, counts: list[Tensor], value: float) -> Tensor:
    """Appends `counts[axis]` elements of `value` to each axis of `x`."""
    paddings = [[0, count] for count in counts]
    if keras.backend.backend() != "tensorflow":
        return ops.pad(x, paddings, constant_values=value)
    import tensorflow as tf

    # `tf.pad` would try to evaluate `paddings`, which is slow to trace.
    paddings = tf.stack([tf.constant([0] * len(counts)), tf.stack(counts)], axis=1)
    return tf.raw_ops.PadV2(input=x, paddings=paddings, constant_values=tf.constant(value, x.dtype))


def gather_blocks(blocks: Tensor, indices: Tensor) -> Tensor:
    """Returns `blocks[indices]` for non-negative `indices`."""
    if keras.backend.backend() != "tensorflow":
        return blocks[indices]
    import tensorflow as tf

    return tf.gather(blocks, indices)


def scatter_blocks(blocks: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    """Returns `blocks` with `updates` at the distinct `indices`. It may overwrite `blocks`."""
    if keras.backend.backend() != "torch":
        return ops.scatter_update(blocks, ops.expand_dims(indices, 1), updates)
    blocks[indices] = updates  # `ops.scatter_update` would copy all blocks
    return blocks


def minimum(left: Tensor, right: Tensor) -> Tensor:
    """Returns the smaller of two sizes or indices. Python integers stay static."""
    return min(left, right) if isinstance(left, int) and isinstance(right, int) else ops.minimum(left, right)


def maximum(left: Tensor, right: Tensor) -> Tensor:
    """Returns the larger of two sizes or indices. Python integers stay static."""
    return max(left, right) if isinstance(left, int) and isinstance(right, int) else ops.maximum(left, right)


def has_accelerator() -> bool:
    """Returns whether the backend computes on a GPU or TPU by default."""
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        return any(device.device_type != "CPU" for device in tf.config.get_visible_devices())
    if keras.backend.backend() == "jax":
        import jax

        return jax.default_backend() != "cpu"
    import torch

    return torch.accelerator.is_available()
