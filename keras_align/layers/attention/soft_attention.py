"""Soft attention over image features."""

import math
from typing import Any

from keras import ops

from keras_align.arguments import require_choice, require_range
from keras_align.backend.onednn import matmul_transposed
from keras_align.layers.attention.bahdanau_attention import BahdanauAttention
from keras_align.layers.base import declare_inputs, register
from keras_align.ops.masking import get_mask_or_ones, masked_mean, zero_padding
from keras_align.types import Shape, Tensor


@register
class SoftAttention(BahdanauAttention):
    """Attention over a grid or a list of image features.

    `e_i = vᵀtanh(W_q·q + W_k·f_i)`, `a = softmax(e)`, `context = β·Σ_i a_i·f_i`.
    (Xu et al., 2015, "Show, Attend and Tell", sections 3.1 and 4.2.)

    Args:
        units: The width of the query and key projections.
        score: "additive", or "scaled_dot" for `e_i = (W_q·q)ᵀ(W_k·f_i) / √units`.
        gate: Whether `β = σ(wᵀq + b)`, one scalar per query. Otherwise β is 1.
        coverage_weight: λ. For a sequence of queries, the layer adds the doubly stochastic loss
            `λ·mean_i (1 − Σ_t a_ti)²`, which encourages a total weight of 1 for every feature vector.
        **kwargs: Base layer arguments, such as `name` and `dtype`.

    Call arguments:
        query: One query (B, Dq), or a sequence of queries (B, T, Dq).
        features: A grid (B, height, width, C), or a list (B, N, C).
        query_mask: Shape (B,) or (B, T), true at valid positions. Defaults to the Keras mask of `query`.
        features_mask: Shape (B, height, width) or (B, N). Defaults to the Keras mask of `features`.
        attention_mask: Shape (T, N) or (B, T, N), true where a query may attend. A grid counts in row-major order.
        use_causal_mask: Whether query t attends only to the feature vectors up to index t.
        return_attention_scores: Whether to also return the attention weights.

    Returns:
        The context (B, C) or (B, T, C) and, with `return_attention_scores`, the weights. These have the leading axes
        of `query`, followed by (height, width) or N.

    >>> query = np.ones((2, 5), "float32")
    >>> features = np.ones((2, 3, 4, 7), "float32")
    >>> context, scores = ka.layers.SoftAttention(units=6)(query, features, return_attention_scores=True)
    >>> context.shape, scores.shape
    (TensorShape([2, 7]), TensorShape([2, 3, 4]))
    """

    def __init__(
        self, units: int, score: str = "additive", gate: bool = False, coverage_weight: float = 0.0, **kwargs: Any
    ) -> None:
        super().__init__(units, normalize=False, **kwargs)
        require_choice("score", score, ("additive", "scaled_dot"))
        require_range("coverage_weight", coverage_weight, minimum=0, below=math.inf)
        self.score = score
        self.gate = gate
        self.coverage_weight = coverage_weight

    def build(self, query_shape: Shape, features_shape: Shape) -> None:
        if self.score == "additive":
            super().build(query_shape, features_shape)
        else:
            self.query = self.build_dense(query_shape[-1], self.units, "query", use_bias=False)
            self.key = self.build_dense(features_shape[-1], self.units, "key", use_bias=False)
        if self.gate:
            self.gate_layer = self.build_dense(query_shape[-1], 1, "gate", activation="sigmoid")

    @declare_inputs(query="B T Dq | B Dq", features="B height width C | B N C")
    def call(
        self,
        query: Tensor,
        features: Tensor,
        query_mask: Tensor | None = None,
        features_mask: Tensor | None = None,
        attention_mask: Tensor | None = None,
        use_causal_mask: bool = False,
        return_attention_scores: bool = False,
    ) -> Tensor:
        _, *spatial_shape, channel_count = ops.shape(features)
        # The batch size is inferred: tf2onnx miscompiles a reshape that copies it from the output of another reshape.
        memory = (
            features
            if len(spatial_shape) == 1
            else ops.reshape(features, (-1, math.prod(spatial_shape), channel_count))
        )
        memory_mask = None if features_mask is None else ops.reshape(features_mask, ops.shape(memory)[:2])
        context, weights = super().call(
            query, memory, query_mask, memory_mask, attention_mask, use_causal_mask, return_attention_scores=True
        )
        if self.coverage_weight and len(query.shape) == 3:
            self.add_loss(self.compute_coverage_loss(weights, query_mask, memory_mask))
        if not return_attention_scores:
            return context
        return context, ops.reshape(weights, (*ops.shape(query)[:-1], *spatial_shape))

    def compute_scores(self, query: Tensor, keys: Tensor, is_step: bool = False) -> Tensor:
        if self.score == "additive":
            return super().compute_scores(query, keys, is_step)
        return matmul_transposed(self.query(query) * self.units**-0.5, keys)

    def transform_context(self, context: Tensor, query: Tensor) -> Tensor:
        return context * self.gate_layer(query) if self.gate else context

    def compute_coverage_loss(self, weights: Tensor, query_mask: Tensor | None, features_mask: Tensor | None) -> Tensor:
        """Returns the coverage loss of `weights` (B, T, N), averaged over the batch items that have a valid query."""
        coverage = ops.sum(zero_padding(ops.cast(weights, "float32"), query_mask), axis=1)
        squared_errors = masked_mean(ops.expand_dims(ops.square(1.0 - coverage), -1), features_mask)
        has_query = ops.max(ops.cast(get_mask_or_ones(weights, query_mask), "float32"), axis=1, keepdims=True)
        return self.coverage_weight * ops.sum(squared_errors * has_query) / ops.maximum(ops.sum(has_query), 1.0)
