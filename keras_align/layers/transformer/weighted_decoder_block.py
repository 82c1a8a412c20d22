"""The Weighted Transformer's decoder block."""

import dataclasses
from typing import Any

from keras import ops

from keras_align.layers.attention.cache import Cache, get_beam_count
from keras_align.layers.attention.multi_head_attention import ProjectedMemory
from keras_align.layers.base import declare_inputs, register
from keras_align.layers.core.options import PositionOptions, declare_options
from keras_align.layers.transformer.attention_block import AttentionBlock
from keras_align.layers.transformer.multi_branch_attention import MultiBranchAttention
from keras_align.types import Shape, Tensor


@register
class WeightedDecoderBlock(AttentionBlock):
    """Causal multi-head self-attention followed by multi-branch attention over a memory.

    `y = branches(x + Dropout(MHA(LN(x))), memory)`. Use it as a block of a `TransformerDecoder`.
    (Ahmed et al., 2017, "Weighted Transformer Network for Machine Translation".)

    Args:
        branches: The `MultiBranchAttention` that attends to the memory. Self-attention takes its `num_branches` (H),
            `dropout`, `norm_first` and its options of `TransformerEncoderBlock`, such as `normalization`.
        **kwargs: Self-attention's `position_encoding`, `sliding_window` and `rotary_max_wavelength`, as in
            `MultiHeadAttention`, and base layer arguments, such as `name` and `dtype`.

    Call arguments:
        x: Shape (B, T, D).
        memory: Shape (B, S, Dm).
        x_mask: Shape (B, T), true at valid positions. Defaults to the Keras mask of `x`.
        memory_mask: Shape (B, S). Defaults to the Keras mask of `memory`.
        use_causal_mask: Whether self-attention at position t reads only positions up to t.
        return_attention_scores: Whether to also return the attention weights over the memory.
        training: Whether to apply dropout.

    Returns:
        The output (B, T, D) and, with `return_attention_scores`, the weights (B, H, T, S).

    >>> block = ka.layers.WeightedDecoderBlock(ka.layers.MultiBranchAttention(2, 16))
    >>> block(np.ones((2, 3, 8), "float32"), np.ones((2, 7, 8), "float32")).shape
    TensorShape([2, 3, 8])
    """

    options_class = PositionOptions

    @declare_options(PositionOptions)
    def __init__(self, branches: MultiBranchAttention, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.branches = branches
        self.layer_options = dataclasses.replace(branches.layer_options, **self.layer_options.get_arguments())
        self.self_attention = self._create_attention(branches.num_branches, "self_attention")

    def build(self, x_shape: Shape, memory_shape: Shape) -> None:
        self.self_attention.build(x_shape)
        self.self_residual = self._create_residual(
            x_shape, self.branches.dropout, self.branches.norm_first, "self_residual"
        )
        if not self.branches.built:
            self.branches.build(x_shape, memory_shape)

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
        return self.branches(
            x, memory, x_mask=x_mask, memory_mask=memory_mask, return_attention_scores=return_attention_scores
        )

    def start(self, memory: Tensor, mask: Tensor, max_length: int | None = None) -> tuple[ProjectedMemory, Cache]:
        """Returns the context and the initial state, as `TransformerDecoderBlock.start` does."""
        context = self.branches.attention.project_memory(memory, mask)
        return context, self.self_attention.create_cache(ops.shape(memory)[0], max_length)

    def step(self, x: Tensor, index: Tensor, context: ProjectedMemory, state: Cache) -> tuple[Tensor, Cache, Tensor]:
        """Returns the output, the next state and the alignment, as `TransformerDecoderBlock.step` does."""
        x, state = self._step_self_attention(x, index, state)
        output, alignment = self.branches.step_cross_attention(x, context, get_beam_count(state))
        return output, state, alignment
