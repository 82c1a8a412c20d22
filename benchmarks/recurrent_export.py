"""Times an exported Keras BiLSTM in each runtime on one thread, against ONNX's bare `LSTM` operator.

The bare operator takes time-major inputs and right-padded lengths, and returns its own layout. The export takes and
returns Keras's layout, under any mask. A second table gives the time per step by sequence length.

python benchmarks/recurrent_export.py [--units 128] [--rounds 9]
"""

import argparse
import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import onnx
import tensorflow as tf
from timing import print_header, print_row, time_interleaved

import keras_align as ka
from keras_align.runtime.sessions import LiteRTSession, OnnxSession

LENGTH = 500
SCALING_LENGTHS = (100, 500, 2000, 8000)
SCALING_BATCH_SIZE = 4
Runner = Callable[[dict[str, np.ndarray]], Any]


def build_model(units: int, is_masked: bool) -> keras.Model:
    """Returns a BiLSTM whose input width is `units`."""
    inputs = {"x": keras.Input((None, units), name="x")}
    if is_masked:
        inputs["mask"] = keras.Input((None,), dtype="bool", name="mask")
    layer = keras.layers.Bidirectional(keras.layers.LSTM(units, return_sequences=True), name="bilstm")
    return keras.Model(inputs, {"y": layer(inputs["x"], mask=inputs.get("mask"))})


def save_bare_operator(model: keras.Model, is_masked: bool, path: Path) -> None:
    """Writes a graph of one `LSTM` node with the weights of `model`."""

    def reorder_gates(weight: np.ndarray) -> np.ndarray:
        input_gate, forget_gate, candidate, output_gate = np.split(weight, 4, axis=-1)
        return np.concatenate([input_gate, output_gate, forget_gate, candidate], axis=-1).T

    weights = [reorder_gates(weight) for weight in model.get_layer("bilstm").get_weights()]
    kernel, recurrent_kernel, bias = (np.stack(weights[index::3]) for index in range(3))
    units = recurrent_kernel.shape[-1]
    arrays = {"W": kernel, "R": recurrent_kernel, "B": np.concatenate([bias, np.zeros_like(bias)], axis=1)}
    describe = onnx.helper.make_tensor_value_info
    inputs = [describe("x", onnx.TensorProto.FLOAT, ["T", "B", units])]
    input_names = ["x", *arrays]
    if is_masked:
        inputs.append(describe("lengths", onnx.TensorProto.INT32, ["B"]))
        input_names.append("lengths")
    node = onnx.helper.make_node("LSTM", input_names, ["y"], hidden_size=units, direction="bidirectional")
    outputs = [describe("y", onnx.TensorProto.FLOAT, ["T", 2, "B", units])]
    initializers = [onnx.numpy_helper.from_array(array, name) for name, array in arrays.items()]
    graph = onnx.helper.make_graph([node], "bare_lstm", inputs, outputs, initializers)
    onnx.save(onnx.helper.make_model(graph, ir_version=8, opset_imports=[onnx.helper.make_opsetid("", 18)]), path)


def create_runners(units: int, is_masked: bool, directory: Path) -> dict[str, Runner]:
    model = build_model(units, is_masked)
    paths = ka.export(model, directory / "export")
    save_bare_operator(model, is_masked, directory / "bare.onnx")
    saved_model = tf.saved_model.load(paths["saved_model"])
    return {
        "Bare operator": OnnxSession(directory / "bare.onnx"),
        "ONNX": OnnxSession(paths["onnx"]),
        "LiteRT": LiteRTSession(paths["litert"]),
        "SavedModel": lambda inputs: saved_model.signatures["serving_default"](**inputs),
    }


def time_runners(
    runners: dict[str, Runner], shape: tuple[int, int, int], is_masked: bool, round_count: int
) -> dict[str, float]:
    """Returns each runner's median seconds, after checking that all compute the same outputs."""
    batch_size, length, _ = shape
    rng = np.random.default_rng(0)
    inputs = {"x": rng.normal(size=shape).astype("float32")}
    bare_inputs = {"x": np.ascontiguousarray(inputs["x"].transpose(1, 0, 2))}
    if is_masked:
        bare_inputs["lengths"] = rng.integers(length // 2, length, batch_size, dtype="int32", endpoint=True)
        inputs["mask"] = np.arange(length) < bare_inputs["lengths"][:, None]
    calls = {
        name: functools.partial(runner, bare_inputs if name == "Bare operator" else inputs)
        for name, runner in runners.items()
    }
    outputs = {name: np.asarray(call()["y"]) for name, call in calls.items()}  # also the warm-up
    expected = outputs.pop("Bare operator").transpose(2, 0, 1, 3).reshape(batch_size, length, -1)
    for name, output in outputs.items():
        np.testing.assert_allclose(output, expected, atol=1e-4, err_msg=name)
    return time_interleaved(calls, round_count)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--units", type=int, default=128, help="the input width and the state width per direction")
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    keras.utils.set_random_seed(0)

    with tempfile.TemporaryDirectory() as unmasked_directory, tempfile.TemporaryDirectory() as masked_directory:
        runners = {
            False: create_runners(arguments.units, False, Path(unmasked_directory)),
            True: create_runners(arguments.units, True, Path(masked_directory)),
        }
        names = list(runners[True])
        print_header([f"{LENGTH} steps", "Batch", *(f"{name}, ms" for name in names), "ONNX / bare operator"])
        for is_masked in (False, True):
            for batch_size in (1, 32):
                shape = (batch_size, LENGTH, arguments.units)
                seconds = time_runners(runners[is_masked], shape, is_masked, arguments.rounds)
                cells = [f"{1e3 * seconds[name]:.2f}" for name in names]
                ratio = seconds["ONNX"] / seconds["Bare operator"]
                print_row(["Masked" if is_masked else "Unmasked", batch_size, *cells, f"{ratio:.2f}"])

        print()
        print_header([f"Length, masked, batch {SCALING_BATCH_SIZE}", *(f"{name}, µs per step" for name in names)])
        for length in SCALING_LENGTHS:
            shape = (SCALING_BATCH_SIZE, length, arguments.units)
            seconds = time_runners(runners[True], shape, True, max(arguments.rounds // 3, 1))
            print_row([length, *(f"{1e6 * seconds[name] / length:.1f}" for name in names)])


if __name__ == "__main__":
    main()
