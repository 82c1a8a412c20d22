"""Multiplicative attention."""

from typing import Any

from keras import ops

from keras_align.arguments import require_choice, require_range
from keras_align.backend.onednn import matmul_transposed
from keras_align.errors import UserError
from keras_align.layers.attention.memory_attention import MemoryAttention
from keras_align.layers.base import register
from keras_align.types import Shape, Tensor


@register
class LuongAttention(MemoryAttention):
    """Multiplicative attention.

    `e_j = qᵀW·m_j` ("general") or `qᵀm_j` ("dot"), `a = softmax(e)`, `context = Σ_j a_j·m_j`.
    (Luong et al., 2015, "Effective Approaches to Attention-based Neural Machine Translation", section 3.1.)

    Args:
        score: "general" or "dot". "dot" requires Dq = Dm.
        scale: Whether to multiply the scores by a trainable scalar that is initialized to 1.
        temperature: A constant that divides the scores. `√Dq` keeps wide inputs from saturating the softmax.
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
    >>> ka.layers.LuongAttention(scale=True)(query, memory).shape
    TensorShape([2, 7])
    """

    def __init__(self, score: str = "general", scale: bool = False, temperature: float = 1.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        require_choice("score", score, ("general", "dot"))
        require_range("temperature", temperature, above=0)
        self.score = score
        self.scale = scale
        self.temperature = temperature

    def build(self, query_shape: Shape, memory_shape: Shape) -> None:
        if self.score == "general":
            self.key = self.build_dense(memory_shape[-1], query_shape[-1], "key", use_bias=False)
        elif query_shape[-1] != memory_shape[-1]:
            raise UserError(
                '`query` and `memory` must have equal widths for score="dot"; score="general" projects the memory. '
                f"Received: query.shape={tuple(query_shape)}, memory.shape={tuple(memory_shape)}"
            )
        if self.scale:
            self.gain = self.add_weight((), "ones", name="gain")

    def compute_keys(self, memory: Tensor) -> Tensor:
        keys = self.key(memory) if self.score == "general" else ops.cast(memory, self.compute_dtype)
        # The keys are scaled once per sequence, whereas the scores would be scaled at every step.
        if self.temperature != 1:
            keys = keys * (1 / self.temperature)
        return keys * ops.cast(self.gain, keys.dtype) if self.scale else keys

    def compute_scores(self, query: Tensor, keys: Tensor, is_step: bool = False) -> Tensor:
        return matmul_transposed(query, keys)
