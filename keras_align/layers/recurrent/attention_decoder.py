"""A recurrent decoder that attends after each update of its cell."""

from typing import Any

import keras

from keras_align.arguments import require_positive
from keras_align.layers.attention.memory_attention import MemoryAttention, require_memory_attention
from keras_align.layers.base import register
from keras_align.layers.core.token_embedding import TokenEmbedding
from keras_align.layers.recurrent import cells
from keras_align.layers.recurrent.attention_step import create_attention_state, run_attention_step
from keras_align.layers.recurrent.recurrent_decoder import RecurrentDecoder
from keras_align.ops.scan import State
from keras_align.types import Nest, Shape, Tensor


@register
class AttentionDecoder(RecurrentDecoder):
    """Updates any Keras cell, attends with its output as the query, and feeds the result to the next step.

    `s_t = Cell([E·y_{t−1}; s̃_{t−1}])`, `c_t = Attend(s_t, memory)`, `s̃_t = activation(W·[s_t; c_t])`, `s̃_0 = 0`.
    (Luong et al., 2015, "Effective Approaches to Attention-based Neural Machine Translation", section 3.)

    Args:
        embedding: The `TokenEmbedding` of the target tokens.
        cell: Any Keras recurrent cell, including `StackedRNNCells`.
        attention: A `LuongAttention`, `BahdanauAttention` or `MonotonicAttention`.
        attention_units: The width of s̃. With `None` there is no W and no activation, and s̃ is the context vector c.
        activation: The activation of s̃.
        output_attention: Whether the output is s̃_t rather than s_t.
        dropout: The dropout rate for the embeddings and the output.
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
    >>> decoder = L.AttentionDecoder(L.TokenEmbedding(10, 8), keras.layers.LSTMCell(6), L.LuongAttention(), 6)
    >>> decoder(np.array([[1, 4, 7]]), np.ones((1, 5, 4), "float32")).shape
    TensorShape([1, 3, 8])
    """

    def __init__(
        self,
        embedding: TokenEmbedding,
        cell: keras.Layer,
        attention: MemoryAttention,
        attention_units: int | None = None,
        activation: str | None = "tanh",
        output_attention: bool = True,
        dropout: float = 0.0,
        project_output: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(embedding, cell, dropout, project_output, **kwargs)
        require_memory_attention("attention", attention)
        require_positive(attention_units=attention_units)
        self.attention = attention
        self.attention_units = attention_units
        self.activation = activation
        self.output_attention = output_attention

    def _build_sublayers(self, sequence_shape: Shape) -> tuple[int, int]:
        cell_width = cells.get_output_size(self.cell)
        memory_width = sequence_shape[-1]
        if not self.attention.built:
            self.attention.build((None, cell_width), sequence_shape)
        if self.attention_units:
            self.combine = self.build_dense(
                cell_width + memory_width, self.attention_units, "combine", activation=self.activation, use_bias=False
            )
        attention_width = self.attention_units or memory_width
        readout_width = attention_width if self.output_attention else cell_width
        return attention_width, readout_width

    def _initialize_attention(self, sequence: Tensor, mask: Tensor) -> tuple[Nest, State]:
        attention_width = self.attention_units or sequence.shape[-1]
        state = create_attention_state(mask, attention_width, self.compute_dtype)
        return self.attention.project_memory(sequence, mask), state

    def _update_state(self, x: Tensor, context: Nest, state: State, noise: Tensor | None) -> State:
        combine = self.combine if self.attention_units else None
        return run_attention_step(self.cell, self.attention, combine, x, context, state, noise)

    def _compute_readout(self, x: Tensor, state: State) -> Tensor:
        return state["attention_output" if self.output_attention else "output"]
