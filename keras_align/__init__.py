"""Keras layers for attention and alignment, with verified exports to SavedModel, ONNX and LiteRT."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from keras_align.errors import ExportError, InvalidItemsError, UserError

# Importing these registers every class with Keras, and takes seconds. The launcher defers them, by setting this
# variable only while it imports the package, so that `score` and ONNX translation start without Keras.
if TYPE_CHECKING or not os.environ.get("_KERAS_ALIGN_DEFER_IMPORTS"):
    from keras_align import callbacks, layers, losses, models
    from keras_align.aligning import align_words
    from keras_align.generation import SearchOptions
    from keras_align.models import Seq2Seq
    from keras_align.text import SpecialIds, Tokenizer

# These are imported on first use: most of them import TensorFlow, which users of other backends may not want.
# They are not in `__all__`, so that `from keras_align import *` does not import them either.
if TYPE_CHECKING:
    from keras_align import data as data
    from keras_align import exporting as exporting
    from keras_align import metrics as metrics
    from keras_align import plots as plots
    from keras_align import training as training
    from keras_align import vision as vision
    from keras_align.exporting import export as export

    __version__: str

__all__ = [
    "ExportError",
    "InvalidItemsError",
    "SearchOptions",
    "Seq2Seq",
    "SpecialIds",
    "Tokenizer",
    "UserError",
    "align_words",
    "callbacks",
    "layers",
    "losses",
    "models",
]

_SUBMODULES = ("callbacks", "data", "exporting", "layers", "losses", "metrics", "models", "plots", "training", "vision")
_SUBMODULE_BY_ATTRIBUTE = {
    "SearchOptions": "generation",
    "Seq2Seq": "models",
    "SpecialIds": "text",
    "Tokenizer": "text",
    "align_words": "aligning",
    "export": "exporting",
}


def _import_attribute(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name in _SUBMODULE_BY_ATTRIBUTE:
        return getattr(importlib.import_module(f"{__name__}.{_SUBMODULE_BY_ATTRIBUTE[name]}"), name)
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("keras-align")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


if not TYPE_CHECKING:  # a type checker would accept any misspelled attribute of a module that has `__getattr__`
    __getattr__ = _import_attribute


def __dir__() -> list[str]:
    return sorted({*globals(), *_SUBMODULES, *_SUBMODULE_BY_ATTRIBUTE, "__version__"})
