"""A decoder that wraps any Keras recurrent cell. It is the base class of the recurrent attention decoders."""

from typing import Any

import keras
from keras import ops

from keras_align.errors import UserError
from keras_align.layers.base import declare_inputs, register
from keras_align.layers.core.decoder import Decoder
from keras_align.layers.core.dropout import Dropout
from keras_align.layers.core.normalization import LayerNorm
from keras_align.layers.core.token_embedding import TokenEmbedding
from keras_align.layers.recurrent import cells
from keras_align.layers.recurrent.attention_step import scan_steps
from keras_align.ops.masking import zero_padding
from keras_align.ops.memory import flatten_memory_shapes, unpack_memory
from keras_align.ops.scan import State
from keras_align.types import Nest, Shape, Tensor


@register
class RecurrentDecoder(Decoder):
    """A recurrent decoder without attention, which is conditioned on the source only through its initial state.

    `s_t = Cell(E·y_{t−1}, s_{t−1})`; the features are `LN(W·s_t + b)`.
    (Sutskever et al., 2014, "Sequence to Sequence Learning with Neural Networks".)

    Args:
        embedding: The `TokenEmbedding` of the target tokens.
        cell: Any Keras recurrent cell, including `StackedRNNCells`.
        dropout: The dropout rate for the embeddings and the output.
        project_output: Whether to end with `LN(W·x + b)` at the embedding's width, so that an `OutputHead` can be
            tied to the embedding.

    Call arguments:
        tokens: The target token ids, starting with the BOS token.
        memory: The encoded sequence, or a tuple of it and the cell's initial states, such as the `(sequence, h, c)`
            of a `RecurrentEncoder`. Without states, the cell's default initial state is used.
        memory_mask: Boolean (B, S), false at padding. Defaults to the Keras mask of the encoded sequence.
        return_attention_scores: Whether to also return the alignment, which is all zeros for this decoder.
        training: Whether to apply dropout.

    Returns:
        The features, or `(features, alignment)` with `return_attention_scores`.

    Shapes: `tokens` (B, T), `memory` (B, S, Dm) with states (B, units) -> (B, T, D); alignment (B, T, S).

    >>> decoder = ka.layers.RecurrentDecoder(ka.layers.TokenEmbedding(10, 8), keras.layers.GRUCell(6))
    >>> memory = ka.layers.RecurrentEncoder(3, return_state=True)(np.ones((1, 5, 4), "float32"))
    >>> decoder(np.array([[1, 4, 7]]), memory).shape
    TensorShape([1, 3, 8])
    """

    def __init__(
        self,
        embedding: TokenEmbedding,
        cell: keras.Layer,
        dropout: float = 0.0,
        project_output: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(embedding, **kwargs)
        cells.require_cell(cell)
        self.attention: Any = None  # set by the subclasses that attend to the memory
        self.cell = cell
        self.dropout = dropout
        self.project_output = project_output
        self.drop = Dropout(dropout, dtype=self.dtype_policy)

    def build(self, tokens_shape: Shape, memory_shape: Shape) -> None:
        sequence_shape, *state_shapes = flatten_memory_shapes(memory_shape)
        state_sizes = cells.get_state_sizes(self.cell)
        if state_shapes and [shape[1:] for shape in state_shapes] != [(size,) for size in state_sizes]:
            raise UserError(
                f"The initial states in `memory` must have the cell's state widths {state_sizes}. "
                f"Received: state shapes {state_shapes}"
            )
        extra_input_width, readout_width = self._build_sublayers(sequence_shape)
        if not self.cell.built:
            self.cell.build((None, self.embedding.width + extra_input_width))
        if self.project_output:
            self.projection = self.build_dense(readout_width, self.embedding.width, "projection")
            self.norm = LayerNorm(dtype=self.dtype_policy, name="norm")
            self.norm.build((None, self.embedding.width))

    @declare_inputs(tokens="B T: int32", memory="B S Dm")
    def call(
        self,
        tokens: Tensor,
        memory: Nest,
        memory_mask: Tensor | None = None,
        return_attention_scores: bool = False,
        training: bool | None = None,
    ) -> Nest:
        x = self.drop(self.embedding(tokens))
        tokens_mask = self.embedding.compute_mask(tokens)
        _, memory_mask = unpack_memory(memory, memory_mask)
        context, initial_state = self.start(memory, memory_mask)
        output_names = sorted(initial_state.keys() - {"cell"})
        with cells.dropout_mask_scope(self.cell):
            _, outputs = scan_steps(
                self._update_state, self.attention, context, initial_state, x, tokens_mask, output_names, training
            )
        features = self._compute_features(x, outputs)
        alignment = zero_padding(outputs["alignment"], tokens_mask)
        if getattr(self.attention, "coverage_weight", 0):
            self.add_loss(self.attention.compute_coverage_loss(alignment, tokens_mask, memory_mask))
        return (features, alignment) if return_attention_scores else features

    def start(self, memory: Nest, mask: Tensor, max_length: int | None = None) -> tuple[Nest, Nest]:
        """Returns the context and the initial state; see `Decoder.start`. The state's shape is always fixed."""
        (sequence, *cell_states), mask = unpack_memory(memory, mask)
        state = cells.create_cell_state(self.cell, cell_states, ops.shape(sequence)[0], self.compute_dtype)
        context, attention_state = self._initialize_attention(sequence, mask)
        return context, {**state, **attention_state}

    def step(self, token: Tensor, index: Tensor, context: Nest, state: Nest) -> tuple[Tensor, Nest, Tensor]:
        """Decodes one token per beam; see `Decoder.step`."""
        # The copy has no Keras mask, which cells warn about. On JAX, a reshape would return the same tensor.
        x = ops.copy(self.embedding(token))
        state = self._update_state(x, context, state, None)
        return self._compute_features(x, state), state, state["alignment"]

    def _compute_features(self, x: Tensor, state: State) -> Tensor:
        """The result is not fed back to the cell, so teacher forcing computes it once for all time steps."""
        readout = self.drop(self._compute_readout(x, state))
        return self.norm(self.projection(readout)) if self.project_output else readout

    def _build_sublayers(self, sequence_shape: Shape) -> tuple[int, int]:
        """Returns the width of the cell's input beyond the embedding, and the width of `_compute_readout`."""
        return 0, cells.get_output_size(self.cell)

    def _initialize_attention(self, sequence: Tensor, mask: Tensor) -> tuple[Nest, State]:
        """Returns the context, and the state entries that depend on the memory."""
        return (), {"alignment": ops.zeros(ops.shape(mask), self.compute_dtype)}

    def _update_state(self, x: Tensor, context: Nest, state: State, noise: Tensor | None) -> State:
        """Runs one time step on the embedded token `x`. `noise` is added to the attention scores."""
        output, cell_states = cells.run_cell(self.cell, x, state["cell"])
        return {**state, "cell": cell_states, "output": output}

    def _compute_readout(self, x: Tensor, state: State) -> Tensor:
        """Returns the output before dropout and projection, for one time step or for all."""
        return state["output"]
