"""The main module of the TensorFlow process. Its argument is the file descriptor of the pipe to the caller."""

import functools
import logging
import pickle
import sys
import traceback
import warnings
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_align.data.examples import shift_labels_right
from keras_align.errors import ExportError
from keras_align.exporting.comparison import MismatchError, compare_float32
from keras_align.exporting.other_backends.messages import Connection, MessageKind, predict
from keras_align.exporting.other_backends.transfer import read_model
from keras_align.exporting.pipeline import run_export
from keras_align.exporting.verification import FLOAT32_TOLERANCE, ExportVerifier, select_valid_positions
from keras_align.models import Seq2Seq


class _ForwardingHandler(logging.Handler):
    def __init__(self, connection: Connection) -> None:
        super().__init__()
        self._connection = connection

    def emit(self, record: logging.LogRecord) -> None:
        self._connection.send((MessageKind.LOG, (record.name, record.levelno, record.getMessage())))


def serve_request(connection: Connection) -> None:
    """Runs the one export that the caller requests, and sends its result or its exception."""

    def send_warning(message: Warning | str, category: type[Warning], *location: Any) -> None:
        builtin_category = next(cls for cls in category.__mro__ if cls.__module__ == "builtins")
        connection.send((MessageKind.WARNING, (str(message), builtin_category)))

    warnings.showwarning = send_warning  # type: ignore[assignment]
    logging.getLogger("keras_align").addHandler(_ForwardingHandler(connection))
    try:
        connection.send((MessageKind.RESULT, _export(connection)))
    except Exception as error:  # every exception is raised again in the caller's process
        connection.send((MessageKind.ERROR, (_make_picklable(error), traceback.format_exc())))


def _export(connection: Connection) -> dict[str, Path]:
    directory, request, backend_name, image_data_format = connection.recv()
    keras.config.set_image_data_format(image_data_format)
    model = read_model(directory, request.sample)
    tolerance = request.tolerance if request.tolerance and not request.options.quantize else FLOAT32_TOLERANCE
    return run_export(
        model,
        request,
        report=lambda line: connection.send((MessageKind.PROGRESS, line)),
        verify_references=functools.partial(_compare_with_caller, connection, backend_name, tolerance),
    )


def _compare_with_caller(connection: Connection, backend_name: str, tolerance: float, verifier: ExportVerifier) -> None:
    """Raises `ExportError` unless the caller's model computes the outputs with which the exports are compared."""
    function = verifier.function
    model = function.model
    for batch in verifier.short_batches:
        masks: dict[str, np.ndarray | None]
        if isinstance(model, Seq2Seq):
            ids = batch.outputs["ids"][:, 0]
            is_valid = np.arange(ids.shape[1]) < batch.outputs["lengths"][:, :1]
            target = shift_labels_right(np.where(is_valid, ids, model.special_ids.pad), model.special_ids)
            inputs = [*list(batch.inputs.values())[: len(model.encoder.inputs)], target]
            expected = predict(model, inputs, ())
            masks = {"logits": is_valid}
        else:
            inputs = function.pack_inputs(batch.inputs)
            expected = batch.outputs
            masks = dict(batch.masks)
        connection.send((MessageKind.PREDICT, (inputs, list(batch.inputs))))
        actual = connection.recv()
        try:
            for name in expected:
                pair = [select_valid_positions(x[name], masks.get(name)) for x in (expected, actual)]
                compare_float32(name, pair[0], pair[1], tolerance)
        except MismatchError as error:
            raise ExportError(
                f"The model computes different results on TensorFlow than on {backend_name}: {error}. A layer may "
                "depend on the backend, or on an attribute that is neither a weight nor in its `get_config`."
            ) from None


def _make_picklable(error: Exception) -> Exception:
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:  # an exception's constructor may reject its pickled arguments with any exception type
        return RuntimeError(f"{type(error).__name__}: {error}")
    return error


if __name__ == "__main__":
    with open(int(sys.argv[1]), "wb") as pipe:
        serve_request(Connection(sys.stdin.buffer, pipe))
