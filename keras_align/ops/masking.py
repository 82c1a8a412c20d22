"""Mask operations. A mask is true at valid positions and false at padding."""

import functools

import keras
from keras import ops

from keras_align.backend.onednn import softmax
from keras_align.types import Tensor

LARGE_NEGATIVE = -1e9  # for float32 only: it overflows float16

# Bounds on the padding values that `sanitize_padding` keeps. A dot product of two projections of such values must be
# finite, and negligible beside `LARGE_NEGATIVE`.
_MAX_PADDING_MAGNITUDE = 256.0
_MAX_FLOAT16_PADDING_MAGNITUDE = 16.0


def masked_softmax(scores: Tensor, mask: Tensor | None, zero_empty: bool = True) -> Tensor:
    """Computes a softmax over the last axis, in float32.

    Args:
        scores: Finite logits. Sanitize the inputs that they are computed from.
        mask: Broadcasts to `scores`. Masked entries get weight zero.
        zero_empty: Whether a fully masked row is zero. Otherwise it is unspecified, which saves one multiplication.

    Returns:
        The weights, with the shape and dtype of `scores`.
    """
    float32_scores = ops.cast(scores, "float32")
    if mask is None:
        return ops.cast(softmax(float32_scores), scores.dtype)
    float_mask = ops.cast(mask, "float32")
    # Subtracted, because oneDNN would fuse an addition into the preceding matmul, in a kernel 100 times slower.
    weights = softmax(float32_scores - (float_mask - 1.0) * LARGE_NEGATIVE)
    return ops.cast(weights * float_mask if zero_empty else weights, scores.dtype)


def compute_attention_mask(
    query: Tensor,
    memory: Tensor,
    query_mask: Tensor | None = None,
    memory_mask: Tensor | None = None,
    attention_mask: Tensor | None = None,
    use_causal_mask: bool = False,
) -> Tensor | None:
    """Merges the masks of an attention call.

    Args:
        query: Shape (B, T, Dq).
        memory: Shape (B, S, Dm).
        query_mask: Shape (B, T).
        memory_mask: Shape (B, S).
        attention_mask: Shape (T, S) or (B, T, S).
        use_causal_mask: Whether query t attends only to memory positions up to t.

    Returns:
        A rank-3 mask that broadcasts to (B, T, S), or `None` if nothing is masked.
    """
    masks = []
    if query_mask is not None:
        masks.append(ops.expand_dims(query_mask, 2))
    if memory_mask is not None:
        masks.append(ops.expand_dims(memory_mask, 1))
    if attention_mask is not None:
        masks.append(attention_mask if len(attention_mask.shape) > 2 else ops.expand_dims(attention_mask, 0))
    if use_causal_mask:
        query_indices = ops.reshape(ops.arange(ops.shape(query)[1], dtype="int32"), (1, -1, 1))
        memory_indices = ops.reshape(ops.arange(ops.shape(memory)[1], dtype="int32"), (1, 1, -1))
        masks.append(memory_indices <= query_indices)
    return merge_masks(*masks)


def merge_masks(*masks: Tensor | None) -> Tensor | None:
    """Returns the logical AND of the `masks` that are not `None`, or `None` if all are."""
    boolean_masks = [ops.cast(mask, "bool") for mask in masks if mask is not None]
    return functools.reduce(ops.logical_and, boolean_masks) if boolean_masks else None


def resolve_mask(explicit_mask: Tensor | None, default_mask: Tensor | None) -> Tensor | None:
    """Returns `explicit_mask`, or `default_mask` if that is `None`."""
    return default_mask if explicit_mask is None else explicit_mask


def get_mask_or_ones(sequence: Tensor, mask: Tensor | None) -> Tensor:
    """Returns the boolean `mask` (B, S) of `sequence` (B, S, D); all true if `mask` is `None`."""
    if mask is None:
        return ops.ones(ops.shape(sequence)[:2], dtype="bool")
    return ops.cast(mask, "bool")


def expand_mask(mask: Tensor, rank: int) -> Tensor:
    """Returns `mask` as booleans, with trailing axes of size 1 appended up to `rank`."""
    mask = ops.cast(mask, "bool")
    for _ in range(rank - len(mask.shape)):
        mask = ops.expand_dims(mask, -1)
    return mask


def zero_padding(sequence: Tensor, mask: Tensor | None) -> Tensor:
    """Sets the masked positions of `sequence` to zero, even if they hold inf or NaN. `mask` covers its leading axes."""
    if mask is None:
        return sequence
    return _select_or_zero(expand_mask(mask, len(sequence.shape)), sequence)


def sanitize_padding(sequence: Tensor, mask: Tensor | None) -> Tensor:
    """Sets the non-finite and large values at the masked positions of `sequence` to zero.

    Other padding values are kept, because a downstream layer that ignores masks, such as `Flatten`, may have been
    trained on the outputs that they produce.
    """
    if mask is None:
        return sequence
    is_float16 = keras.backend.standardize_dtype(sequence.dtype) == "float16"
    max_magnitude = _MAX_FLOAT16_PADDING_MAGNITUDE if is_float16 else _MAX_PADDING_MAGNITUDE
    is_bounded = ops.abs(sequence) < max_magnitude  # false for NaN
    return _select_or_zero(ops.logical_or(expand_mask(mask, len(sequence.shape)), is_bounded), sequence)


def masked_mean(sequence: Tensor, mask: Tensor | None) -> Tensor:
    """Returns the mean (B, D) of `sequence` (B, S, D) over its valid positions; zero for a row without any."""
    float_mask = ops.expand_dims(ops.cast(get_mask_or_ones(sequence, mask), sequence.dtype), -1)
    valid_count = ops.maximum(ops.sum(float_mask, axis=1), 1.0)
    return ops.sum(zero_padding(sequence, mask), axis=1) / valid_count


def one_hot_first_valid(mask: Tensor, dtype: str) -> Tensor:
    """Returns a one-hot (B, S) tensor of `dtype` that marks the first valid position in each row of `mask`."""
    float_mask = ops.cast(mask, "float32")
    is_before_second = ops.cast(ops.cumsum(float_mask, axis=1) < 1.5, "float32")
    return ops.cast(float_mask * is_before_second, dtype)


def _select_or_zero(condition: Tensor, x: Tensor) -> Tensor:
    return ops.where(condition, x, ops.zeros((), x.dtype))
