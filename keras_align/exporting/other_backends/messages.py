"""What the caller's process and the TensorFlow process share."""

import contextlib
import enum
import pickle
from collections.abc import Sequence
from typing import IO, Any

import keras

from keras_align.exporting.tensor_names import name_outputs
from keras_align.models import Seq2Seq
from keras_align.types import Arrays, Nest


class MessageKind(enum.Enum):
    """The first item of each pair that the TensorFlow process sends. The comments describe the second."""

    PROGRESS = enum.auto()  # a line of text
    LOG = enum.auto()  # the logger's name, the level and the message
    WARNING = enum.auto()  # the message and the category
    PREDICT = enum.auto()  # the arguments of `predict`; the caller's process replies with the outputs
    RESULT = enum.auto()  # the return value of `ka.export`
    ERROR = enum.auto()  # the exception and its traceback as text


class Connection:
    """Exchanges objects over two byte streams. A child process on Windows can inherit only its standard streams.

    Args:
        reader: The stream from the other process.
        writer: The stream to the other process.
    """

    def __init__(self, reader: IO[bytes], writer: IO[bytes]) -> None:
        self._reader = reader
        self._writer = writer

    def send(self, message: Any) -> None:
        """Sends `message`. If it cannot be pickled, nothing is written."""
        self._writer.write(pickle.dumps(message))
        self._writer.flush()

    def recv(self) -> Any:
        """Returns the next message. Raises `EOFError` if the other process has exited."""
        try:
            return pickle.load(self._reader)
        except pickle.UnpicklingError as error:  # it exited within a message
            raise EOFError from error

    def close(self) -> None:
        """Closes both streams."""
        self._reader.close()
        with contextlib.suppress(OSError):  # the other process may have exited before it read everything
            self._writer.close()


def predict(model: keras.Model, inputs: Nest, input_names: Sequence[str]) -> Arrays:
    """Returns the named outputs of `model` on the active backend; for a `Seq2Seq`, its teacher-forced logits."""
    tensors = keras.tree.map_structure(lambda x: x if x.dtype == object else keras.ops.convert_to_tensor(x), inputs)
    if isinstance(model, Seq2Seq):
        outputs = {"logits": model.head(model.features(tensors))}
    else:
        outputs = name_outputs(model, model(tensors, training=False), input_names)
    return {name: keras.ops.convert_to_numpy(output) for name, output in outputs.items()}
