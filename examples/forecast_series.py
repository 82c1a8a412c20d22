"""Forecasts a multivariate series with `AttentionRNN`, and exports one model for every horizon.

    python examples/forecast_series.py [SERIES.csv]

The file has a header and one row per time step; its fully numeric columns are the series. Without a file, the series
is generated. The last 20% of the rows are the test set, and the 10% before them the validation set.
"""

import argparse

import keras
import numpy as np

import keras_align as ka

HISTORY_LENGTH = 28
HORIZON = 7
UNITS = 32


def load_series(path):
    if path is None:
        waves = np.sin(2 * np.pi * np.arange(1500)[:, None] / [7, 11, 30])
        return waves @ np.random.normal(size=(3, 4)) + np.random.normal(scale=0.2, size=(1500, 4))
    table = np.genfromtxt(path, delimiter=",", skip_header=1, ndmin=2)
    return table[:, ~np.isnan(table).any(axis=0)]


def create_windows(series):
    """Returns the model's inputs, and the `HORIZON` rows that follow each history."""
    windows = np.lib.stride_tricks.sliding_window_view(series, HISTORY_LENGTH + HORIZON, axis=0).transpose(0, 2, 1)
    inputs = {"history": windows[:, :HISTORY_LENGTH], "steps": np.full(len(windows), HORIZON, "int32")}
    return inputs, windows[:, HISTORY_LENGTH:]


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("path", nargs="?")
parser.add_argument("--epochs", type=int, default=20)
arguments = parser.parse_args()
keras.utils.set_random_seed(0)

series = load_series(arguments.path)
validation_start = int(0.7 * len(series))
test_start = int(0.8 * len(series))
scale = series[:validation_start].std(axis=0)
series = ((series - series[:validation_start].mean(axis=0)) / np.where(scale > 0, scale, 1)).astype("float32")
training_data = create_windows(series[:validation_start])
validation_data = create_windows(series[validation_start - HISTORY_LENGTH : test_start])
test_inputs, test_targets = create_windows(series[test_start - HISTORY_LENGTH :])

history = keras.Input((None, series.shape[1]), name="history")
steps = keras.Input((), dtype="int32", name="steps")
memory, state = ka.layers.RecurrentEncoder(UNITS, bidirectional=False, return_state=True, dropout=0.1)(history)
rnn = ka.layers.AttentionRNN(keras.layers.GRUCell(UNITS), ka.layers.BahdanauAttention(UNITS), project_output=True)
forecast, attention = rnn(history[:, -1:], memory, initial_state=state, steps=steps, return_attention_scores=True)
model = keras.Model({"history": history, "steps": steps}, forecast)

model.compile(keras.optimizers.Adam(3e-3), "mse")
early_stopping = keras.callbacks.EarlyStopping(patience=5, restore_best_weights=True)
model.fit(*training_data, 64, arguments.epochs, verbose=0, callbacks=[early_stopping], validation_data=validation_data)

predictions = {
    "AttentionRNN": model.predict(test_inputs, verbose=0),
    "last value": test_inputs["history"][:, -1:],
    "mean of the history": test_inputs["history"].mean(axis=1, keepdims=True),
}
for name, prediction in predictions.items():
    print(f"test MSE over {HORIZON} steps, {name}: {np.mean((prediction - test_targets) ** 2):.3f}")

sample = {name: array[-1:] for name, array in test_inputs.items()}
weights = keras.Model(model.input, attention)(sample).numpy()[0]
past_labels = [str(offset) for offset in range(1 - HISTORY_LENGTH, 1)]
future_labels = [f"+{offset}" for offset in range(1, HORIZON + 1)]
ka.plots.plot_alignment(weights / weights.max(), past_labels, future_labels, "forecast-attention.png")
print("exported:", *ka.export(model, "runs/forecaster").values())
