"""Loading saved models safely."""

import re
import zipfile
from pathlib import Path
from typing import Any

import keras

from keras_align.errors import UserError


def load_model(path: Path, compile: bool = False) -> Any:
    """Loads a .keras file without running code from it. `compile` also restores its optimizer and loss."""
    if not zipfile.is_zipfile(path):
        raise UserError(f"{path} is missing or is not a .keras archive.")
    try:
        return keras.saving.load_model(path, compile=compile, safe_mode=True)
    except (TypeError, KeyError, ValueError, OSError, zipfile.BadZipFile) as error:
        if missing_class := re.search(r"Could not locate class '(\w+)'", str(error)):
            raise UserError(
                f"{path} needs the class {missing_class[1]}. Load it from Python, after importing the module that "
                "registers that class with keras.saving.register_keras_serializable."
            ) from error
        raise UserError(f"{path} cannot be opened: {str(error).splitlines()[0]}") from error


def require_serializable(model: keras.Model) -> None:
    """Raises `UserError` if `model` could not be loaded after saving, so that training does not start in vain."""
    try:
        keras.saving.deserialize_keras_object(keras.saving.serialize_keras_object(model), safe_mode=True)
    except (ValueError, TypeError, NotImplementedError) as error:
        raise UserError(
            f"'{model.name}' could not be opened again once saved. Replace Lambda layers, with Rescaling for example, "
            "and register custom layers with keras.saving.register_keras_serializable. "
            f"{str(error).splitlines()[0][:300]}"
        ) from error
