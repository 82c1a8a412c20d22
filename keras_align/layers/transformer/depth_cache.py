"""A Universal Transformer's cache of the positions decoded so far.

The weights are shared across depth but the activations are not, so the cache has one entry per depth. A token that
halts early also fills the deeper entries, because a later token may run more steps and read them.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from keras import ops

from keras_align.layers.attention.cache import Cache, get_beam_count, split_beams_and_heads
from keras_align.types import Tensor


class DepthCache(NamedTuple):
    """The decoding state of a `UniversalTransformerBlock`."""

    attention: Cache  # Its heads axis has size max_steps·num_key_value_heads, depth-major.
    history: tuple[Tensor, ...]  # Each convolution's most recent inputs (R, max_steps, positions, channels).
    step_counts: Tensor  # (R,) The number of steps that the most recent token ran.

    def read_depth(self, depth: Tensor, head_count: int) -> tuple[Cache, tuple[Tensor, ...]]:
        """Returns the attention cache and the convolution histories at `depth`, which has `head_count` heads."""
        head_indices = ops.arange(head_count, dtype="int32") + depth * head_count
        keys = ops.take(self.attention.keys, head_indices, axis=1)
        values = ops.take(self.attention.values, head_indices, axis=1)
        history = tuple(ops.take(inputs, depth, axis=1) for inputs in self.history)
        return self.attention._replace(keys=keys, values=values), history

    def write(self, entries: Sequence[Tensor], index: Tensor, step_counts: Tensor) -> "DepthCache":
        """Returns the cache with the keys, values and convolution inputs (R, max_steps, width) of position `index`."""
        keys, values, *convolution_inputs = entries
        attention, _ = self.attention.write(self._split_heads(keys), self._split_heads(values), index)
        history = tuple(
            ops.concatenate([inputs[:, :, 1:], ops.expand_dims(new_input, 2)], axis=2)
            for inputs, new_input in zip(self.history, convolution_inputs, strict=True)
        )
        return DepthCache(attention, history, step_counts)

    def _split_heads(self, entry: Tensor) -> Tensor:
        flat_entry = ops.reshape(entry, (-1, entry.shape[1] * entry.shape[2]))
        return split_beams_and_heads(flat_entry, get_beam_count(self.attention), self.attention.keys.shape[1])


def fill_from_depth(depth: Tensor, entries: Sequence[Tensor], values: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Sets each of `entries` (R, max_steps, width) to its one of `values` at `depth` and at every greater depth."""
    depths = np.arange(entries[0].shape[1], dtype="int32").reshape(1, -1, 1)
    is_filled = ops.greater_equal(depths, depth)
    return tuple(
        ops.where(is_filled, ops.reshape(value, (-1, 1, entry.shape[2])), entry)
        for entry, value in zip(entries, values, strict=True)
    )
