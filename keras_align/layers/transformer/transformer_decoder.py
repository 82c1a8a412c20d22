"""A decoder made of a stack of blocks."""

from collections.abc import Collection, Sequence
from typing import Any

from keras_align.errors import UserError
from keras_align.layers.base import Layer, declare_inputs, register
from keras_align.layers.core.decoder import Decoder
from keras_align.layers.core.dropout import Dropout
from keras_align.layers.core.options import BlockOptions
from keras_align.layers.core.token_embedding import TokenEmbedding
from keras_align.layers.transformer.attention_block import AttentionBlock, call_with_optional_scores
from keras_align.ops.attention import mean_over_heads
from keras_align.types import Nest, Shape, Tensor


@register
class TransformerDecoder(Decoder):
    """A stack of decoder blocks over token embeddings, with cached step-by-step decoding.

    `y = LN(blocks(Dropout(embedding(tokens) + positions), memory))`.
    (Vaswani et al., 2017, "Attention Is All You Need", section 3.1.)

    Args:
        embedding: The `TokenEmbedding` of the target tokens, of width D.
        blocks: Layers with the `call`, `start` and `step` of `TransformerDecoderBlock`, and optionally `report`.
        positions: A `SinusoidalEncoding` or `LearnedPositions`, or `None` if the blocks encode positions themselves.
        dropout: The dropout rate of the embeddings.
        final_norm: Whether to end with LN, which pre-norm blocks need. It has the last block's `normalization` and
            `norm_epsilon`.
        alignment_block: The index of the block whose cross-attention, averaged over heads, is the alignment.
        seed: The seed of the embeddings' dropout masks.
        **kwargs: Base layer arguments, such as `name` and `dtype`.

    Call arguments:
        tokens: Integer ids of shape (B, T). Padding is `embedding.pad_id`.
        memory: Shape (B, S, Dm).
        memory_mask: Shape (B, S), true at valid positions. Defaults to the Keras mask of `memory`.
        return_attention_scores: Whether to also return the alignment.
        training: Whether to apply dropout.

    Returns:
        The features (B, T, D) and, with `return_attention_scores`, the alignment (B, T, S).

    >>> blocks = [ka.layers.TransformerDecoderBlock(num_heads=2, intermediate_dim=16)]
    >>> decoder = ka.layers.TransformerDecoder(ka.layers.TokenEmbedding(10, 8), blocks, ka.layers.SinusoidalEncoding())
    >>> decoder(np.array([[1, 4, 7]]), np.ones((1, 5, 8), "float32")).shape
    TensorShape([1, 3, 8])
    """

    def __init__(
        self,
        embedding: TokenEmbedding,
        blocks: Sequence[Layer],
        positions: Layer | None,
        dropout: float = 0.1,
        final_norm: bool = True,
        alignment_block: int = -1,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(embedding, **kwargs)
        if not -len(blocks) <= alignment_block < len(blocks):
            raise UserError(
                "`alignment_block` must be an index into `blocks`. "
                f"Received: alignment_block={alignment_block}, len(blocks)={len(blocks)}"
            )
        self.blocks = list(blocks)
        self.positions = positions
        self.dropout = dropout
        self.final_norm = final_norm
        self.alignment_block = alignment_block
        self.seed = seed
        self.max_length = getattr(positions, "max_length", None)
        self.drop = Dropout(dropout, seed, dtype=self.dtype_policy)
        options = blocks[-1].layer_options if isinstance(blocks[-1], AttentionBlock) else BlockOptions()
        self.norm = options.create_norm(dtype=self.dtype_policy, name="norm") if final_norm else None

    def build(self, tokens_shape: Shape, memory_shape: Shape) -> None:
        x_shape = (*tokens_shape, self.embedding.width)
        for layer in (self.positions, self.norm):
            if layer is not None and not layer.built:
                layer.build(x_shape)
        for block in self.blocks:
            if not block.built:
                block.build(x_shape, memory_shape)

    @declare_inputs(tokens="B T: int32", memory="B S Dm")
    def call(
        self,
        tokens: Tensor,
        memory: Tensor,
        memory_mask: Tensor | None = None,
        return_attention_scores: bool = False,
        training: bool | None = None,
    ) -> Tensor:
        scored_indices = [self.alignment_block % len(self.blocks)] if return_attention_scores else []
        features, alignments = self._run_blocks(tokens, memory, memory_mask, scored_indices)
        return (features, alignments[0]) if return_attention_scores else features

    def layer_alignments(self, tokens: Tensor, memory: Tensor, memory_mask: Tensor | None) -> list[Tensor]:
        _, alignments = self._run_blocks(tokens, memory, memory_mask, range(len(self.blocks)))
        return alignments

    def start(self, memory: Tensor, mask: Tensor, max_length: int | None = None) -> tuple[Nest, Nest]:
        contexts, states = zip(*(block.start(memory, mask, max_length) for block in self.blocks), strict=True)
        return contexts, states

    def step(self, token: Tensor, index: Tensor, context: Nest, state: Nest) -> tuple[Tensor, Nest, Tensor]:
        x = self._embed_tokens(token, index)
        next_states = []
        alignments = []
        for block, block_context, block_state in zip(self.blocks, context, state, strict=True):
            x, next_state, alignment = block.step(x, index, block_context, block_state)
            next_states.append(next_state)
            alignments.append(alignment)
        return self._apply_final_norm(x), tuple(next_states), alignments[self.alignment_block]

    def report(self, state: Nest) -> dict[str, Tensor]:
        values = {}
        for block, block_state in zip(self.blocks, state, strict=True):
            if hasattr(block, "report"):
                values.update(block.report(block_state))
        return values

    def _run_blocks(
        self, tokens: Tensor, memory: Tensor, memory_mask: Tensor | None, scored_indices: Collection[int]
    ) -> tuple[Tensor, list[Tensor]]:
        """Returns the teacher-forced features (B, T, D) and the alignments (B, T, S) of the blocks `scored_indices`."""
        x = self._embed_tokens(tokens, start=0)
        x_mask = self.embedding.compute_mask(tokens)
        alignments = []
        for index, block in enumerate(self.blocks):
            is_scored = index in scored_indices
            x, scores = call_with_optional_scores(block, is_scored, x, memory, x_mask=x_mask, memory_mask=memory_mask)
            if is_scored:
                alignments.append(mean_over_heads(scores))
        return self._apply_final_norm(x), alignments

    def _embed_tokens(self, tokens: Tensor, start: Tensor) -> Tensor:
        x = self.embedding(tokens)
        if self.positions is not None:
            x = self.positions(x, start=start)
        return self.drop(x)

    def _apply_final_norm(self, x: Tensor) -> Tensor:
        return x if self.norm is None else self.norm(x)
