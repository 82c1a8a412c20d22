"""A GRU or LSTM over a sequence, in a loop that every export format supports."""

from typing import Any

import keras
from keras import ops

from keras_align.arguments import require_choice, require_positive, require_range
from keras_align.layers.base import Layer, declare_inputs, register
from keras_align.layers.recurrent.cells import CELL_CLASSES, get_cell_weights
from keras_align.ops.masking import zero_padding
from keras_align.ops.scan import State, scan_sequence
from keras_align.types import Nest, Shape, Tensor

_STATE_NAMES = {"gru": ("hidden",), "lstm": ("hidden", "cell")}


@register
class RecurrentEncoder(Layer):
    """A GRU or LSTM over a sequence, in one or both directions, that projects all its inputs before its loop.

    `h_t = [f_t; b_t]`, with `f_t = Cell(x_t, f_{t−1})` and `b_t = Cell′(x_t, b_{t+1})`. Masked time steps are skipped,
    and their outputs are zero.
    (Bahdanau et al., 2015, "Neural Machine Translation by Jointly Learning to Align and Translate", section 3.2.)

    `set_weights` accepts the weights of a Keras `GRU` or `LSTM` with default arguments, or of a `Bidirectional` one.

    Args:
        units: The state width in each direction.
        cell: `"gru"` or `"lstm"`.
        bidirectional: Whether to also run a second cell from the last time step to the first.
        return_state: Whether to also return the final states.
        dropout: The dropout rate for the inputs. As in Keras's recurrent layers, each sequence and direction has one
            dropout mask for all its time steps.
        recurrent_dropout: Likewise, for the state h that enters the recurrent kernel. All gates share the mask.
        seed: The random seed of the dropout masks.

    Call arguments:
        x: The input sequence.
        x_mask: Boolean (B, T), false at padding. Defaults to the Keras mask of `x`.
        training: Whether to apply dropout.

    Returns:
        The output sequence. With `return_state`, `(sequence, h)` for a GRU and `(sequence, h, c)` for an LSTM, where
        each state is the concatenation of both directions.

    Shapes: `x` (B, T, D) -> (B, T, 2·units), or (B, T, units) in one direction; states (B, 2·units) or (B, units).

    >>> ka.layers.RecurrentEncoder(units=3, cell="lstm")(np.ones((2, 5, 8), "float32")).shape
    TensorShape([2, 5, 6])
    """

    def __init__(
        self,
        units: int,
        cell: str = "gru",
        bidirectional: bool = True,
        return_state: bool = False,
        dropout: float = 0.0,
        recurrent_dropout: float = 0.0,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        require_positive(units=units)
        require_choice("cell", cell, tuple(CELL_CLASSES))
        require_range("dropout", dropout, minimum=0, below=1)
        require_range("recurrent_dropout", recurrent_dropout, minimum=0, below=1)
        self.units = units
        self.cell = cell
        self.bidirectional = bidirectional
        self.return_state = return_state
        self.dropout = dropout
        self.recurrent_dropout = recurrent_dropout
        self.seed = seed
        self.seed_generator = keras.random.SeedGenerator(seed) if dropout or recurrent_dropout else None
        # The Keras cells only hold the weights: calling them would move the input projection into the loop.
        direction_names = ["forward", "backward"] if bidirectional else ["forward"]
        self.directions = [CELL_CLASSES[cell](units, name=name, dtype=self.dtype_policy) for name in direction_names]

    def build(self, x_shape: Shape) -> None:
        for cell in self.directions:
            cell.build((None, x_shape[-1]))

    @declare_inputs(x="B T D")
    def call(self, x: Tensor, x_mask: Tensor | None = None, training: bool | None = None) -> Nest:
        sequence, *states = self.run_directions(x, x_mask, training)
        return (sequence, *states) if self.return_state else sequence

    def run_directions(self, x: Tensor, mask: Tensor | None, training: bool | None) -> list[Tensor]:
        """Runs the cells. The ONNX exporter overrides this method with the native operator.

        Args:
            x: The input sequence, (B, T, D).
            mask: Boolean (B, T), or `None`.
            training: Whether to apply dropout.

        Returns:
            The output sequence followed by the final states, each with its directions concatenated.
        """
        direction_outputs = [
            self._run_direction(cell, x, mask, reverse=index > 0, training=training)
            for index, cell in enumerate(self.directions)
        ]
        sequence, *states = (
            ops.concatenate(list(tensors), axis=-1) for tensors in zip(*direction_outputs, strict=True)
        )
        return [zero_padding(sequence, mask), *states]

    def _run_direction(
        self, cell: keras.Layer, x: Tensor, mask: Tensor | None, reverse: bool, training: bool | None
    ) -> list[Tensor]:
        """Returns the output sequence of one direction, followed by its final states."""
        kernel, recurrent_kernel, bias = get_cell_weights(cell, x.dtype)
        if self.cell == "gru":
            recurrent_bias = bias[1]
            bias = bias[0]
        if training and self.dropout:
            x = x * ops.expand_dims(self._sample_dropout_scale(x, x.shape[-1], self.dropout), 1)
        recurrent_scale = None
        if training and self.recurrent_dropout:
            recurrent_scale = self._sample_dropout_scale(x, self.units, self.recurrent_dropout)

        def update_state(state: State, input_logits: Tensor, time_index: Tensor) -> State:
            recurrent_input = state["hidden"] if recurrent_scale is None else state["hidden"] * recurrent_scale
            recurrent_logits = ops.matmul(recurrent_input, recurrent_kernel)
            if self.cell == "gru":
                return _update_gru_state(input_logits, recurrent_logits + recurrent_bias, state["hidden"])
            return _update_lstm_state(input_logits + recurrent_logits, state["cell"])

        state_names = _STATE_NAMES[self.cell]
        initial_state = {name: ops.zeros((ops.shape(x)[0], self.units), x.dtype) for name in state_names}
        projected_x = ops.matmul(x, kernel) + bias
        final_state, outputs = scan_sequence(
            update_state, initial_state, projected_x, mask, ["hidden"], reverse, training
        )
        return [outputs["hidden"], *(final_state[name] for name in state_names)]

    def _sample_dropout_scale(self, x: Tensor, width: int, rate: float) -> Tensor:
        """Returns (B, `width`) factors for the batch `x`: 0 with probability `rate`, and otherwise `1 / (1 − rate)`."""
        return keras.random.dropout(ops.ones((ops.shape(x)[0], width), x.dtype), rate, seed=self.seed_generator)


def _update_gru_state(input_logits: Tensor, recurrent_logits: Tensor, hidden_state: Tensor) -> State:
    input_update, input_reset, input_candidate = ops.split(input_logits, 3, axis=1)
    recurrent_update, recurrent_reset, recurrent_candidate = ops.split(recurrent_logits, 3, axis=1)
    update_gate = ops.sigmoid(input_update + recurrent_update)
    reset_gate = ops.sigmoid(input_reset + recurrent_reset)
    candidate = ops.tanh(input_candidate + reset_gate * recurrent_candidate)
    return {"hidden": candidate + update_gate * (hidden_state - candidate)}


def _update_lstm_state(logits: Tensor, cell_state: Tensor) -> State:
    input_gate, forget_gate, candidate, output_gate = ops.split(logits, 4, axis=1)
    cell_state = ops.sigmoid(forget_gate) * cell_state + ops.sigmoid(input_gate) * ops.tanh(candidate)
    return {"hidden": ops.sigmoid(output_gate) * ops.tanh(cell_state), "cell": cell_state}
