"""Runs an export in another process, with a runtime that may be installed outside the project's environment."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np

_SCRIPT_PATH = Path(__file__).parents[1] / "runtimes" / "run_export.py"


class ExternalResult(NamedTuple):
    outputs: dict[str, np.ndarray]
    report: dict[str, object]


def run_in_runtime(runtime_name, model_path, inputs, package_directory=None):
    """Runs `model_path` with `run_export.py`. The packages in `package_directory` precede the environment's."""
    inputs_path = model_path.with_name("inputs.npz")
    outputs_path = model_path.with_name("outputs.npz")
    np.savez(inputs_path, **inputs)
    command = [sys.executable, _SCRIPT_PATH, runtime_name, model_path, inputs_path, outputs_path]
    environment = {**os.environ, "PYTHONPATH": str(package_directory or "")}
    process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300, check=False)
    assert process.returncode == 0, process.stderr[-3000:]
    with np.load(outputs_path) as outputs:
        return ExternalResult(dict(outputs), json.loads(process.stdout.splitlines()[-1]))
