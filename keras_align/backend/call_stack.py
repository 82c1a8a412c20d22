"""Finding out which Keras function is running, where Keras passes no context to layers."""

import inspect
import traceback
from types import FrameType
from typing import Any

import keras

_CONVERTER_MODULES = ("tf2onnx.", "tensorflow.lite.")


def find_frames(*functions: Any) -> list[FrameType]:
    """Returns the stack frames that are running any of `functions`, innermost first."""
    codes = [inspect.unwrap(function).__code__ for function in functions]
    return [frame for frame in _list_frames() if frame.f_code in codes]


def is_traced_by_converter() -> bool:
    """Returns whether tf2onnx, the LiteRT converter or `model.export` for one of their formats is tracing."""
    if any(frame.f_locals["format"] != "tf_saved_model" for frame in find_frames(keras.Model.export)):
        return True
    return any(frame.f_globals.get("__name__", "").startswith(_CONVERTER_MODULES) for frame in _list_frames())


def _list_frames() -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_stack(inspect.currentframe())]
