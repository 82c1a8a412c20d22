"""The masks of an attention call, kept apart so that their (T, S) conjunction need not be stored."""

import functools
from typing import NamedTuple

from keras import ops

from keras_align.ops.masking import merge_masks, zero_padding
from keras_align.types import Tensor


class AttentionMasks(NamedTuple):
    """Query t attends to key s if every field allows it.

    Attributes:
        query_mask: Shape (B, T).
        key_mask: Shape (B, S).
        attention_mask: Rank 4, and broadcasts to (B, H, T, S). See `expand_attention_mask`.
        is_causal: Whether s <= t is required.
        sliding_window: If given, |t - s| < `sliding_window` is required.
    """

    query_mask: Tensor | None = None
    key_mask: Tensor | None = None
    attention_mask: Tensor | None = None
    is_causal: bool = False
    sliding_window: int | None = None


def expand_attention_mask(attention_mask: Tensor | None) -> Tensor | None:
    """Converts a layer's `attention_mask` argument, of shape (T, S), (B, T, S) or (B, H, T, S), to rank 4."""
    if attention_mask is None or len(attention_mask.shape) == 4:
        return attention_mask
    if len(attention_mask.shape) == 2:
        attention_mask = ops.expand_dims(attention_mask, 0)
    return ops.expand_dims(attention_mask, 1)


def merge_attention_masks(masks: AttentionMasks, query_length: Tensor, key_length: Tensor) -> Tensor | None:
    """Returns the conjunction of `masks`, which broadcasts to (B, H, T, S), or `None` if nothing is masked."""
    shared_masks = []
    if masks.query_mask is not None:
        shared_masks.append(ops.expand_dims(masks.query_mask, 2))
    if masks.key_mask is not None:
        shared_masks.append(ops.expand_dims(masks.key_mask, 1))
    if masks.is_causal or masks.sliding_window:
        query_indices = ops.reshape(ops.arange(query_length, dtype="int32"), (1, -1, 1))
        key_indices = ops.reshape(ops.arange(key_length, dtype="int32"), (1, 1, -1))
        shared_masks.append(_compute_band_mask(masks, query_indices, key_indices))
    shared_mask = merge_masks(*shared_masks)
    return merge_masks(None if shared_mask is None else ops.expand_dims(shared_mask, 1), masks.attention_mask)


def _compute_band_mask(masks: AttentionMasks, query_indices: Tensor, key_indices: Tensor) -> Tensor | None:
    """Returns which pairs of the broadcast indices `is_causal` and `sliding_window` allow; `None` if neither is set."""
    conditions = []
    if masks.is_causal:
        conditions.append(key_indices <= query_indices)
    elif masks.sliding_window:
        conditions.append(key_indices < query_indices + masks.sliding_window)
    if masks.sliding_window:
        conditions.append(key_indices > query_indices - masks.sliding_window)
    return merge_masks(*conditions)


def zero_unattended_keys(x: Tensor, masks: AttentionMasks, query_length: Tensor) -> Tensor:
    """Sets the positions of `x` that `key_mask` and `attention_mask` hide from every query to zero.

    These masks can mark padding that no layer has sanitized, and a zero weight does not cancel inf or NaN.

    Args:
        x: The memory (B, S, Dm), or its keys or values (B, Hkv, S, width).
        masks: The masks of the call.
        query_length: T.
    """
    if masks.attention_mask is None or 1 in tuple(masks.attention_mask.shape[2:]):
        # No mask has a (T, S) shape, so none is created.
        masks = AttentionMasks(key_mask=masks.key_mask, attention_mask=masks.attention_mask)
    mask = merge_attention_masks(masks, query_length, ops.shape(x)[-2])
    if mask is None:
        return x
    is_attended = ops.any(mask, axis=2)
    if len(x.shape) == 3:
        return zero_padding(x, ops.any(is_attended, axis=1))
    group_size = (is_attended.shape[1] or 1) // x.shape[1]
    if group_size > 1:
        is_attended = functools.reduce(ops.logical_or, [is_attended[:, i::group_size] for i in range(group_size)])
    return zero_padding(x, is_attended)
