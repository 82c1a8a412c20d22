"""The decoder of Show and Tell."""

from typing import Any

import keras
from keras import ops

from keras_align.errors import UserError
from keras_align.layers.base import register
from keras_align.layers.core.token_embedding import TokenEmbedding
from keras_align.layers.recurrent import cells
from keras_align.layers.recurrent.recurrent_decoder import RecurrentDecoder
from keras_align.ops.masking import masked_mean
from keras_align.ops.memory import flatten_memory_shapes, repeat_per_beam, unpack_memory
from keras_align.ops.scan import State
from keras_align.types import Nest, Shape, Tensor


@register
class ShowTellDecoder(RecurrentDecoder):
    """A recurrent decoder without attention, conditioned on the mean of an image's features.

    The image vector `v = W·mean(f) + b` is the cell's first input, whose output is discarded. The tokens follow it.
    (Vinyals et al., 2015, "Show and Tell: A Neural Image Caption Generator", section 3.1.)

    Args:
        embedding: The `TokenEmbedding` of the caption tokens.
        cell: Any Keras recurrent cell, including `StackedRNNCells`.
        every_step: Whether to feed the image at every step instead: `h_0 = tanh(v)` and
            `h_t = Cell([E·y_{t−1}; h_0], h_{t−1})`.
        dropout: The dropout rate for the embeddings and the output.
        project_output: Whether to end with `LN(W′·x + b)` at the embedding's width.

    Call arguments:
        tokens: The caption token ids, starting with the BOS token.
        memory: The image features f.
        memory_mask: Boolean (B, N), false at padding. Defaults to the Keras mask of `memory`.
        return_attention_scores: Whether to also return the alignment, which is all zeros for this decoder.
        training: Whether to apply dropout.

    Returns:
        The features, or `(features, alignment)` with `return_attention_scores`.

    Shapes: `tokens` (B, T), `memory` (B, N, C) -> (B, T, D); alignment (B, T, N).

    >>> decoder = ka.layers.ShowTellDecoder(ka.layers.TokenEmbedding(10, 8), keras.layers.LSTMCell(6))
    >>> decoder(np.array([[1, 4, 7]]), np.ones((1, 1, 4), "float32")).shape
    TensorShape([1, 3, 8])
    """

    def __init__(
        self,
        embedding: TokenEmbedding,
        cell: keras.Layer,
        every_step: bool = False,
        dropout: float = 0.0,
        project_output: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(embedding, cell, dropout, project_output, **kwargs)
        self.every_step = every_step

    def build(self, tokens_shape: Shape, memory_shape: Shape) -> None:
        if len(flatten_memory_shapes(memory_shape)) != 1:
            raise UserError(f"`memory` must be one tensor of shape (B, N, C). Received: memory.shape={memory_shape}")
        super().build(tokens_shape, memory_shape)

    def start(self, memory: Nest, mask: Tensor, max_length: int | None = None) -> tuple[Nest, Nest]:
        """Returns the context and the state after the image; see `Decoder.start`."""
        (features,), mask = unpack_memory(memory, mask)
        _, state = super().start(features, mask)
        image_vector = self.image(masked_mean(ops.cast(features, self.compute_dtype), mask))
        if self.every_step:
            image_vector = ops.tanh(image_vector)
            return image_vector, {**state, "cell": (image_vector, *state["cell"][1:])}
        return (), super()._update_state(image_vector, (), state, None)

    def _build_sublayers(self, sequence_shape: Shape) -> tuple[int, int]:
        image_width = cells.get_state_sizes(self.cell)[0] if self.every_step else self.embedding.width
        self.image = self.build_dense(sequence_shape[-1], image_width, "image")
        extra_input_width = image_width if self.every_step else 0
        return extra_input_width, cells.get_output_size(self.cell)

    def _update_state(self, x: Tensor, context: Nest, state: State, noise: Tensor | None) -> State:
        if self.every_step:
            x = ops.concatenate([x, repeat_per_beam(context, x)], axis=1)
        return super()._update_state(x, context, state, noise)
