"""The Weighted Transformer's block."""

import math
from typing import Any

import keras
from keras import ops

from keras_align.arguments import require_positive, require_range
from keras_align.layers.attention.multi_head_attention import MultiHeadAttention, ProjectedMemory
from keras_align.layers.base import declare_inputs, register
from keras_align.layers.core.dropout import Dropout
from keras_align.layers.core.options import BlockOptions, declare_options
from keras_align.layers.transformer.argument_order import reject_swapped_sizes
from keras_align.layers.transformer.attention_block import AttentionBlock, call_with_optional_scores
from keras_align.layers.transformer.branch_feed_forward import SeparateFeedForwards, SharedFeedForward, mix_branches
from keras_align.layers.transformer.simplex import Simplex, initialize_on_simplex
from keras_align.types import Shape, Tensor


class SeparateHeads(MultiHeadAttention):
    """Multi-head attention that returns its heads as (H, B·T, value_dim). The caller applies Wᴼ."""

    def merge_heads(self, heads: Tensor, leading_shape: Shape) -> Tensor:
        return ops.transpose(ops.reshape(heads, (-1, self.num_heads, self.value_width)), (1, 0, 2))

    def get_output_projection(self) -> tuple[Tensor, Tensor]:
        """Returns Wᴼ (H·value_dim, D) and its bias (D,) or 0, in the compute dtype."""
        bias = ops.cast(self.combine.bias, self.compute_dtype) if self.combine.use_bias else 0.0
        if self.combine.quantization_mode is None:
            return ops.cast(self.combine.kernel, self.compute_dtype), bias
        # Each quantization mode stores its kernel differently. Projecting the identity matrix decodes any of them.
        identity = ops.eye(self.num_heads * self.value_width, dtype=self.compute_dtype)
        return self.combine(identity) - bias, bias


@register
class MultiBranchAttention(AttentionBlock):
    """Attention and a feed-forward network, in which each head is a branch with a learned weight.

    `u_i = x + g·κ_i·head_i(LN(x))·W_i^O`, then `y = Σ_i α_i·(u_i + FFN(LN(u_i)))`; end a stack with a `LayerNorm`.
    The weights `kappa` and `alpha` are projected onto the simplex after every update. The heads attend to `x`,
    or to `memory` if the first call has one.
    (Ahmed et al., 2017, "Weighted Transformer Network for Machine Translation".)

    `ka.Seq2Seq.fit` and `ka.training` apply `relative_rate` and `freeze_last`. Any other model needs
    `callbacks=[ka.callbacks.SimplexSchedule()]` to train with them, and raises an error without it.

    Args:
        num_branches: The number of branches and heads, H. It must divide D, unless `key_dim` is given.
        intermediate_dim: The hidden width of the feed-forward network.
        dropout: The dropout rate of each sublayer's output.
        activation: The activation of the feed-forward network.
        norm_first: If false, `u_i = LN(x + g·κ_i·head_i(x)·W_i^O)` and `y = LN(Σ_i α_i·(u_i + FFN(u_i)))`.
        shared_feed_forward: If false, each branch has its own network with `intermediate_dim / H` hidden units.
        branch_gain: The constant g. At 1, as in the paper, a head reaches the output scaled by about 1/H².
        relative_rate: The learning rate of κ and α, as a multiple of the optimizer's.
        freeze_last: The final fraction of the training run during which κ and α are frozen.
        **kwargs: The further arguments of `TransformerEncoderBlock`. With a `memory`, `position_encoding` and
            `sliding_window` are an error.

    Call arguments:
        x: Shape (B, T, D).
        memory: Shape (B, S, Dm). If `None`, the layer attends to `x`.
        x_mask: Shape (B, T), true at valid positions. Defaults to the Keras mask of `x`.
        memory_mask: Shape (B, S). Defaults to the Keras mask of `memory`.
        attention_mask: Shape (T, S), (B, T, S) or (B, H, T, S), true where a query may attend. Any axis may be 1.
        use_causal_mask: Whether query t attends only to positions up to t.
        return_attention_scores: Whether to also return the attention weights.
        training: Whether to apply dropout.

    Returns:
        The output (B, T, D) and, with `return_attention_scores`, the weights (B, H, T, S).

    >>> layer = ka.layers.MultiBranchAttention(num_branches=2, intermediate_dim=16)
    >>> layer(np.ones((2, 5, 8), "float32")).shape
    TensorShape([2, 5, 8])
    >>> round(float(np.sum(layer.kappa)), 5)
    1.0
    """

    @reject_swapped_sizes
    @declare_options(BlockOptions)
    def __init__(
        self,
        num_branches: int,
        intermediate_dim: int,
        dropout: float = 0.1,
        activation: str = "relu",
        norm_first: bool = True,
        shared_feed_forward: bool = True,
        branch_gain: float = 1.0,
        relative_rate: float = 1.0,
        freeze_last: float = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        require_positive(num_branches=num_branches, intermediate_dim=intermediate_dim)
        require_range("branch_gain", branch_gain, above=0, below=math.inf)
        self.num_branches = num_branches
        self.intermediate_dim = intermediate_dim
        self.dropout = dropout
        self.activation = activation
        self.norm_first = norm_first
        self.shared_feed_forward = shared_feed_forward
        self.branch_gain = branch_gain
        self.relative_rate = relative_rate
        self.freeze_last = freeze_last
        self.simplex = Simplex(relative_rate, freeze_last)
        self.attention = self._create_attention(num_branches, "attention", attention_class=SeparateHeads)
        self.drop = Dropout(dropout, self.layer_options.derive_seed("drop"), dtype=self.dtype_policy)
        feed_forward_arguments = self._get_feed_forward_arguments("feed_forward")
        self.feed_forward = (
            SharedFeedForward(intermediate_dim, activation, **feed_forward_arguments)
            if shared_feed_forward
            else SeparateFeedForwards(num_branches, intermediate_dim, activation, **feed_forward_arguments)
        )

    def build(self, x_shape: Shape, memory_shape: Shape | None = None) -> None:
        self.attention.build(x_shape, memory_shape)
        self.feed_forward.build(x_shape)
        self.attention_residual = self._create_residual(x_shape, 0.0, self.norm_first, "attention_residual")
        self.feed_forward_residual = self._create_residual(
            x_shape, self.dropout, self.norm_first, "feed_forward_residual"
        )
        self.kappa = self._add_branch_weights("kappa")
        self.alpha = self._add_branch_weights("alpha")

    @declare_inputs(x="B T D", memory="B S Dm")
    def call(
        self,
        x: Tensor,
        memory: Tensor | None = None,
        x_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        attention_mask: Tensor | None = None,
        use_causal_mask: bool = False,
        return_attention_scores: bool = False,
        training: bool | None = None,
    ) -> Tensor:
        heads, scores = call_with_optional_scores(
            self.attention,
            return_attention_scores,
            self.attention_residual.prepare_input(x),
            memory,
            query_mask=x_mask,
            memory_mask=memory_mask,
            attention_mask=attention_mask,
            use_causal_mask=use_causal_mask,
        )
        flat_output = self._run_branches(ops.reshape(x, (-1, x.shape[-1])), heads, training)
        output = ops.reshape(flat_output, ops.shape(x))
        return (output, scores) if return_attention_scores else output

    def step_cross_attention(self, x: Tensor, memory: ProjectedMemory, beam_count: int = -1) -> tuple[Tensor, Tensor]:
        """Applies the block to one position per beam.

        Args:
            x: Shape (R, D).
            memory: The result of `attention.project_memory`.
            beam_count: K, or -1 to infer it.

        Returns:
            The output (R, D) and the alignment (R, S).
        """
        query = self.attention_residual.prepare_input(x)
        heads, alignment = self.attention.step_cross_attention(query, memory, beam_count)
        return self._run_branches(x, heads), alignment

    def _add_branch_weights(self, name: str) -> keras.Variable:
        return self.add_weight((self.num_branches,), initialize_on_simplex, constraint=self.simplex, name=name)

    def _run_branches(self, x: Tensor, heads: Tensor, training: bool | None = None) -> Tensor:
        """Returns the output (B·T, D) for `x` (B·T, D) and its attention `heads` (H, B·T, value_dim)."""
        kappa = ops.cast(self.kappa, self.compute_dtype)
        alpha = ops.cast(self.alpha, self.compute_dtype)
        kernel, bias = self.attention.get_output_projection()
        branch_kernels = ops.reshape(kernel, (self.num_branches, -1, x.shape[-1]))
        branch_scales = ops.reshape(kappa * self.branch_gain, (-1, 1, 1))
        attended = ops.matmul(heads, branch_kernels * branch_scales) + bias
        if training and self.dropout:  # All branches share one dropout mask, because sampling H masks is slow.
            attended = attended * self.drop(ops.ones_like(x))
        # The new axis also drops any Keras mask of `x`, which would not fit the branches' axes.
        branches = self.attention_residual(ops.expand_dims(x, 0), attended)
        transformed = self.feed_forward.transform_and_mix(self.feed_forward_residual.prepare_input(branches), alpha)
        return self.feed_forward_residual(mix_branches(branches, alpha), transformed)
