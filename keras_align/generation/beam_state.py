"""The decoder state during a search: one row per beam, except that a KV cache has one row per batch item."""

from collections.abc import Callable
from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from keras_align.backend.indexing import create_range, gather, gather_rows
from keras_align.layers.attention.cache import Cache
from keras_align.types import Nest, Tensor


class BeamState(NamedTuple):
    """A decoder's state, and which slots of the shared caches each beam may attend to."""

    decoder_state: Nest
    ancestor_mask: Nest  # (R, slots): 1.0 at the slots that a beam's ancestors wrote; empty if no cache is shared

    @classmethod
    def create(
        cls, decoder_state: Nest, batch_indices: Tensor, beam_size: int, static_steps: int | None
    ) -> "BeamState":
        """Copies each batch item's initial state to its beams. `batch_indices` (R,) is the batch item of each beam."""
        caches: list[Cache] = []

        def allocate_beam_slots(cache: Cache) -> Cache:
            caches.append(cache)
            if not static_steps:
                return cache
            return type(cache)(*(ops.tile(tensor, [1, 1, beam_size, 1]) for tensor in (cache.keys, cache.values)))

        decoder_state = _map_state(decoder_state, allocate_beam_slots, lambda tensor: gather(tensor, batch_indices))
        if not caches or beam_size == 1:
            return cls(decoder_state, ())
        return cls(decoder_state, ops.zeros([ops.shape(batch_indices)[0], (static_steps or 0) * beam_size], "float32"))

    def run_step(
        self, decoder_step: Callable[[Nest], Nest], index: Tensor, batch_size: Tensor, beam_size: int, is_static: bool
    ) -> tuple[Tensor, "BeamState", Tensor]:
        """Calls `decoder_step(state)` with each cache's ancestor mask set. Returns `(features, state, alignment)`."""
        if isinstance(self.ancestor_mask, tuple):
            features, decoder_state, alignment = decoder_step(self.decoder_state)
            return features, BeamState(decoder_state, ()), alignment
        if is_static:
            new_slots = index * beam_size + create_range(batch_size * beam_size) % beam_size
            is_new_slot = ops.equal(create_range(self.ancestor_mask.shape[1]), ops.expand_dims(new_slots, 1))
            ancestor_mask = self.ancestor_mask + ops.cast(is_new_slot, "float32")
        else:
            new_columns = ops.tile(np.eye(beam_size, dtype=np.float32), [batch_size, 1])
            ancestor_mask = ops.concatenate([self.ancestor_mask, new_columns], 1)
        attention_mask = ops.reshape(ancestor_mask, [batch_size, 1, beam_size, -1])
        decoder_state = _map_state(self.decoder_state, lambda cache: cache._replace(ancestor_mask=attention_mask))
        features, decoder_state, alignment = decoder_step(decoder_state)
        decoder_state = _map_state(decoder_state, lambda cache: cache._replace(ancestor_mask=()))
        return features, BeamState(decoder_state, ancestor_mask), alignment

    def reorder_beams(self, parent_indices: Tensor) -> "BeamState":
        """Gives each beam its parent's state. The caches are not copied."""
        return _map_state(self, lambda cache: cache, lambda tensor: gather(tensor, parent_indices))

    def select_batch_rows(self, batch_indices: Tensor, beam_indices: Tensor) -> "BeamState":
        """Keeps the batch items `batch_indices`, whose beams are the rows `beam_indices`."""
        return _map_state(
            self, lambda cache: gather_rows(cache, batch_indices), lambda tensor: gather(tensor, beam_indices)
        )


def _map_state(
    state: Nest,
    map_cache: Callable[[Cache], Cache],
    map_tensor: Callable[[Tensor], Tensor] = lambda tensor: tensor,
) -> Nest:
    def visit(node: Nest) -> Nest:
        if isinstance(node, Cache):
            return map_cache(node)
        return None if keras.tree.is_nested(node) else map_tensor(node)

    return keras.tree.traverse(visit, state)
