"""The trainer's requirement of the TensorFlow backend."""

import keras

from keras_align.errors import UserError


def require_tensorflow_backend() -> None:
    """Raises `UserError`, with the alternatives, unless Keras runs on TensorFlow."""
    if keras.backend.backend() != "tensorflow":
        raise UserError(
            "Training into a run directory requires Keras's TensorFlow backend. Set KERAS_BACKEND=tensorflow; the "
            "result loads on every backend. To train on this backend, call `model.compile(optimizer)` and "
            "`model.fit(ka.data.EncodedCorpus(pairs, tokenizer).dataset())`. "
            f"Received: backend={keras.backend.backend()}"
        )
