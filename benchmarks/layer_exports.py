"""Times the forward pass of the attention layers and their options in Keras and in each export, small and large.

python benchmarks/layer_exports.py [NAME ...]
"""

import argparse
import functools
import tempfile

import keras
import numpy as np
import tensorflow as tf
from timing import CPU_COUNT, print_header, print_row, time_interleaved

import keras_align as ka
from keras_align.runtime.sessions import LiteRTSession, OnnxSession

L = ka.layers

WIDTH = 192
INPUT_SHAPES = ((1, 16), (8, 400))  # (batch size, length)
ROUND_COUNTS = (31, 5)
RUNTIME_NAMES = ("Keras", "SavedModel", "ONNX", "LiteRT")
T5_OPTIONS = {"normalization": "rms", "gated_feed_forward": True, "use_bias": False, "position_encoding": "relative"}


def apply_edge_list_gcn(x):
    """Links each node to the next one."""
    indices = keras.ops.cumsum(keras.ops.ones_like(x[..., 0], "int32"), axis=1) - 1
    edge_index = keras.ops.stack([indices[:, :-1], indices[:, 1:]], axis=2)
    return L.GCNRelationEncoder(1)(x, edge_index=edge_index)


CASES = {
    "attention": lambda x: L.MultiHeadAttention(4)(x),
    "rotary": lambda x: L.MultiHeadAttention(4, position_encoding="rotary")(x),
    "relative": lambda x: L.MultiHeadAttention(4, position_encoding="relative")(x),
    "alibi": lambda x: L.MultiHeadAttention(4, position_encoding="alibi")(x),
    "window": lambda x: L.MultiHeadAttention(4, sliding_window=32)(x),
    "grouped": lambda x: L.MultiHeadAttention(4, num_key_value_heads=1)(x),
    "t5-block": lambda x: L.TransformerEncoderBlock(4, 384, **T5_OPTIONS)(x),
    "pooling": lambda x: L.AttentionPooling(96)(x),
    "attention-rnn": lambda x: L.AttentionRNN(keras.layers.LSTMCell(96), L.LuongAttention())(x, x[:, :16]),
    "edge-list-gcn": apply_edge_list_gcn,
}


def measure_cells(name: str, directory: str) -> list[str]:
    x = keras.Input((None, WIDTH), name="x")
    model = keras.Model(x, CASES[name](x))
    paths = ka.export(model, directory, verbose=False)
    saved_model = tf.saved_model.load(str(paths["saved_model"]))
    runtimes = {
        "Keras": lambda inputs: model.predict_on_batch(inputs["x"]),
        "SavedModel": lambda inputs: saved_model.signatures["serving_default"](x=tf.constant(inputs["x"])),
        "ONNX": OnnxSession(paths["onnx"], CPU_COUNT),
        "LiteRT": LiteRTSession(paths["litert"], CPU_COUNT),
    }
    measurements = []
    for shape, round_count in zip(INPUT_SHAPES, ROUND_COUNTS, strict=True):
        inputs = {"x": np.random.default_rng(0).standard_normal((*shape, WIDTH), np.float32)}
        workloads = {runtime: functools.partial(run, inputs) for runtime, run in runtimes.items()}
        time_interleaved(workloads, 1)  # warm-up
        measurements.append(time_interleaved(workloads, round_count))
    small, large = measurements
    return [f"{1000 * small[runtime]:.2f} / {1000 * large[runtime]:.1f}" for runtime in RUNTIME_NAMES]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(CASES)} (default: all)")
    names = parser.parse_args().names or CASES
    print_header(["Layer, ms for small / large", *RUNTIME_NAMES])
    for name in names:
        with tempfile.TemporaryDirectory() as directory:
            print_row([name, *measure_cells(name, directory)])


if __name__ == "__main__":
    main()
