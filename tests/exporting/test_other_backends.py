"""`ka.export` in a script that runs Keras on JAX or torch, and defines its layers in `__main__`."""

import importlib.util
import os
import subprocess
import sys

import pytest

SCRIPT_PATH = importlib.util.find_spec("support.other_backend_export").origin


@pytest.mark.integration
@pytest.mark.parametrize(
    ("backend_name", "case_names"),
    [
        pytest.param("jax", "subclassed", marks=pytest.mark.slow),
        pytest.param("jax", "translator unsaved_attribute native_operation os_error", marks=pytest.mark.slow),
        pytest.param("torch", "functional subclassed", marks=pytest.mark.slow),
    ],
)
def test_script_exports_its_own_layers(tmp_path, backend_name, case_names):
    if importlib.util.find_spec(backend_name) is None:
        pytest.skip(f"{backend_name} is not installed")
    command = [sys.executable, "-P", SCRIPT_PATH, tmp_path, *case_names.split()]
    process = subprocess.run(command, env={**os.environ, "KERAS_BACKEND": backend_name}, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert "model.onnx: " in process.stderr
