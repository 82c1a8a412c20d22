"""The decoder of Show, Attend and Tell."""

from typing import Any

import keras
from keras import ops

from keras_align.errors import UserError
from keras_align.layers.attention.soft_attention import SoftAttention
from keras_align.layers.base import register
from keras_align.layers.core.token_embedding import TokenEmbedding
from keras_align.layers.recurrent.bahdanau_decoder import BahdanauDecoder
from keras_align.ops.scan import State
from keras_align.types import Tensor


@register
class ShowAttendTellDecoder(BahdanauDecoder):
    """Attends to image features with the previous state as the query, then updates its cell with the context vector.

    `z_t = Attend(h_{t−1}, features)`, `h_t = Cell([E·y_{t−1}; z_t])`, output `tanh(E·y_{t−1} + L_h·h_t + L_z·z_t)`.
    Teacher forcing adds the attention's coverage loss. (Xu et al., 2015, "Show, Attend and Tell", section 3.1.)

    Args:
        embedding: The `TokenEmbedding` of the caption tokens.
        cell: Any Keras recurrent cell, including `StackedRNNCells`.
        attention: A `SoftAttention`.
        dropout: The dropout rate for the embeddings and for the readout's input and output.
        project_output: Whether to end with `LN(W·x + b)` at the embedding's width.

    Call arguments:
        tokens: The caption token ids, starting with the BOS token.
        memory: The image features, or a tuple of them and the cell's initial states.
        memory_mask: Boolean (B, N), false at padding. Defaults to the Keras mask of the image features.
        return_attention_scores: Whether to also return the alignment.
        training: Whether to apply dropout.

    Returns:
        The features, or `(features, alignment)` with `return_attention_scores`.

    Shapes: `tokens` (B, T), `memory` (B, N, C) -> (B, T, D); alignment (B, T, N).

    >>> L = ka.layers
    >>> attention = L.SoftAttention(3, gate=True, coverage_weight=1.0)
    >>> decoder = L.ShowAttendTellDecoder(L.TokenEmbedding(10, 8), keras.layers.LSTMCell(6), attention)
    >>> decoder(np.array([[1, 4, 7]]), np.ones((1, 49, 4), "float32")).shape, len(decoder.losses)
    (TensorShape([1, 3, 8]), 1)
    """

    def __init__(
        self,
        embedding: TokenEmbedding,
        cell: keras.Layer,
        attention: SoftAttention,
        dropout: float = 0.0,
        project_output: bool = True,
        **kwargs: Any,
    ) -> None:
        if not isinstance(attention, SoftAttention):
            raise UserError(f"`attention` must be a SoftAttention. Received: attention={attention!r}")
        super().__init__(embedding, cell, attention, embedding.width, dropout, project_output, **kwargs)

    def _build_readout(self, state_and_context_width: int) -> None:
        self.readout = self.build_dense(state_and_context_width, self.embedding.width, "readout")

    def _compute_readout(self, x: Tensor, state: State) -> Tensor:
        readout_input = self.drop(ops.concatenate([state["output"], state["attention_output"]], axis=-1))
        return ops.tanh(x + self.readout(readout_input))
