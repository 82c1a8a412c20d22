"""The lines that a verbose export writes."""

import contextlib
import sys
from collections.abc import Callable, Mapping
from pathlib import Path

import keras
from tqdm import tqdm

from keras_align.runtime.manifest import MeasuredError, TensorInfo

ReportProgress = Callable[[str], None]


def create_reporter(verbose: bool | None) -> ReportProgress:
    """Returns the function that receives each line. `None` is verbose unless Keras's interactive logging is off."""
    is_verbose = keras.config.is_interactive_logging_enabled() if verbose is None else verbose

    def write_line(line: str) -> None:
        if is_verbose and sys.stderr is not None:
            with contextlib.suppress(OSError):  # an unwritable standard error must not stop the export
                tqdm.write(line, file=sys.stderr)

    return write_line


def describe_tensors(infos: Mapping[str, TensorInfo]) -> str:
    """Lists names with dtypes and shapes."""
    return ", ".join(f"{name} {info.dtype} {info.shape}" for name, info in infos.items())


def describe_result(path: Path, error: MeasuredError) -> str:
    """Gives the size of a model file or directory, and its difference from Keras."""
    byte_count = sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())
    size = tqdm.format_sizeof(byte_count, "B")
    return f"{size}; '{error.output}' differs by {error.value:.2g} ({error.measure}; tolerance {error.tolerance:g})"
