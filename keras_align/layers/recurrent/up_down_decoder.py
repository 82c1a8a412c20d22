"""The two-cell decoder of Bottom-Up and Top-Down Attention."""

from typing import Any

import keras
from keras import ops

from keras_align.errors import UserError
from keras_align.layers.attention.memory_attention import MemoryAttention, require_memory_attention
from keras_align.layers.base import register
from keras_align.layers.core.token_embedding import TokenEmbedding
from keras_align.layers.recurrent import cells
from keras_align.layers.recurrent.recurrent_decoder import RecurrentDecoder
from keras_align.ops.masking import masked_mean, one_hot_first_valid
from keras_align.ops.memory import flatten_memory_shapes, repeat_per_beam, unpack_memory
from keras_align.ops.scan import State
from keras_align.types import Nest, Shape, Tensor


@register
class UpDownDecoder(RecurrentDecoder):
    """A decoder with an attention cell, which queries an image's regions, and a language cell, which gives the output.

    `h¹_t = Cell¹([h²_{t−1}; v̄; E·y_{t−1}])`, `v̂_t = Attend(h¹_t, v)`, `h²_t = Cell²([v̂_t; h¹_t])`; the output is h²_t.
    (Anderson et al., 2018, "Bottom-Up and Top-Down Attention for Image Captioning", section 3.2.)

    Args:
        embedding: The `TokenEmbedding` of the caption tokens.
        cell: A `keras.layers.StackedRNNCells` of the attention cell and the language cell.
        attention: A single-head attention layer, such as `SoftAttention`.
        dropout: The dropout rate for the embeddings and the output.
        project_output: Whether to end with `LN(W·x + b)` at the embedding's width.

    Call arguments:
        tokens: The caption token ids, starting with the BOS token.
        memory: The regions v, whose mean is v̄, or a tuple of them and an image vector to use as v̄.
        memory_mask: Boolean (B, N), false at padding. Defaults to the Keras mask of the regions.
        return_attention_scores: Whether to also return the alignment.
        training: Whether to apply dropout and the attention's score noise.

    Returns:
        The features, or `(features, alignment)` with `return_attention_scores`.

    Shapes: `tokens` (B, T), `memory` (B, N, Dm), optionally with (B, Dv) -> (B, T, D); alignment (B, T, N).

    >>> L = ka.layers
    >>> cell = keras.layers.StackedRNNCells([keras.layers.LSTMCell(6), keras.layers.LSTMCell(5)])
    >>> decoder = L.UpDownDecoder(L.TokenEmbedding(10, 8), cell, L.SoftAttention(3))
    >>> decoder(np.array([[1, 4, 7]]), np.ones((1, 36, 4), "float32")).shape
    TensorShape([1, 3, 8])
    """

    def __init__(
        self,
        embedding: TokenEmbedding,
        cell: keras.layers.StackedRNNCells,
        attention: MemoryAttention,
        dropout: float = 0.0,
        project_output: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(embedding, cell, dropout, project_output, **kwargs)
        if len(cells.flatten_cells(cell)) != 2:
            raise UserError(f"`cell` must be a StackedRNNCells of two cells. Received: cell={cell!r}")
        require_memory_attention("attention", attention)
        self.attention = attention

    def build(self, tokens_shape: Shape, memory_shape: Shape) -> None:
        shapes = flatten_memory_shapes(memory_shape)
        if [len(shape) for shape in shapes] not in ([3], [3, 2]):
            raise UserError(
                "`memory` must be the regions (B, N, Dm), or a tuple of them and an image vector (B, Dv). "
                f"Received: memory.shape={memory_shape}"
            )
        regions_shape = shapes[0]
        image_width = shapes[-1][-1]
        attention_cell, language_cell = cells.flatten_cells(self.cell)
        query_width = cells.get_output_size(attention_cell)
        if not attention_cell.built:
            attention_cell.build((None, cells.get_output_size(language_cell) + image_width + self.embedding.width))
        if not language_cell.built:
            language_cell.build((None, regions_shape[-1] + query_width))
        if not self.attention.built:
            self.attention.build((None, query_width), regions_shape)
        super().build(tokens_shape, regions_shape)

    def start(self, memory: Nest, mask: Tensor, max_length: int | None = None) -> tuple[Nest, Nest]:
        """Returns the context and the initial state; see `Decoder.start`."""
        memory_tensors, mask = unpack_memory(memory, mask)
        regions = memory_tensors[0]
        image_vector = memory_tensors[1] if len(memory_tensors) > 1 else masked_mean(regions, mask)
        _, state = super().start(regions, mask)
        context = (self.attention.project_memory(regions, mask), ops.cast(image_vector, self.compute_dtype))
        return context, {**state, "alignment": one_hot_first_valid(mask, self.compute_dtype)}

    def _update_state(self, x: Tensor, context: Nest, state: State, noise: Tensor | None) -> State:
        projected_regions, image_vector = context
        attention_cell, language_cell = cells.flatten_cells(self.cell)
        attention_state_count = len(cells.get_state_sizes(attention_cell))
        attention_states = state["cell"][:attention_state_count]
        language_states = state["cell"][attention_state_count:]

        attention_input = ops.concatenate([state["output"], repeat_per_beam(image_vector, x), x], axis=1)
        query, attention_states = cells.run_cell(attention_cell, attention_input, attention_states)
        attention_output, alignment = self.attention.step(query, projected_regions, state["alignment"], noise)
        language_input = ops.concatenate([attention_output, query], axis=1)
        output, language_states = cells.run_cell(language_cell, language_input, language_states)
        return {"cell": (*attention_states, *language_states), "output": output, "alignment": alignment}
