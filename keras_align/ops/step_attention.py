"""Attention in one decoding step, in which the K beams of a batch item form the query axis."""

import numpy as np
from keras import ops

from keras_align.ops.attention import compute_dense_attention
from keras_align.types import Tensor


def compute_step_attention(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, penalty: Tensor | None, scale: float | None
) -> tuple[Tensor, Tensor]:
    """Computes `softmax(scale·QKᵀ − penalty)·V` without copying the keys or values for each query head.

    Args:
        queries: Shape (B, H, K, D).
        keys: Shape (B, Hkv, S, D), where Hkv divides H.
        values: Shape (B, Hkv, S, Dv).
        mask: Shape (S,), (B, 1, 1, S) or (B, 1, K, S). Each query must attend to some key.
        penalty: Shape (1, S) or (H, S). It needs a static K.
        scale: The factor of the dot products. Defaults to `1/√D`.

    Returns:
        The output (B, H, K, Dv) and the weights (B, H, K, S).
    """
    _, head_count, beam_count, key_width = queries.shape
    group_count = keys.shape[1]
    if group_count == head_count:
        penalty = None if penalty is None else ops.expand_dims(penalty, 1)
        return compute_dense_attention(queries, keys, values, mask, None, is_step=True, penalty=penalty, scale=scale)

    # The query heads of a group become further rows of its query axis.
    group_size = head_count // group_count
    batch_size = ops.shape(keys)[0]
    query_count = ops.shape(queries)[2]
    grouped_queries = ops.reshape(queries, (batch_size, group_count, group_size * query_count, key_width))
    if mask is not None and len(mask.shape) == 4 and mask.shape[2] != 1:
        mask = ops.concatenate([mask] * group_size, axis=2)
    if penalty is not None and penalty.shape[0] != 1:
        row_heads = np.repeat(np.arange(head_count, dtype="int32"), beam_count).reshape(group_count, -1)
        penalty = ops.take(penalty, row_heads, axis=0)
    output, weights = compute_dense_attention(
        grouped_queries, keys, values, mask, None, is_step=True, penalty=penalty, scale=scale
    )
    output = ops.reshape(output, (batch_size, head_count, query_count, values.shape[3]))
    return output, ops.reshape(weights, (batch_size, head_count, query_count, ops.shape(keys)[2]))
