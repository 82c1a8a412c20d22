"""A model saved on TensorFlow generates the same outputs on JAX and torch, without TensorFlow."""

import importlib.util
import json
import os
import subprocess
import sys

import numpy as np
import pytest

from support.conformance.model_cases import collect_model_cases

LOAD_AND_GENERATE = """
import json, sys

sys.modules["tensorflow"] = None  # Importing it now raises ImportError.
import keras, keras_align, numpy as np

for name, options in json.loads(sys.argv[1]).items():
    model = keras.saving.load_model(f"{name}.keras")
    np.savez(f"{name}.outputs.npz", **model.generate(dict(np.load(f"{name}.inputs.npz")), **options))
"""
CONSTRAINTS = {"max_length": 8, "min_length": 4, "no_repeat_ngram_size": 2}
OPTIONS_BY_BUILDER = {
    "transformer": {"beam_size": 3, "n_best": 2, "coverage_penalty": 0.1, **CONSTRAINTS},
    "rnn": {"top_p": 0.8, "seed": 5, **CONSTRAINTS},
    "gcn-lstm": {"top_k": 5, "temperature": 0.7, "seed": 5, **CONSTRAINTS},
}


@pytest.mark.slow
def test_jax_and_torch_generate_the_same_outputs_as_tensorflow(tmp_path, subtests):
    expected_outputs = {}
    for name, options in OPTIONS_BY_BUILDER.items():
        case = next(case for case in collect_model_cases() if case.builder == name)
        model = case.build_model()
        source = case.make_source(model, [5, 2, 3], 6)
        model.save(tmp_path / f"{name}.keras")
        np.savez(tmp_path / f"{name}.inputs.npz", **source)
        expected_outputs[name] = model.generate(source, **options)
    for backend in ("jax", "torch"):
        with subtests.test(backend=backend):
            if importlib.util.find_spec(backend) is None:
                pytest.skip(f"{backend} is not installed.")
            environment = {**os.environ, "KERAS_BACKEND": backend, "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
            command = [sys.executable, "-c", LOAD_AND_GENERATE, json.dumps(OPTIONS_BY_BUILDER)]
            process = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
            assert process.returncode == 0, process.stderr[-4000:]
            assert "input with a mask" not in process.stderr, process.stderr[-4000:]
            for name, expected in expected_outputs.items():
                actual = np.load(tmp_path / f"{name}.outputs.npz")
                for key, values in expected.items():
                    np.testing.assert_allclose(actual[key], values, atol=1e-4, err_msg=f"{name}: {key}", strict=True)
