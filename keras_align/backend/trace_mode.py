"""The trace mode: context-local flags that select which operations a layer emits."""

import contextlib
import contextvars
import enum
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import keras

Function = TypeVar("Function", bound=Callable[..., Any])


class TraceMode(enum.Flag):
    """The purpose of the current trace. Nested scopes combine their flags."""

    CONVERSION = enum.auto()  # the graph will be converted to ONNX or LiteRT
    ONNX = enum.auto()  # with `CONVERSION`: the format is ONNX
    DECODING_STEP = enum.auto()  # a decoding step that XLA will not compile
    SANITIZED = enum.auto()  # an enclosing layer has sanitized the masked positions
    DELEGATE = enum.auto()  # a static-shape LiteRT graph, which a GPU delegate may run
    SHAPE_INFERENCE = enum.auto()  # only the output shapes and dtypes are used
    STARTS_WITH_PADDING = enum.auto()  # inside a decoder whose BOS id is the padding id


_NO_FLAGS = TraceMode(0)
_active_mode = contextvars.ContextVar("trace_mode", default=_NO_FLAGS)


@contextlib.contextmanager
def trace_mode_scope(mode: TraceMode) -> Iterator[None]:
    """Adds `mode` to the active flags for the duration of the `with` block."""
    token = _active_mode.set(_active_mode.get() | mode)
    try:
        yield
    finally:
        _active_mode.reset(token)


def is_mode_active(mode: TraceMode) -> bool:
    """Returns whether an enclosing `trace_mode_scope` has set `mode`."""
    return mode in _active_mode.get()


def disable_autograph(function: Function) -> Function:
    """Exempts `function`, which has no tensor-dependent control flow, from TensorFlow's source conversion."""
    if keras.backend.backend() != "tensorflow":
        return function
    import tensorflow as tf

    return tf.autograph.experimental.do_not_convert(function)
