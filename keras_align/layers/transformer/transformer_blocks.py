"""The Transformer's encoder and decoder blocks."""

from typing import Any

from keras import ops

from keras_align.layers.attention.cache import Cache
from keras_align.layers.attention.multi_head_attention import ProjectedMemory
from keras_align.layers.base import declare_inputs, register
from keras_align.layers.core.feed_forward import FeedForward
from keras_align.layers.core.options import BlockOptions, declare_options
from keras_align.layers.transformer.argument_order import reject_swapped_sizes
from keras_align.layers.transformer.attention_block import AttentionBlock, call_with_optional_scores
from keras_align.types import Shape, Tensor


class TransformerBlock(AttentionBlock):
    """The arguments and sublayers that the encoder and decoder blocks share."""

    @reject_swapped_sizes
    @declare_options(BlockOptions)
    def __init__(
        self,
        num_heads: int,
        intermediate_dim: int,
        dropout: float = 0.1,
        attention_dropout: float = 0.0,
        activation: str = "relu",
        norm_first: bool = True,
        activation_dropout: float = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.num_heads = num_heads
        self.intermediate_dim = intermediate_dim
        self.dropout = dropout
        self.attention_dropout = attention_dropout
        self.activation = activation
        self.norm_first = norm_first
        self.activation_dropout = activation_dropout
        self.self_attention = self._create_attention(num_heads, "self_attention", attention_dropout)
        self.feed_forward = FeedForward(
            intermediate_dim,
            activation,
            dropout=activation_dropout,
            seed=self.layer_options.derive_seed("feed_forward"),
            **self._get_feed_forward_arguments("feed_forward"),
        )

    def build(self, x_shape: Shape) -> None:
        self.self_attention.build(x_shape)
        self.feed_forward.build(x_shape)
        self.self_residual = self._create_residual(x_shape, self.dropout, self.norm_first, "self_residual")
        self.feed_forward_residual = self._create_residual(
            x_shape, self.dropout, self.norm_first, "feed_forward_residual"
        )

    def _apply_feed_forward(self, x: Tensor) -> Tensor:
        transformed = self.feed_forward(self.feed_forward_residual.prepare_input(x))
        return self.feed_forward_residual(x, transformed)


@register
class TransformerEncoderBlock(TransformerBlock):
    """Self-attention followed by a feed-forward network.

    Each sublayer f is applied as `x + Dropout(f(LN(x)))`, so end a stack of blocks with a `LayerNorm` or an `RMSNorm`.
    (Vaswani et al., 2017, "Attention Is All You Need", section 3.1.)

    Args:
        num_heads: The number of attention heads, H. It must divide D, unless `key_dim` is given.
        intermediate_dim: The hidden width of the feed-forward network.
        dropout: The dropout rate of each sublayer's output.
        attention_dropout: The dropout rate of the attention weights.
        activation: The activation of the feed-forward network.
        norm_first: If false, each sublayer is the paper's `LN(x + Dropout(f(x)))`, which needs a longer warm-up.
        activation_dropout: The dropout rate of the feed-forward network's hidden layer.
        normalization: LN is a `LayerNorm` for "layer", and an `RMSNorm` for "rms".
        norm_epsilon: The `epsilon` of LN.
        gated_feed_forward: Whether the feed-forward network is `gated`; see `FeedForward`.
        **kwargs: Base layer arguments, such as `name` and `dtype`, and these arguments of `MultiHeadAttention`:
            `key_dim`, `value_dim`, `num_key_value_heads`, `attention_scale`, `position_encoding`, `sliding_window`,
            `rotary_max_wavelength`, `use_bias`, `kernel_initializer`, `bias_initializer`, `kernel_regularizer`,
            `bias_regularizer` and `seed`. The last six apply to every projection or dropout in the block.

    Call arguments:
        x: Shape (B, T, D).
        x_mask: Shape (B, T), true at valid positions. Defaults to the Keras mask of `x`.
        attention_mask: Shape (T, T), (B, T, T) or (B, H, T, T), true where a query may attend. Any axis may be 1.
        use_causal_mask: Whether position t attends only to positions up to t.
        return_attention_scores: Whether to also return the attention weights.
        training: Whether to apply dropout.

    Returns:
        The output (B, T, D) and, with `return_attention_scores`, the weights (B, H, T, T).

    >>> block = ka.layers.TransformerEncoderBlock(num_heads=2, intermediate_dim=16)
    >>> block(np.ones((2, 5, 8), "float32")).shape
    TensorShape([2, 5, 8])
    """

    @declare_inputs(x="B T D")
    def call(
        self,
        x: Tensor,
        x_mask: Tensor | None = None,
        attention_mask: Tensor | None = None,
        use_causal_mask: bool = False,
        return_attention_scores: bool = False,
        training: bool | None = None,
    ) -> Tensor:
        x, scores = self._apply_self_attention(
            x,
            return_attention_scores,
            query_mask=x_mask,
            attention_mask=attention_mask,
            use_causal_mask=use_causal_mask,
        )
        x = self._apply_feed_forward(x)
        return (x, scores) if return_attention_scores else x


@register
class TransformerDecoderBlock(TransformerBlock):
    """Causal self-attention, cross-attention over a memory, and a feed-forward network.

    `y = FFN(CrossAttention(CausalSelfAttention(x), memory))`, where each sublayer has the residual connection and
    normalization of `TransformerEncoderBlock`. `start` and `step` decode one position at a time.
    (Vaswani et al., 2017, "Attention Is All You Need", section 3.1.)

    Args:
        num_heads: The number of attention heads, H. It must divide D, unless `key_dim` is given.
        intermediate_dim: The hidden width of the feed-forward network.
        dropout: The dropout rate of each sublayer's output.
        attention_dropout: The dropout rate of the attention weights.
        activation: The activation of the feed-forward network.
        norm_first: Whether to normalize each sublayer's input (pre-norm) or its residual sum (post-norm).
        activation_dropout: The dropout rate of the feed-forward network's hidden layer.
        **kwargs: The further arguments of `TransformerEncoderBlock`. `position_encoding` and `sliding_window` apply to
            self-attention only.

    Call arguments:
        x: Shape (B, T, D).
        memory: Shape (B, S, Dm).
        x_mask: Shape (B, T), true at valid positions. Defaults to the Keras mask of `x`.
        memory_mask: Shape (B, S). Defaults to the Keras mask of `memory`.
        use_causal_mask: Whether self-attention at position t reads only positions up to t.
        return_attention_scores: Whether to also return the cross-attention weights.
        training: Whether to apply dropout.

    Returns:
        The output (B, T, D) and, with `return_attention_scores`, the weights (B, H, T, S).

    >>> block = ka.layers.TransformerDecoderBlock(num_heads=2, intermediate_dim=16)
    >>> block(np.ones((2, 3, 8), "float32"), np.ones((2, 7, 8), "float32")).shape
    TensorShape([2, 3, 8])
    """

    def build(self, x_shape: Shape, memory_shape: Shape) -> None:  # type: ignore[override]
        super().build(x_shape)
        self.cross_attention = self._create_attention(
            self.num_heads, "cross_attention", self.attention_dropout, use_positions=False
        )
        self.cross_attention.build(x_shape, memory_shape)
        self.cross_residual = self._create_residual(x_shape, self.dropout, self.norm_first, "cross_residual")

    @declare_inputs(x="B T D", memory="B S Dm")
    def call(
        self,
        x: Tensor,
        memory: Tensor,
        x_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        use_causal_mask: bool = True,
        return_attention_scores: bool = False,
        training: bool | None = None,
    ) -> Tensor:
        x, _ = self._apply_self_attention(x, return_scores=False, query_mask=x_mask, use_causal_mask=use_causal_mask)
        query = self.cross_residual.prepare_input(x)
        attended, scores = call_with_optional_scores(
            self.cross_attention, return_attention_scores, query, memory, query_mask=x_mask, memory_mask=memory_mask
        )
        x = self._apply_feed_forward(self.cross_residual(x, attended))
        return (x, scores) if return_attention_scores else x

    def start(self, memory: Tensor, mask: Tensor, max_length: int | None = None) -> tuple[ProjectedMemory, Cache]:
        """Prepares step-by-step decoding.

        Args:
            memory: Shape (B, S, Dm).
            mask: The memory's mask (B, S).
            max_length: If given, the state keeps a static shape for this many steps.

        Returns:
            The context and the initial state for `step`.
        """
        cache = self.self_attention.create_cache(ops.shape(memory)[0], max_length)
        return self.cross_attention.project_memory(memory, mask), cache

    def step(self, x: Tensor, index: Tensor, context: ProjectedMemory, state: Cache) -> tuple[Tensor, Cache, Tensor]:
        """Decodes one position.

        Args:
            x: The input (R, D) at that position.
            index: The position, from 0.
            context: The context from `start`.
            state: The state from `start` or from the previous step.

        Returns:
            The output (R, D), the next state and the alignment (R, S).
        """
        x, state = self._step_self_attention(x, index, state)
        x, alignment = self._step_cross_attention(x, context, state)
        return self._apply_feed_forward(x), state, alignment
