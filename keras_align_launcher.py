"""The entry point of `keras-align`: the setup that must precede the import of the package, and of TensorFlow."""

import faulthandler
import importlib
import importlib.machinery
import os
import shutil
import sys
from collections.abc import Sequence
from types import ModuleType

_STDERR_DESCRIPTOR = 2
_DEFER_IMPORTS_VARIABLE = "_KERAS_ALIGN_DEFER_IMPORTS"  # read by keras_align/__init__.py


class _SilentLoader(importlib.machinery.SourceFileLoader):
    """Discards standard error while its module executes."""

    def exec_module(self, module: ModuleType) -> None:
        with open(os.dup(_STDERR_DESCRIPTOR), "w") as original_stderr, open(os.devnull, "w") as null_device:
            os.dup2(null_device.fileno(), _STDERR_DESCRIPTOR)
            faulthandler.enable(original_stderr)  # a native crash is still reported
            try:
                super().exec_module(module)
            finally:
                os.dup2(original_stderr.fileno(), _STDERR_DESCRIPTOR)
                faulthandler.enable(_STDERR_DESCRIPTOR)


class _SilentTensorFlowFinder:
    """Silences the import of TensorFlow, which logs at any log level, in whichever command first needs it."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name == "tensorflow" else None
        if spec is not None and spec.origin is not None:
            spec.loader = _SilentLoader(name, spec.origin)
        return spec


def main() -> None:
    """Runs the command that `sys.argv` specifies."""
    if not os.environ.get("KERAS_ALIGN_DEBUG") and sys.stderr is not None:
        # Level 2 keeps errors, such as CUDA failures. Without an NVIDIA driver, it would log one on every run.
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2" if shutil.which("nvidia-smi") else "3")
        sys.meta_path.insert(0, _SilentTensorFlowFinder())
    # TensorFlow enables oneDNN only on some CPUs. Its allocator reuses large buffers, which doubles training speed.
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    os.environ[_DEFER_IMPORTS_VARIABLE] = "1"
    try:
        importlib.import_module("keras_align")
    finally:
        del os.environ[_DEFER_IMPORTS_VARIABLE]

    from keras_align.cli import cli

    cli(prog_name="keras-align")
