"""Writing TensorBoard event files. `tf.summary.scalar` would require TensorBoard to be installed."""

import contextlib
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import tensorflow as tf


class EventFileWriter:
    """Writes one event file. Each process of a resumed run has its own.

    Args:
        directory: The run's log directory, which is created if necessary.
        initial_step: The number of steps that the run had taken before this process.
    """

    def __init__(self, directory: Path, initial_step: int) -> None:
        directory.mkdir(exist_ok=True)
        path = directory / f"events.out.tfevents.{time.time():.6f}"
        with _translate_io_errors():
            self._writer = tf.io.TFRecordWriter(str(path))
        self._write_event(file_version="brain.Event:2")
        # Makes TensorBoard discard what a killed process logged after its last checkpoint.
        self._write_event(step=initial_step + 1, session_log={"status": "START"})

    def write_scalars(self, step: int, scalars: Mapping[str, float]) -> None:
        """Writes and flushes the value of each tag in `scalars` at `step`."""
        values = [{"tag": tag, "simple_value": value} for tag, value in scalars.items()]
        self._write_event(step=step, summary={"value": values})

    def _write_event(self, **fields: Any) -> None:
        with _translate_io_errors():
            self._writer.write(tf.compat.v1.Event(wall_time=time.time(), **fields).SerializeToString())
            self._writer.flush()


@contextlib.contextmanager
def _translate_io_errors() -> Iterator[None]:
    try:
        yield
    except tf.errors.OpError as error:
        raise OSError(error.message) from error
