"""Moves a model to a process with another Keras backend, together with the user's classes and functions.

The files are written and read by one `ka.export` call, in a private temporary directory.
"""

import contextlib
import functools
import inspect
import pickle
import re
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import keras

from keras_align.errors import ExportError
from keras_align.exporting.model_inputs import get_declared_inputs, standardize_structure
from keras_align.exporting.other_backends.layer_pickler import LayerPickler
from keras_align.models.traversal import list_layers, list_loss_names

_MODEL_FILE_NAME = "model.keras"
_CODE_FILE_NAME = "code.pickle"
_LAYERS_FILE_NAME = "layers.pickle"
_WEIGHTS_FILE_NAME = "model.weights.h5"
_MAX_CAUSE_LENGTH = 600  # characters; Keras's outer exceptions contain the whole config
_ANSI_STYLE_PATTERN = re.compile(r"\x1b\[\d+m")
_LIBRARY_PACKAGES = ("keras", "keras_align")
_CONFIGURABLE_CLASSES = (keras.initializers.Initializer, keras.regularizers.Regularizer, keras.constraints.Constraint)


class _ModelCode(NamedTuple):
    custom_objects: dict[str, Any]
    loss_names: list[str]


class _FunctionReference:
    """Stands for a function in a config. Keras would store a lambda without its globals, and others by name only."""

    def __init__(self, key: str, function: Callable[..., Any]) -> None:
        self.key = key
        self.function = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def get_config(self) -> dict[str, str]:
        return {"key": self.key}

    @classmethod
    def from_config(cls, config: dict[str, str]) -> Any:
        return keras.saving.get_registered_object(config["key"])


def write_model(model: keras.Model, directory: Path) -> None:
    """Writes the architecture, the weights and the user's code to `directory`."""
    custom_objects = _collect_custom_classes(model)
    try:
        with _function_reference_scope(model, custom_objects), warnings.catch_warnings(action="ignore"):
            if get_declared_inputs(model) is None:
                with (directory / _LAYERS_FILE_NAME).open("wb") as file:
                    LayerPickler(file).dump(model)
                model.save_weights(directory / _WEIGHTS_FILE_NAME)
            else:
                model.save(directory / _MODEL_FILE_NAME)
        # Unlike pickle, cloudpickle stores the classes of `__main__` and of notebooks by value.
        code = cloudpickle.dumps(_ModelCode(custom_objects, list_loss_names(model)))
    except OSError:
        raise
    except Exception as error:  # a user's `get_config` or `__reduce__` may raise any exception type
        raise _create_transfer_error("serialized", error) from error
    (directory / _CODE_FILE_NAME).write_bytes(code)


def read_model(directory: Path, sample: Any) -> keras.Model:
    """Rebuilds the model that `write_model` wrote. `sample` builds a model that does not declare its inputs."""
    try:
        code = pickle.loads((directory / _CODE_FILE_NAME).read_bytes())
        with keras.saving.custom_object_scope(code.custom_objects), warnings.catch_warnings(action="ignore"):
            if (directory / _MODEL_FILE_NAME).exists():
                model = keras.saving.load_model(directory / _MODEL_FILE_NAME, compile=False, safe_mode=False)
                _require_built_layers(model)
            else:
                model = pickle.loads((directory / _LAYERS_FILE_NAME).read_bytes())
                model(keras.tree.map_structure(keras.ops.convert_to_tensor, standardize_structure(sample)))
                model.load_weights(directory / _WEIGHTS_FILE_NAME)
    except Exception as error:  # the user's constructors and `call` methods run here
        raise _create_transfer_error("rebuilt", error) from error
    model.loss = code.loss_names  # verification infers from them whether an output contains logits
    return model


def _require_built_layers(model: keras.Model) -> None:
    """Raises the exception of a layer that fails on this backend, which Keras suppresses in a `Sequential`."""
    if isinstance(model, keras.Sequential) and get_declared_inputs(model) is None:
        model.build(model.get_config()["layers"][0]["config"]["batch_shape"])


def _collect_custom_classes(model: keras.Model) -> dict[str, Any]:
    """Returns the classes that the model uses and that Keras may not find by itself, by their serialized names."""
    classes: dict[str, Any] = {}
    for layer in list_layers(model):
        helpers = [value for value in vars(layer).values() if isinstance(value, _CONFIGURABLE_CLASSES)]
        for cls in filter(_is_user_code, map(type, (layer, *helpers))):
            name = keras.saving.get_registered_name(cls)
            # A notebook cell that runs again defines another class of the same name; verification compares the results.
            classes.setdefault(name, cls)
    return classes


@contextlib.contextmanager
def _function_reference_scope(model: keras.Model, custom_objects: dict[str, Any]) -> Iterator[None]:
    """Replaces the user's functions among the layers' attributes with references, and adds them to `custom_objects`."""
    custom_objects[_FunctionReference.__name__] = _FunctionReference
    with contextlib.ExitStack() as stack:
        for layer in list_layers(model):
            for name, value in list(vars(layer).items()):
                is_function = inspect.isfunction(value) or isinstance(value, functools.partial)
                # Keras stores wrappers of a layer's methods, such as `build`, as attributes.
                if not is_function or hasattr(type(layer), name) or not _is_user_code(value):
                    continue
                key = f"function_{len(custom_objects)}"
                custom_objects[key] = value
                if inspect.isfunction(value):  # a config that Keras recorded from the constructor has its name
                    custom_objects.setdefault(keras.saving.get_registered_name(value), value)
                stack.callback(vars(layer).__setitem__, name, value)
                vars(layer)[name] = _FunctionReference(key, value)
        yield


def _is_user_code(value: Any) -> bool:
    return (value.__module__ or "").partition(".")[0] not in _LIBRARY_PACKAGES


def _create_transfer_error(step: str, cause: BaseException) -> ExportError:
    while cause.__context__ is not None and "config=" in str(cause):
        cause = cause.__context__
    return ExportError(
        f"The model could not be {step} for TensorFlow, on which every export runs. Each custom layer and model must "
        "compute with `keras.ops` only, and `get_config` must return its constructor's arguments. "
        f"{type(cause).__name__}: {_ANSI_STYLE_PATTERN.sub('', str(cause)).strip()[:_MAX_CAUSE_LENGTH]}"
    )
