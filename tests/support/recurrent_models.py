"""Models that apply recurrent layers in many configurations to one explicitly masked sequence."""

from collections.abc import Callable, Mapping

import keras
import numpy as np
from keras import layers, ops

import keras_align as ka

WIDTH = 4
UNITS = 3
# Takes the sequence (B, T, WIDTH), the mask (B, T) and a state (B, UNITS), and returns one or more tensors.
Case = Callable[..., object]


class DelayCell(layers.Layer):
    """Moves its states to later and to earlier indices unchanged. Its output is not one of its states."""

    state_size = (UNITS, UNITS, UNITS, UNITS)
    output_size = 2 * UNITS

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.projection = layers.Dense(UNITS, activation="tanh")

    def build(self, input_shape):
        self.projection.build(input_shape)

    def call(self, x, states):
        newest = self.projection(x) + 0.5 * states[2]
        return ops.concatenate([newest, states[3]], axis=1), [newest, states[0], states[3], states[1] * 1.0]


class Wrapper(layers.Layer):
    """A user's layer that contains a recurrent layer."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.inner_layers = {"gru": layers.GRU(UNITS)}

    def build(self, input_shape):
        self.inner_layers["gru"].build(input_shape)

    def call(self, x, mask=None):
        return 2.0 * self.inner_layers["gru"](x, mask=mask)

    def compute_mask(self, x, mask=None):
        return None


class DoubledLSTMCell(layers.LSTMCell):
    """Has the weights of a stock cell, but not its equations."""

    def call(self, x, states, training=False):
        return super().call(2.0 * x, states, training)


class SplitIntoChunks(layers.Layer):
    """(B, T, WIDTH) -> (B, T, 2, WIDTH / 2), without a mask."""

    def call(self, x):
        return ops.reshape(x, (*ops.shape(x)[:2], 2, WIDTH // 2))


def create_case(layer_class, *args, state_count=0, is_masked=True, merge_mode=False, **kwargs) -> Case:
    """Returns a case for one layer, which is wrapped in `Bidirectional` if `merge_mode` is given."""

    def apply_layer(x, mask, state):
        layer = layer_class(*(argument() if callable(argument) else argument for argument in args), **kwargs)
        if merge_mode is not False:
            layer = layers.Bidirectional(layer, merge_mode=merge_mode)
        initial_state = [state * (index + 1.0) for index in range(state_count)] or None
        return layer(x, mask=mask if is_masked else None, initial_state=initial_state)

    return apply_layer


def apply_shared_layer(x, mask, state):
    layer = layers.LSTM(WIDTH, return_sequences=True)
    return layer(layer(x, mask=mask))


def apply_submodel(x, mask, state):
    inner_x = keras.Input((None, WIDTH))
    inner_mask = keras.Input((None,), dtype="bool")
    return keras.Model([inner_x, inner_mask], Wrapper()(inner_x, mask=inner_mask))([x, mask])


def apply_time_distributed(x, mask, state):
    chunks = SplitIntoChunks()(x)
    chunk_mask = ops.greater(chunks[..., 0], -0.5)
    return layers.TimeDistributed(layers.Bidirectional(layers.LSTM(UNITS)))(chunks, mask=chunk_mask)


def apply_unequal_directions(x, mask, state):
    backward_layer = layers.GRU(UNITS, go_backwards=True, return_sequences=True)
    return layers.Bidirectional(layers.LSTM(UNITS, return_sequences=True), backward_layer=backward_layer)(x, mask=mask)


def create_stacked_cells():
    return [layers.LSTMCell(2), layers.GRUCell(UNITS)]


ALL = {"return_sequences": True, "return_state": True}
LSTM, GRU, RNN = layers.LSTM, layers.GRU, layers.RNN
# Each of these becomes native ONNX operators.
NATIVE_CASES: dict[str, Case] = {
    "bilstm": create_case(LSTM, UNITS, merge_mode="concat", state_count=4, dropout=0.3, recurrent_dropout=0.3, **ALL),
    "backward_gru": create_case(GRU, UNITS, go_backwards=True, state_count=1, **ALL),
    "last_output": create_case(LSTM, UNITS, state_count=2, use_bias=False, zero_output_for_mask=True),
    "encoder": lambda x, mask, state: ka.layers.RecurrentEncoder(UNITS, "lstm", return_state=True)(x, x_mask=mask),
    "time_distributed": apply_time_distributed,
}
MORE_NATIVE_CASES: dict[str, Case] = {
    "sum": create_case(GRU, UNITS, merge_mode="sum", state_count=2, return_state=True),
    "mul": create_case(LSTM, UNITS, merge_mode="mul", return_sequences=True, is_masked=False),
    "ave": create_case(GRU, UNITS, merge_mode="ave", use_bias=False, return_sequences=True),
    "unmerged": create_case(GRU, UNITS, merge_mode=None, **ALL),
    "unmasked_backward": create_case(LSTM, UNITS, go_backwards=True, is_masked=False, state_count=2, **ALL),
    "zeroed_backward": create_case(GRU, UNITS, go_backwards=True, zero_output_for_mask=True),
    "zeroed_sequence": create_case(RNN, lambda: layers.LSTMCell(UNITS), zero_output_for_mask=True, **ALL),
    "gru_encoder": lambda x, mask, state: ka.layers.RecurrentEncoder(UNITS, "gru", False, True)(x, x_mask=mask),
    "shared": apply_shared_layer,
    "submodel": apply_submodel,
    "unequal_directions": apply_unequal_directions,
}
# Each of these becomes a loop in ONNX too.
LOOP_CASES: dict[str, Case] = {
    "reset_before": create_case(GRU, UNITS, reset_after=False, go_backwards=True, state_count=1, **ALL),
    "delay": create_case(RNN, DelayCell, is_masked=False, state_count=4, **ALL),
}
MORE_LOOP_CASES: dict[str, Case] = {
    "activations": create_case(LSTM, UNITS, activation="softsign", recurrent_activation="hard_sigmoid", **ALL),
    "simple": create_case(layers.SimpleRNN, UNITS, merge_mode="concat", dropout=0.2, **ALL),
    "stacked": create_case(RNN, create_stacked_cells, return_sequences=True),
    "subclassed_cell": create_case(RNN, lambda: DoubledLSTMCell(UNITS)),
    "masked_delay": create_case(RNN, DelayCell, return_state=True),
    "convolutional": lambda x, mask, state: layers.ConvLSTM1D(2, 2, padding="same", **ALL)(
        SplitIntoChunks()(x), mask=mask
    ),
}


def build_model(cases: Mapping[str, Case], batch_size: int | None = None, length: int | None = None) -> keras.Model:
    """Returns a model with the outputs of all `cases`. All its weights are random, including the biases."""
    inputs = {
        "x": keras.Input((length, WIDTH), batch_size, name="x"),
        "mask": keras.Input((length,), batch_size, dtype="bool", name="mask"),
        "state": keras.Input((UNITS,), batch_size, name="state"),
    }
    outputs = {
        f"{name}_{index}": output
        for name, case in cases.items()
        for index, output in enumerate(keras.tree.flatten(case(**inputs)))
    }
    model = keras.Model(inputs, outputs)
    rng = np.random.default_rng(0)
    model.set_weights([rng.normal(0, 0.4, weight.shape) for weight in model.weights])
    return model


def create_inputs(mask: np.ndarray) -> dict[str, np.ndarray]:
    """Returns seeded inputs for a model from `build_model`."""
    rng = np.random.default_rng(mask.size)
    return {
        "x": rng.normal(size=(*mask.shape, WIDTH)).astype("float32"),
        "mask": mask,
        "state": rng.normal(size=(len(mask), UNITS)).astype("float32"),
    }
