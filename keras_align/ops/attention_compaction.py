"""Attention with any padding mask in a fused kernel, which accepts only a length per sequence.

A stable sort moves the valid positions to the front. It keeps their order, so a causal mask keeps its meaning.
"""

from typing import NamedTuple

from keras import ops

from keras_align.backend.fused_attention import compute_fused_attention
from keras_align.backend.gradients import Backward, call_with_custom_gradient
from keras_align.ops.attention_masks import AttentionMasks
from keras_align.types import Tensor


class _Compaction(NamedTuple):
    """The permutation that moves the valid positions of each sequence to its front."""

    source_indices: Tensor  # (B, T): the position that moves to each index
    target_indices: Tensor  # (B, T): the index that each position moves to
    mask: Tensor  # (B, T), before the permutation
    compact_mask: Tensor  # (B, T), after it
    lengths: Tensor  # (B,), at least 1: the kernels do not define the result of an empty sequence


def can_compact(masks: AttentionMasks) -> bool:
    """Returns whether `compute_compacted_attention` accepts `masks`: a causal mask needs one shared permutation."""
    return not masks.is_causal or masks.query_mask is masks.key_mask


def compute_compacted_attention(
    queries: Tensor, keys: Tensor, values: Tensor, masks: AttentionMasks, scale: float
) -> Tensor:
    """Computes the output of `compute_attention` for a `key_mask`, and optionally a causal or query mask."""
    key_compaction = _create_compaction(masks.key_mask, keys)
    # The values of a sequence without valid keys are all zero, so its output is zero too.
    keys = _permute(keys, key_compaction)
    values = _permute(values, key_compaction)
    if masks.query_mask is None:
        return compute_fused_attention(queries, keys, values, False, scale, key_lengths=key_compaction.lengths)
    is_shared_mask = masks.query_mask is masks.key_mask
    query_compaction = key_compaction if is_shared_mask else _create_compaction(masks.query_mask, queries)
    queries = _permute(queries, query_compaction)
    output = compute_fused_attention(
        queries, keys, values, masks.is_causal, scale, query_compaction.lengths, key_compaction.lengths
    )
    return _permute(output, _invert(query_compaction))


def _create_compaction(mask: Tensor, x: Tensor) -> _Compaction:
    batch_size, _, length, _ = x.shape
    mask = ops.broadcast_to(ops.cast(mask, "bool"), (batch_size, length))
    indices = ops.arange(length, dtype="int32")
    valid_counts = ops.cumsum(ops.cast(mask, "int32"), axis=1, dtype="int32")
    lengths = valid_counts[:, -1:]
    target_indices = ops.where(mask, valid_counts - 1, lengths + indices - valid_counts)
    source_indices = ops.argsort(target_indices, axis=1)
    return _Compaction(source_indices, target_indices, mask, indices < lengths, ops.maximum(lengths[:, 0], 1))


def _invert(compaction: _Compaction) -> _Compaction:
    source_indices, target_indices, mask, compact_mask, lengths = compaction
    return _Compaction(target_indices, source_indices, compact_mask, mask, lengths)


def _permute(x: Tensor, compaction: _Compaction) -> Tensor:
    """Permutes the positions of `x` (B, H, T, D). The result and the gradient are zero at masked positions."""

    def compute_forward(x: Tensor) -> tuple[Tensor, Backward]:
        # The gradient of a gather is a scatter with atomic additions, which is slower than the inverse gather.
        return _gather(x, compaction), lambda upstream: _gather(upstream, _invert(compaction))

    return call_with_custom_gradient(compute_forward, x)


def _gather(x: Tensor, compaction: _Compaction) -> Tensor:
    # The projections and the kernels store a position's heads together, so this gathers contiguous rows.
    rows = ops.take_along_axis(ops.swapaxes(x, 1, 2), compaction.source_indices[:, :, None, None], axis=1)
    return ops.swapaxes(ops.where(compaction.compact_mask[:, :, None, None], rows, ops.zeros((), x.dtype)), 1, 2)
