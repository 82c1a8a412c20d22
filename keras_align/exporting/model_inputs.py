"""The inputs with which a Keras model is called, on any backend."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from keras_align.errors import ExportError
from keras_align.types import Nest


def get_declared_inputs(model: keras.Model) -> Nest | None:
    """Returns the symbolic inputs of a functional or built `Sequential` model, or `None` for any other model."""
    try:
        inputs = model.inputs
        return inputs[0] if isinstance(model, keras.Sequential) else model.input
    except (AttributeError, ValueError):
        return None


def standardize_structure(sample: Any) -> Nest:
    """Returns `sample` with a NumPy array for each input. A list is one input, unless it contains arrays."""
    if isinstance(sample, Mapping):
        return {key: standardize_structure(value) for key, value in sample.items()}
    if isinstance(sample, list | tuple) and sample and all(map(_is_input, sample)):
        inputs = [standardize_structure(value) for value in sample]
        return tuple(inputs) if isinstance(sample, tuple) else inputs
    try:
        array = np.asarray(keras.ops.convert_to_numpy(sample) if keras.ops.is_tensor(sample) else sample)
    except ValueError as error:
        raise ExportError(f"`sample` must contain rectangular arrays: {error}") from None
    is_text = all(isinstance(value, str | bytes) for value in array.flat) if array.dtype.kind in "OSU" else False
    if not array.size or not (is_text or array.dtype.kind in "biuf"):
        raise ExportError(f"`sample` must contain non-empty arrays of numbers or strings. Received: {sample!r:.80}")
    if is_text:
        return array.astype(object)
    return array.astype(np.float32) if array.dtype == np.float64 else array


def _is_input(value: Any) -> bool:
    return isinstance(value, Mapping) or (hasattr(value, "shape") and not isinstance(value, np.generic))
