"""Scaled dot-product attention: dense for short sequences, and in linear memory for long ones."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
from keras import ops

from keras_align.backend.call_stack import is_traced_by_converter
from keras_align.backend.fused_attention import compute_fused_attention, has_fused_attention
from keras_align.backend.name_scopes import attention_scope
from keras_align.backend.onednn import batched_matmul, matmul_transposed
from keras_align.backend.shapes import is_shape_probe, is_symbolic_size, restore_static_shape, split_batch
from keras_align.backend.trace_mode import TraceMode, is_mode_active
from keras_align.ops.attention_compaction import can_compact, compute_compacted_attention
from keras_align.ops.attention_masks import AttentionMasks, merge_attention_masks
from keras_align.ops.blockwise_attention import compute_blockwise_attention
from keras_align.ops.masking import masked_softmax, zero_padding
from keras_align.types import Tensor

# If T or S is at most this length, the dense weights are used: their size is then linear in the other length.
MAX_DENSE_LENGTH = 512


class WeightDropout(Protocol):
    """The interface of the `Dropout` layer."""

    rate: float

    def __call__(self, x: Tensor) -> Tensor: ...

    def draw_seed(self, x: Tensor) -> Tensor | None: ...


class _Operands(NamedTuple):
    """The arguments of `compute_attention` that have a batch axis, with H key heads."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    masks: AttentionMasks


def compute_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    masks: AttentionMasks,
    distance_bias: Tensor | None = None,
    dropout: WeightDropout | None = None,
    return_weights: bool = False,
    scale: float | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Computes `softmax(scale·QKᵀ + bias)·V` over whole sequences. A query without any key gives zeros.

    Memory is linear in T and S, unless `return_weights` is set or the graph is traced for ONNX or LiteRT.

    Args:
        queries: Shape (B, H, T, D).
        keys: Shape (B, Hkv, S, D), where Hkv divides H. Query head h reads key head `h // (H / Hkv)`. Finite at
            masked positions too: see `zero_unattended_keys`.
        values: Shape (B, Hkv, S, Dv). Finite at masked positions too.
        masks: Which keys each query attends to.
        distance_bias: Shape (H, T + S - 1). Entry `s - t + T - 1` is added to the score of query t and key s.
        dropout: The `Dropout` layer for the weights.
        return_weights: Whether to return the weights.
        scale: The factor of the dot products. Defaults to `1/√D`.

    Returns:
        The output (B, H, T, Dv), and the weights (B, H, T, S) before dropout or `None`.
    """
    num_heads = queries.shape[1]
    operands = _Operands(queries, repeat_key_heads(keys, num_heads), repeat_key_heads(values, num_heads), masks)
    scale = queries.shape[-1] ** -0.5 if scale is None else scale
    lengths = (ops.shape(queries)[2], ops.shape(keys)[2])
    if return_weights or _is_always_dense(queries, lengths):
        output, weights = _attend_densely(operands, lengths, distance_bias, dropout, scale)
        return output, weights if return_weights else None
    if all(isinstance(length, int) for length in lengths):
        output = _attend_in_linear_memory(operands, distance_bias, dropout, scale)
    else:
        output = _attend_by_run_time_length(operands, lengths, distance_bias, dropout, scale)
    return restore_static_shape(output, (*queries.shape[:3], values.shape[3])), None


def compute_dense_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None,
    dropout: Callable[[Tensor], Tensor] | None,
    is_step: bool = False,
    penalty: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Computes `softmax(scale·QKᵀ − penalty)·V` from all scores at once. The ONNX exporter matches this op pattern.

    Args:
        queries: Shape (..., T, D).
        keys: Shape (..., S, D). Finite at masked positions too.
        values: Shape (..., S, Dv). Finite at masked positions too.
        mask: Broadcasts to (..., T, S).
        dropout: Applied to the weights before they multiply `values`.
        is_step: Whether this is a decoding step, which does not zero the weights of a fully masked row.
        penalty: A negated score bias that broadcasts to (..., T, S). oneDNN would fuse an addition into a slow matmul.
        scale: The factor of the dot products. Defaults to `1/√D`.

    Returns:
        The output (..., T, Dv), and the weights (..., T, S) before dropout.
    """
    with attention_scope(is_step):
        # Scaling before the matmul keeps the scores within the range of float16.
        scaled_queries = queries * (queries.shape[-1] ** -0.5 if scale is None else scale)
        scores = matmul_transposed(scaled_queries, keys)
        if penalty is not None:
            scores = ops.cast(scores, "float32") - ops.cast(penalty, "float32")
        weights = ops.cast(masked_softmax(scores, mask, zero_empty=not is_step), queries.dtype)
    return batched_matmul(weights if dropout is None else dropout(weights), values), weights


def repeat_key_heads(x: Tensor, num_heads: int) -> Tensor:
    """Repeats each head of the keys or values `x` (B, Hkv, S, width) for its group. Returns (B, H, S, width)."""
    if x.shape[1] == num_heads:
        return x
    return ops.take(x, np.arange(num_heads, dtype="int32") // (num_heads // x.shape[1]), axis=1)


def _is_always_dense(queries: Tensor, lengths: tuple[Tensor, Tensor]) -> bool:
    if is_mode_active(TraceMode.CONVERSION) or is_mode_active(TraceMode.SHAPE_INFERENCE) or is_shape_probe(queries):
        return True
    if any(is_symbolic_size(size) for size in (ops.shape(queries)[0], *lengths)):
        return True
    if any(isinstance(length, int) and length <= MAX_DENSE_LENGTH for length in lengths):
        return True
    return is_traced_by_converter()  # tf2onnx fails on the blockwise loops for some models


def _attend_densely(
    operands: _Operands,
    lengths: tuple[Tensor, Tensor],
    distance_bias: Tensor | None,
    dropout: WeightDropout | None,
    scale: float,
) -> tuple[Tensor, Tensor]:
    queries, keys, values, masks = operands
    mask = merge_attention_masks(masks, *lengths)
    penalty = None if distance_bias is None else _expand_distance_bias(-distance_bias, *lengths)
    return compute_dense_attention(queries, keys, values, mask, dropout, penalty=penalty, scale=scale)


def _attend_in_linear_memory(
    operands: _Operands, distance_bias: Tensor | None, dropout: WeightDropout | None, scale: float
) -> Tensor:
    queries, keys, values, masks = operands
    seed = None if dropout is None else dropout.draw_seed(queries)
    # The fused kernels would store each of these as a (T, S) tensor, at least on some devices.
    pairwise_terms = (masks.attention_mask, masks.sliding_window, distance_bias, seed)
    is_padded = masks.key_mask is not None
    is_fused = all(term is None for term in pairwise_terms)
    is_fused = is_fused and has_fused_attention(queries, keys, values, masks.is_causal, is_padded)
    if is_fused and is_padded and can_compact(masks):
        return compute_compacted_attention(queries, keys, values, masks, scale)
    if is_fused and not is_padded:
        output = compute_fused_attention(queries, keys, values, masks.is_causal, scale)
    else:
        dropout_rate = 0.0 if dropout is None else dropout.rate
        output = compute_blockwise_attention(queries, keys, values, masks, distance_bias, scale, dropout_rate, seed)
    return output if masks.query_mask is None else zero_padding(output, ops.expand_dims(masks.query_mask, 1))


def _attend_by_run_time_length(
    operands: _Operands,
    lengths: tuple[Tensor, Tensor],
    distance_bias: Tensor | None,
    dropout: WeightDropout | None,
    scale: float,
) -> Tensor:
    """Runs both implementations in a TensorFlow graph, one of them on an empty batch.

    `tf.cond` would trace more slowly, and under XLA would allocate the dense weights for its gradient in either case.
    """
    is_long = ops.minimum(*lengths) > MAX_DENSE_LENGTH
    masks = operands.masks
    tensors = (*operands[:3], masks.query_mask, masks.key_mask, masks.attention_mask)
    parts = [(None, None) if x is None else split_batch(x, is_long) for x in tensors]
    short_batch, long_batch = (
        _Operands(queries, keys, values, masks._replace(query_mask=query_mask, key_mask=key_mask, attention_mask=mask))
        for queries, keys, values, query_mask, key_mask, mask in zip(*parts, strict=True)
    )
    # The causal mask and the bias have no batch axis to empty, so they shrink to one element, which broadcasts.
    query_length, key_length = (ops.where(is_long, 1, length) for length in lengths)
    short_output, _ = _attend_densely(short_batch, (query_length, key_length), distance_bias, dropout, scale)
    long_output = _attend_in_linear_memory(long_batch, distance_bias, dropout, scale)
    return ops.concatenate([short_output, long_output], axis=0)


def _expand_distance_bias(distance_bias: Tensor, query_length: Tensor, key_length: Tensor) -> Tensor:
    """(H, T + S - 1) -> (H, T, S)."""
    query_indices = ops.expand_dims(ops.arange(query_length, dtype="int32"), 1)
    key_indices = ops.expand_dims(ops.arange(key_length, dtype="int32"), 0)
    return ops.take(distance_bias, key_indices - query_indices + (query_length - 1), axis=1)


def zero_unattended(memory: Tensor, mask: Tensor) -> Tensor:
    """Sets the positions of `memory` (..., S, D) that `mask` (..., T, S) hides from every query to zero.

    An `attention_mask` can mark padding that no padding mask does, and a zero weight does not cancel inf or NaN.
    """
    return zero_padding(memory, ops.any(mask, axis=-2))


def mean_over_heads(weights: Tensor) -> Tensor:
    """Returns the float32 mean (B, T, S) of the attention `weights` (B, H, T, S)."""
    return ops.mean(ops.cast(weights, "float32"), axis=1)
