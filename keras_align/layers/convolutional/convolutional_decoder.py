"""The decoder of ConvS2S."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from keras import ops

from keras_align.backend.onednn import batched_matmul
from keras_align.errors import UserError
from keras_align.layers.base import declare_inputs, register
from keras_align.layers.convolutional.convolution_stack import ConvolutionStack
from keras_align.layers.convolutional.gated_convolution import add_preserving_variance
from keras_align.layers.convolutional.normalized_dense import NormalizedDense
from keras_align.layers.core.decoder import Decoder
from keras_align.layers.core.dropout import Dropout
from keras_align.layers.core.normalization import LayerNorm
from keras_align.layers.core.positions import LearnedPositions
from keras_align.layers.core.token_embedding import TokenEmbedding
from keras_align.ops.masking import masked_softmax, zero_padding
from keras_align.ops.memory import flatten_memory_shapes, unpack_memory
from keras_align.types import Nest, Shape, Tensor


class _AttentionContext(NamedTuple):
    keys: Tensor  # (B, D, S)
    values: Tensor  # (B, S, D), multiplied by the square root of the source length
    mask: Tensor  # (B, 1, S)


@register
class ConvolutionalDecoder(Decoder):
    """Causal gated convolutions, each followed by its own attention, with cached decoding.

    With g the sum of the token and position embeddings and ρ = √½, each block computes `h = GLU(conv(x))`,
    `a = softmax(ρ(W·h + g)ᵀ·keys)`, `c = √m·Σ_j a_j·values_j` over the m unmasked source positions, and
    `x ← ρ(ρ(W′·c + h) + x)`. The features are `LN(W″·x)`, and the alignment is the mean of a over the blocks.
    (Gehring et al., 2017, "Convolutional Sequence to Sequence Learning", section 3.)

    Args:
        embedding: The `TokenEmbedding` of the target tokens.
        convolutions: The `(channels, kernel_size)` of each block.
        max_length: The number of learned position embeddings, which limits the target length.
        dropout: The dropout rate for the embeddings, the input of each block and the output.
        **kwargs: Base layer arguments, such as `name` and `dtype`.

    Call arguments:
        tokens: The target token ids, starting with the BOS token.
        memory: The `(keys, values)` of a `ConvolutionalEncoder`, or one tensor that is used as both.
        memory_mask: Boolean (B, S), false at padding. Defaults to the Keras mask of the keys.
        return_attention_scores: Whether to also return the alignment.
        training: Whether to apply dropout.

    Returns:
        The features, or `(features, alignment)` with `return_attention_scores`.

    Shapes: `tokens` (B, T), `memory` (B, S, D) -> (B, T, D), where D is the embedding's width; alignment (B, T, S).

    >>> decoder = ka.layers.ConvolutionalDecoder(ka.layers.TokenEmbedding(10, 8), [(6, 3)] * 2, max_length=16)
    >>> decoder(np.array([[1, 4, 7]]), np.ones((1, 5, 8), "float32")).shape
    TensorShape([1, 3, 8])
    """

    def __init__(
        self,
        embedding: TokenEmbedding,
        convolutions: Sequence[Sequence[int]],
        max_length: int,
        dropout: float = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(embedding, **kwargs)
        self.stack = ConvolutionStack(convolutions, causal=True, dropout=dropout, dtype=self.dtype_policy, name="stack")
        self.convolutions = convolutions
        self.max_length = max_length
        self.dropout = dropout
        self.positions = LearnedPositions(max_length, dtype=self.dtype_policy, name="positions")
        self.drop = Dropout(dropout, dtype=self.dtype_policy)
        self.norm = LayerNorm(dtype=self.dtype_policy, name="norm")

    def build(self, tokens_shape: Shape, memory_shape: Shape) -> None:
        width = self.embedding.width
        shapes = flatten_memory_shapes(memory_shape)
        if len(shapes) > 2 or any(len(shape) != 3 or shape[-1] != width for shape in shapes):
            raise UserError(
                f"`memory` must be one or two tensors of shape (B, S, {width}), the embedding's width. "
                f"Received: memory.shape={memory_shape}"
            )
        for layer in (self.positions, self.stack, self.norm):
            layer.build((*tokens_shape, width))
        # The query and output projections of each block's attention. Their names are weight paths in saved models.
        self.queries = [NormalizedDense(block.channels, width, dtype=self.dtype_policy) for block in self.stack.blocks]
        self.answers = [NormalizedDense(width, block.channels, dtype=self.dtype_policy) for block in self.stack.blocks]

    @declare_inputs(tokens="B T: int32", memory="B S D")
    def call(
        self,
        tokens: Tensor,
        memory: Nest,
        memory_mask: Tensor | None = None,
        return_attention_scores: bool = False,
        training: bool | None = None,
    ) -> Nest:
        features, alignments = self._decode_sequence(tokens, memory, memory_mask)
        return (features, _average_alignments(alignments)) if return_attention_scores else features

    def layer_alignments(self, tokens: Tensor, memory: Nest, memory_mask: Tensor | None) -> list[Tensor]:
        """Returns the alignment of each block; see `Decoder.layer_alignments`."""
        _, alignments = self._decode_sequence(tokens, memory, memory_mask)
        return alignments

    def start(self, memory: Nest, mask: Tensor, max_length: int | None = None) -> tuple[Nest, Nest]:
        """Returns the context and the initial state; see `Decoder.start`.

        The state is the last `kernel_size − 1` inputs of each block, so its shape is always fixed.
        """
        memory_tensors, mask = unpack_memory(memory, mask)
        keys = zero_padding(ops.cast(memory_tensors[0], self.compute_dtype), mask)
        values = zero_padding(ops.cast(memory_tensors[-1], self.compute_dtype), mask)
        float_mask = ops.expand_dims(ops.cast(mask, "float32"), 1)
        source_length = ops.sum(float_mask, axis=2, keepdims=True)
        scaled_values = values * ops.cast(ops.sqrt(source_length), values.dtype)
        batch_size = ops.shape(keys)[0]
        state = tuple(
            tuple(ops.zeros((batch_size, block.input_width), keys.dtype) for _ in range(block.kernel_size - 1))
            for block in self.stack.blocks
        )
        return _AttentionContext(ops.transpose(keys, (0, 2, 1)), scaled_values, float_mask), state

    def step(self, token: Tensor, index: Tensor, context: Nest, state: Nest) -> tuple[Tensor, Nest, Tensor]:
        """Decodes one token per beam; see `Decoder.step`."""
        next_state = []

        def convolve_cached_window(block_index: int, x: Tensor) -> Tensor:
            window = (*state[block_index], x)
            next_state.append(window[1:])
            return self.stack.blocks[block_index].convolve_window(window)

        features, alignments = self._run_blocks(token, index, context, convolve_cached_window)
        return features, tuple(next_state), _average_alignments(alignments)

    def _decode_sequence(self, tokens: Tensor, memory: Nest, memory_mask: Tensor | None) -> tuple[Tensor, list[Tensor]]:
        """Returns the teacher-forced features and the alignment of each block."""
        context, _ = self.start(memory, memory_mask)
        tokens_mask = self.embedding.compute_mask(tokens)

        def convolve_sequence(block_index: int, x: Tensor) -> Tensor:
            return self.stack.blocks[block_index].convolve_sequence(x, tokens_mask)

        features, alignments = self._run_blocks(tokens, 0, context, convolve_sequence)
        return features, [zero_padding(alignment, tokens_mask) for alignment in alignments]

    def _run_blocks(
        self, tokens: Tensor, start: Tensor, context: _AttentionContext, convolve: Callable[[int, Tensor], Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        """Decodes whole sequences (B, T) or one step (R,), which differ only in `convolve(block_index, x)`."""
        unscaled_embeddings = self.embedding(tokens) * (1 / self.embedding.output_scale)
        embeddings = self.drop(self.positions(unscaled_embeddings, start=start))
        x = self.stack.enter(embeddings)
        alignments = []
        for block_index, block in enumerate(self.stack.blocks):
            hidden = convolve(block_index, x)
            query = add_preserving_variance(self.queries[block_index](hidden), embeddings)
            attention_output, alignment = _compute_attention(query, context)
            hidden = add_preserving_variance(self.answers[block_index](attention_output), hidden)
            x = block.add_residual(x, hidden)
            alignments.append(alignment)
        return self.norm(self.stack.leave(self.drop(x))), alignments


def _average_alignments(alignments: list[Tensor]) -> Tensor:
    return sum(alignments[1:], alignments[0]) / len(alignments)


def _compute_attention(query: Tensor, context: _AttentionContext) -> tuple[Tensor, Tensor]:
    """Returns the attention output and weights. `query` has one vector per position (B, T, D) or per beam (R, D)."""
    batch_size, source_length, width = ops.shape(context.values)
    scores = batched_matmul(ops.reshape(query, (batch_size, -1, width)), context.keys)
    weights = masked_softmax(scores, context.mask)
    output = batched_matmul(weights, context.values)
    leading_shape = ops.shape(query)[:-1]
    return ops.reshape(output, (*leading_shape, width)), ops.reshape(weights, (*leading_shape, source_length))
