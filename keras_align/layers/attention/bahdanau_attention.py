"""Additive attention."""

from typing import Any

import keras
from keras import ops

from keras_align.arguments import require_positive
from keras_align.layers.attention.memory_attention import MemoryAttention
from keras_align.layers.base import register
from keras_align.ops.additive_scores import compute_additive_scores, compute_sliced_additive_scores
from keras_align.types import Shape, Tensor


@register
class BahdanauAttention(MemoryAttention):
    """Additive attention, including its query and key projections.

    `e_j = vᵀtanh(W_q·q + W_k·m_j)`, `a = softmax(e)`, `context = Σ_j a_j·m_j`.
    (Bahdanau et al., 2015, "Neural Machine Translation by Jointly Learning to Align and Translate".)

    With `normalize`, `e_j = g·(v/‖v‖)ᵀtanh(W_q·q + W_k·m_j + b)`.
    (Salimans and Kingma, 2016, "Weight Normalization".)

    Args:
        units: The width of the query and key projections.
        normalize: Whether to use the weight-normalized score.
        **kwargs: Base layer arguments, such as `name` and `dtype`.

    Call arguments:
        query: One query (B, Dq), or a sequence of queries (B, T, Dq).
        memory: Shape (B, S, Dm).
        query_mask: Shape (B,) or (B, T), true at valid positions. Defaults to the Keras mask of `query`.
        memory_mask: Shape (B, S). Defaults to the Keras mask of `memory`.
        attention_mask: Shape (T, S) or (B, T, S), true where a query may attend. Any axis may be 1.
        use_causal_mask: Whether query t attends only to positions up to t.
        return_attention_scores: Whether to also return the attention weights.

    Returns:
        The context (B, Dm) or (B, T, Dm) and, with `return_attention_scores`, the weights (B, S) or (B, T, S).

    >>> query = np.ones((2, 5), "float32")
    >>> memory = np.ones((2, 9, 7), "float32")
    >>> ka.layers.BahdanauAttention(units=3)(query, memory).shape
    TensorShape([2, 7])
    """

    def __init__(self, units: int, normalize: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        require_positive(units=units)
        self.units = units
        self.normalize = normalize

    def build(self, query_shape: Shape, memory_shape: Shape) -> None:
        self.query = self.build_dense(query_shape[-1], self.units, "query", use_bias=self.normalize)
        self.key = self.build_dense(memory_shape[-1], self.units, "key", use_bias=False)
        self.v = self.add_weight((self.units, 1), "glorot_uniform", name="v")
        if self.normalize:
            self.gain = self.add_weight((), keras.initializers.Constant(self.units**-0.5), name="gain")

    def compute_keys(self, memory: Tensor) -> Tensor:
        return self.key(memory)

    def compute_scores(self, query: Tensor, keys: Tensor, is_step: bool = False) -> Tensor:
        v = ops.cast(self.v, keys.dtype)
        if self.normalize:
            v = v * ops.cast(self.gain, v.dtype) * ops.rsqrt(ops.sum(ops.square(v)))
        compute_scores = compute_additive_scores if is_step else compute_sliced_additive_scores
        return compute_scores(self.query(query), keys, v)
