"""The side of the export that runs on the caller's backend."""

import contextlib
import dataclasses
import logging
import os
import signal
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import keras

from keras_align.errors import ExportError
from keras_align.exporting.model_inputs import get_declared_inputs, standardize_structure
from keras_align.exporting.options import ExportRequest
from keras_align.exporting.other_backends.messages import Connection, MessageKind, predict
from keras_align.exporting.other_backends.transfer import write_model
from keras_align.exporting.precision import export_precision_scope
from keras_align.exporting.progress import ReportProgress
from keras_align.types import Arrays, Nest

# Standard output carries the messages, so it is moved to another descriptor before any import can print to it.
_WORKER_SCRIPT = """
import os, runpy, sys
sys.argv[1:] = [str(os.dup(1))]
os.dup2(2, 1)
runpy.run_module("keras_align.exporting.other_backends.worker", run_name="__main__")
"""
_LOG_FILE_NAME = "worker.log"
_LOG_TAIL_LENGTH = 2000  # characters
_EXIT_TIMEOUT = 10  # seconds


def export_in_subprocess(model: keras.Model, request: ExportRequest, report: ReportProgress) -> dict[str, Path]:
    """Exports `model` in a TensorFlow process, and relays that process's progress, warnings and exceptions."""
    options = dataclasses.replace(request.options, warmup_sample=_convert_tensors(request.options.warmup_sample))
    request = dataclasses.replace(request, sample=_convert_tensors(request.sample), options=options)
    report(f"Rebuilding the {keras.backend.backend()} model on TensorFlow")
    with tempfile.TemporaryDirectory() as directory_name, export_precision_scope(model):
        directory = Path(directory_name)
        if get_declared_inputs(model) is None:
            _predict_or_raise(model, standardize_structure(request.sample))  # which builds the model
        write_model(model, directory)
        with _start_worker(directory / _LOG_FILE_NAME) as (process, connection):
            try:
                connection.send((directory, request, keras.backend.backend(), keras.config.image_data_format()))
                return _relay_messages(connection, model, report)
            except _WorkerError as error:
                raise error.exception from error
            except (EOFError, ConnectionError):
                log = (directory / _LOG_FILE_NAME).read_text("utf-8", errors="replace")[-_LOG_TAIL_LENGTH:]
                raise ExportError(f"The TensorFlow process exited with status {process.wait()}. {log}") from None


class _WorkerError(Exception):
    """Carries an exception of the TensorFlow process. Its message is the traceback from there."""

    def __init__(self, exception: Exception, traceback_text: str) -> None:
        super().__init__(traceback_text)
        self.exception = exception


@contextlib.contextmanager
def _start_worker(log_path: Path) -> Iterator[tuple[subprocess.Popen[bytes], Connection]]:
    environment = {
        **os.environ,
        "KERAS_BACKEND": "tensorflow",
        "CUDA_VISIBLE_DEVICES": "-1",  # the caller's backend may hold the GPU's memory
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
    }
    command = [sys.executable, "-P", "-c", _WORKER_SCRIPT]
    with log_path.open("wb") as log:
        # In its own session, the process receives an interrupt only once, from this one.
        process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, env=environment, start_new_session=True
        )
    assert process.stdin is not None and process.stdout is not None
    connection = Connection(process.stdout, process.stdin)
    try:
        yield process, connection
    finally:
        # If the process is still exporting, it removes its staging directories: on Windows, at its next message.
        if sys.platform != "win32":
            process.send_signal(signal.SIGINT)
        connection.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_EXIT_TIMEOUT)
        process.kill()
        process.wait()


def _relay_messages(connection: Connection, model: keras.Model, report: ReportProgress) -> dict[str, Path]:
    while True:
        kind, content = connection.recv()
        if kind is MessageKind.RESULT:
            return dict(content)
        if kind is MessageKind.ERROR:
            raise _WorkerError(*content)
        if kind is MessageKind.PREDICT:
            connection.send(_predict_or_raise(model, *content))
        elif kind is MessageKind.PROGRESS:
            report(content)
        elif kind is MessageKind.WARNING:
            message, category = content
            warnings.warn(message, category, stacklevel=4)
        else:
            logger_name, level, message = content
            logging.getLogger(logger_name).log(level, "%s", message)


def _predict_or_raise(model: keras.Model, inputs: Nest, input_names: Sequence[str] = ()) -> Arrays:
    try:
        return predict(model, inputs, input_names)
    except Exception as error:  # a model may reject its input with any exception type
        raise ExportError(
            f"The model '{model.name}' fails on {keras.backend.backend()} for the inputs that verify its export; "
            f"pass `sample=` with inputs that it accepts. {error}"
        ) from error


def _convert_tensors(sample: Any) -> Any:
    return keras.tree.map_structure(lambda x: keras.ops.convert_to_numpy(x) if keras.ops.is_tensor(x) else x, sample)
