"""Key-value caches for incremental decoding.

The K beams of a batch item share one cache row, (B, H, slots, width), and each step fills K more slots. Beam search
never reorders the cache: it sets `ancestor_mask`, which selects the slots of each beam's ancestors. Here H counts the
key-value heads.
"""

from typing import NamedTuple

from keras import ops

from keras_align.backend.onednn import swap_middle_axes
from keras_align.types import Nest, Tensor


class DynamicKVCache(NamedTuple):
    """A cache that holds only the decoded positions, so a step does no work on unused slots."""

    keys: Tensor
    values: Tensor
    ancestor_mask: Nest = ()  # (B, 1, K, slots), including the current step; empty if K is 1

    def write(self, keys: Tensor, values: Tensor, index: Tensor) -> tuple["DynamicKVCache", Tensor | None]:
        """Appends `keys` and `values` (B, H, K, width). Returns the new cache and the attention mask of its slots."""
        all_keys = ops.concatenate([self.keys, keys], axis=2)
        all_values = ops.concatenate([self.values, values], axis=2)
        slot_mask = self.ancestor_mask if get_beam_count(self) > 1 else None
        return DynamicKVCache(all_keys, all_values, self.ancestor_mask), slot_mask


class StaticKVCache(NamedTuple):
    """A cache whose shape is the same at every step, as XLA requires."""

    keys: Tensor
    values: Tensor
    ancestor_mask: Nest = ()

    def write(self, keys: Tensor, values: Tensor, index: Tensor) -> tuple["StaticKVCache", Tensor]:
        """Stores `keys` and `values` at position `index`. Returns the new cache and the attention mask of its slots."""
        beam_count = get_beam_count(self)
        start_indices = ops.stack([0, 0, ops.cast(index, "int32") * beam_count, 0])
        all_keys = ops.slice_update(self.keys, start_indices, keys)
        all_values = ops.slice_update(self.values, start_indices, values)
        is_filled = ops.less_equal(ops.arange(self.keys.shape[2], dtype="int32"), index)
        slot_mask = self.ancestor_mask if beam_count > 1 else is_filled
        return StaticKVCache(all_keys, all_values, self.ancestor_mask), slot_mask


Cache = DynamicKVCache | StaticKVCache


def get_beam_count(cache: Cache) -> int:
    """Returns K, the number of beams that share each row of `cache`."""
    return 1 if isinstance(cache.ancestor_mask, tuple) else cache.ancestor_mask.shape[2]


def compute_slot_distances(cache: Cache, index: Tensor) -> Tensor:
    """Returns the position of each slot of `cache` minus `index`, the last one written, as int32 of shape (slots,)."""
    index = ops.cast(index, "int32")
    beam_count = get_beam_count(cache)
    # Not read from a dynamic cache's shape: in ONNX, that cache is an output of the operator that needs the distances.
    slot_count = cache.keys.shape[2] if isinstance(cache, StaticKVCache) else (index + 1) * beam_count
    return ops.arange(slot_count, dtype="int32") // beam_count - index


def split_beams_and_heads(x: Tensor, beam_count: int, head_count: int, batch_size: Tensor = -1) -> Tensor:
    """Reshapes one position per beam, (B·K, H·width), to (B, H, K, width): the beams form the query axis."""
    head_width = x.shape[-1] // head_count
    return swap_middle_axes(ops.reshape(x, (batch_size, beam_count, head_count, head_width)))


def read_cache_position(cache: Cache, index: Tensor) -> list[Tensor]:
    """Returns the keys and the values of every beam at position `index`, each (B, K, H, width)."""
    beam_count = get_beam_count(cache)
    slot_indices = ops.arange(beam_count, dtype="int32") + index * beam_count
    return [swap_middle_axes(ops.take(tensor, slot_indices, axis=2)) for tensor in (cache.keys, cache.values)]
