"""Temporarily replaces a method of one layer."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras


@contextlib.contextmanager
def override_method(layer: keras.Layer, name: str, function: Callable[..., Any]) -> Iterator[None]:
    """Binds `function` as the method `name` of `layer`, unless the instance already overrides that method."""
    with contextlib.ExitStack() as stack:
        if name not in vars(layer):
            setattr(layer, name, functools.partial(function, layer))
            stack.callback(delattr, layer, name)
        yield
