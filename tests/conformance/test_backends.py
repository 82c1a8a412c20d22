"""A model saved on TensorFlow loads, gives the same outputs and trains on JAX and torch, without TensorFlow."""

import importlib.util
import os
import subprocess
import sys

import numpy as np
import pytest

from support.conformance import build_all_layers_model, collect_layer_cases
from support.conformance.inputs import SOURCE_IDS, TARGET_IDS

LOAD_PREDICT_AND_TRAIN = """
import sys

sys.modules["tensorflow"] = None  # Importing it now raises ImportError.
import keras, keras_align, numpy as np

model = keras.saving.load_model("model.keras")
inputs = list(np.load("inputs.npz").values())
outputs = model.predict_on_batch(inputs)
targets = {name: output + 1 for name, output in outputs.items() if output.dtype.kind == "f"}
training_model = keras.Model(model.inputs, {name: model.output[name] for name in targets})
training_model.compile(keras.optimizers.SGD(1e-4), {name: "mse" for name in targets})
assert np.isfinite(training_model.train_on_batch(inputs, targets, return_dict=True)["loss"])
assert all(np.isfinite(weight).all() for weight in model.get_weights())
np.savez("outputs.npz", **outputs)
"""
DISABLE_TF32_ON_TORCH = """
import torch
from keras_align.backend.precision import disable_tf32

torch.set_float32_matmul_precision("medium")
with disable_tf32():
    print(torch.get_float32_matmul_precision())
print(torch.get_float32_matmul_precision())
"""
REPRESENTATIVE_CASES = [case for case in collect_layer_cases() if case.representative]


@pytest.mark.parametrize(
    ("backend", "cases"),
    [
        pytest.param("jax", REPRESENTATIVE_CASES, id="jax-representatives", marks=pytest.mark.integration),
        pytest.param("jax", collect_layer_cases(), id="jax-all", marks=pytest.mark.slow),
        pytest.param("torch", collect_layer_cases(), id="torch-all", marks=pytest.mark.slow),
    ],
)
def test_backend_loads_predicts_and_trains(backend, cases, tmp_path):
    if backend == "torch" and importlib.util.find_spec("torch") is None:  # Only the subprocess imports it.
        pytest.skip("torch is not installed.")
    model = build_all_layers_model(cases)
    model.save(tmp_path / "model.keras")
    np.savez(tmp_path / "inputs.npz", TARGET_IDS, SOURCE_IDS)
    environment = {**os.environ, "KERAS_BACKEND": backend, "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    command = [sys.executable, "-c", LOAD_PREDICT_AND_TRAIN]
    process = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr[-4000:]
    actual = np.load(tmp_path / "outputs.npz")
    for name, expected in model([TARGET_IDS, SOURCE_IDS]).items():
        np.testing.assert_allclose(actual[name], expected, atol=1e-4, rtol=1e-6, err_msg=name)


@pytest.mark.slow
@pytest.mark.skipif(importlib.util.find_spec("torch") is None, reason="torch is not installed.")
def test_disabling_tf32_restores_the_matmul_precision_of_torch():
    environment = {**os.environ, "KERAS_BACKEND": "torch"}
    command = [sys.executable, "-c", DISABLE_TF32_ON_TORCH]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.stdout.split() == ["highest", "medium"], process.stderr[-4000:]
