"""Access to tensorflow-text, which has no build for some platforms."""

import importlib
import importlib.util
from types import ModuleType

_MODULE_NAME = "tensorflow_text"


def has_tensorflow_text() -> bool:
    """Returns whether tensorflow-text is installed."""
    return importlib.util.find_spec(_MODULE_NAME) is not None


def import_tensorflow_text() -> ModuleType:
    """Imports tensorflow-text, which registers its operations with TensorFlow."""
    return importlib.import_module(_MODULE_NAME)
