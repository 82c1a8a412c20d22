"""A recurrent decoder that attends before each update of its cell."""

from typing import Any

import keras
from keras import ops

from keras_align.arguments import require_positive
from keras_align.layers.attention.memory_attention import MemoryAttention
from keras_align.layers.base import register
from keras_align.layers.core.token_embedding import TokenEmbedding
from keras_align.layers.recurrent import cells
from keras_align.layers.recurrent.attention_decoder import AttentionDecoder
from keras_align.ops.scan import State
from keras_align.types import Nest, Shape, Tensor


@register
class BahdanauDecoder(AttentionDecoder):
    """Attends with the previous state as the query, then updates any Keras cell with the context vector.

    `c_t = Attend(s_{t−1}, memory)`, `s_t = Cell([E·y_{t−1}; c_t], s_{t−1})`, output `maxout(W·[s_t; E·y_{t−1}; c_t])`.
    The query is the first state of the top cell, which is h for an LSTM.
    (Bahdanau et al., 2015, "Neural Machine Translation by Jointly Learning to Align and Translate", appendix A.)

    Args:
        embedding: The `TokenEmbedding` of the target tokens.
        cell: Any Keras recurrent cell, including `StackedRNNCells`.
        attention: A `BahdanauAttention`, `LuongAttention` or `MonotonicAttention`.
        readout_units: The number of maxout units, each the maximum of two linear units.
        dropout: The dropout rate for the embeddings, the cell's output and the readout.
        project_output: Whether to end with `LN(W′·x + b)` at the embedding's width.

    Call arguments:
        tokens: The target token ids, starting with the BOS token.
        memory: The encoded sequence, or a tuple of it and the cell's initial states.
        memory_mask: Boolean (B, S), false at padding. Defaults to the Keras mask of the encoded sequence.
        return_attention_scores: Whether to also return the alignment.
        training: Whether to apply dropout and the attention's score noise.

    Returns:
        The features, or `(features, alignment)` with `return_attention_scores`.

    Shapes: `tokens` (B, T), `memory` (B, S, Dm) -> (B, T, D); alignment (B, T, S).

    >>> L = ka.layers
    >>> decoder = L.BahdanauDecoder(L.TokenEmbedding(10, 8), keras.layers.GRUCell(6), L.BahdanauAttention(3), 5)
    >>> decoder(np.array([[1, 4, 7]]), np.ones((1, 5, 4), "float32")).shape
    TensorShape([1, 3, 8])
    """

    def __init__(
        self,
        embedding: TokenEmbedding,
        cell: keras.Layer,
        attention: MemoryAttention,
        readout_units: int,
        dropout: float = 0.0,
        project_output: bool = True,
        **kwargs: Any,
    ) -> None:
        # The parent's options that this layer ignores are passed explicitly, so that setting one in `kwargs` raises.
        super().__init__(
            embedding,
            cell,
            attention,
            attention_units=None,
            activation=None,
            output_attention=True,
            dropout=dropout,
            project_output=project_output,
            **kwargs,
        )
        require_positive(readout_units=readout_units)
        self.readout_units = readout_units
        top_cell = cells.flatten_cells(cell)[-1]
        self._query_state_index = -len(cells.get_state_sizes(top_cell))

    def _build_sublayers(self, sequence_shape: Shape) -> tuple[int, int]:
        memory_width = sequence_shape[-1]
        if not self.attention.built:
            query_width = cells.get_state_sizes(self.cell)[self._query_state_index]
            self.attention.build((None, query_width), sequence_shape)
        self._build_readout(cells.get_output_size(self.cell) + memory_width)
        return memory_width, self.readout_units

    def _build_readout(self, state_and_context_width: int) -> None:
        input_width = state_and_context_width + self.embedding.width
        self.readout = self.build_dense(input_width, 2 * self.readout_units, "readout")

    def _update_state(self, x: Tensor, context: Nest, state: State, noise: Tensor | None) -> State:
        query = state["cell"][self._query_state_index]
        attention_output, alignment = self.attention.step(query, context, state["alignment"], noise)
        cell_input = ops.concatenate([x, attention_output], axis=1)
        output, cell_states = cells.run_cell(self.cell, cell_input, state["cell"])
        return {"cell": cell_states, "output": output, "attention_output": attention_output, "alignment": alignment}

    def _compute_readout(self, x: Tensor, state: State) -> Tensor:
        readout_input = ops.concatenate([self.drop(state["output"]), x, state["attention_output"]], axis=-1)
        return ops.maximum(*ops.split(self.readout(readout_input), 2, axis=-1))
