"""Scaled dot-product attention."""

from typing import Any

from keras import ops

from keras_align.errors import UserError
from keras_align.layers.base import Layer, declare_inputs, register
from keras_align.layers.core.dropout import Dropout
from keras_align.layers.input_shapes import require_shapes
from keras_align.ops.attention import compute_attention
from keras_align.ops.attention_masks import AttentionMasks, expand_attention_mask, zero_unattended_keys
from keras_align.ops.masking import merge_masks, resolve_mask
from keras_align.types import Shape, Tensor


@register
class ScaledDotProductAttention(Layer):
    """Single-head attention without trainable weights.

    `softmax(QKᵀ/√D)·V` over the unmasked keys. A query without any gives zeros.
    (Vaswani et al., 2017, "Attention Is All You Need", section 3.2.1.)
    Memory is linear in T and S unless the weights are returned.

    Args:
        dropout: The dropout rate of the attention weights.
        **kwargs: Base layer arguments, such as `name` and `dtype`.

    Call arguments:
        query: Shape (B, T, D).
        memory: The keys, of shape (B, S, D). Defaults to `query`.
        values: Shape (B, S, Dv). Defaults to `memory`.
        query_mask: Shape (B, T), true at valid positions. Defaults to the Keras mask of `query`.
        memory_mask: Shape (B, S). Defaults to the Keras mask of `memory`, or to `query_mask` in self-attention.
        values_mask: Shape (B, S), merged with `memory_mask`. Defaults to the Keras mask of `values`.
        attention_mask: Shape (T, S) or (B, T, S), true where a query may attend. Any axis may be 1.
        use_causal_mask: Whether query t attends only to positions up to t.
        return_attention_scores: Whether to also return the attention weights.

    Returns:
        The output (B, T, Dv) and, with `return_attention_scores`, the weights (B, T, S).

    >>> query = np.ones((2, 3, 8), "float32")
    >>> memory = np.ones((2, 7, 8), "float32")
    >>> ka.layers.ScaledDotProductAttention()(query, memory).shape
    TensorShape([2, 3, 8])
    """

    def __init__(self, dropout: float = 0.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.dropout = dropout
        self.drop = Dropout(dropout, dtype=self.dtype_policy)

    def build(self, query_shape: Shape, memory_shape: Shape | None = None) -> None:
        if memory_shape is not None and memory_shape[-1] != query_shape[-1]:
            raise UserError(
                "`query` and `memory` must have equal widths; `MultiHeadAttention` and `BahdanauAttention` project "
                f"both. Received: query.shape={tuple(query_shape)}, memory.shape={tuple(memory_shape)}"
            )

    @declare_inputs(query="B T D", memory="B S Dm", values="B S Dv")
    def call(
        self,
        query: Tensor,
        memory: Tensor | None = None,
        values: Tensor | None = None,
        query_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        values_mask: Tensor | None = None,
        attention_mask: Tensor | None = None,
        use_causal_mask: bool = False,
        return_attention_scores: bool = False,
    ) -> Tensor:
        keys = query if memory is None else memory
        require_shapes(
            query=(query, "B T D"),
            memory=(keys, "B S D"),
            values=(values, "B S Dv"),
            memory_mask=(memory_mask, "B S"),
            values_mask=(values_mask, "B S"),
            attention_mask=(attention_mask, "T? S? | B? T? S?"),
        )
        if memory is None:
            memory_mask = resolve_mask(memory_mask, query_mask)
        memory_mask = merge_masks(memory_mask, values_mask)
        masks = AttentionMasks(query_mask, memory_mask, expand_attention_mask(attention_mask), use_causal_mask)
        if attention_mask is not None or (memory is None and memory_mask is not None):
            # These masks can hide positions that `declare_inputs` has not sanitized.
            keys = zero_unattended_keys(keys, masks, ops.shape(query)[1])
            values = None if values is None else zero_unattended_keys(values, masks, ops.shape(query)[1])
        query_head, key_head, value_head = (
            ops.expand_dims(x, 1) for x in (query, keys, keys if values is None else values)
        )
        output, weights = compute_attention(
            query_head, key_head, value_head, masks, dropout=self.drop, return_weights=return_attention_scores
        )
        output = ops.squeeze(output, 1)
        return (output, ops.squeeze(weights, 1)) if return_attention_scores else output
