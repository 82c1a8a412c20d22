"""Pickles a subclassed model for another backend. Keras cannot rebuild one that has arguments but no `get_config`."""

import functools
import inspect
from collections.abc import Iterator
from types import CodeType
from typing import Any

import cloudpickle
import keras
import numpy as np

_PUBLIC_SETTINGS = ("supports_masking", "autocast", "input_spec", "built")
_TRAINING_ATTRIBUTES = ("optimizer", "history", "loss")


class LayerPickler(cloudpickle.Pickler):
    """Stores a layer by its config, or by its attributes if it is a direct subclass without a `get_config`.

    The weights of a layer that is stored by its config must be loaded separately.
    """

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, keras.Layer):
            return _reduce_layer(value)
        if isinstance(value, keras.Variable):
            return _create_variable, (keras.ops.convert_to_numpy(value), value.dtype, value.trainable, value.name)
        if isinstance(value, keras.random.SeedGenerator):
            return keras.random.SeedGenerator, (value.get_config()["seed"],)
        if not isinstance(value, np.ndarray | np.generic) and keras.ops.is_tensor(value):
            return _create_tensor, (keras.ops.convert_to_numpy(value),)
        for container_class in (list, dict, set):
            if isinstance(value, container_class) and _is_keras_class(type(value)):  # it refers to its owner's tracker
                return container_class, (container_class(value),)
        return super().reducer_override(value)


def _reduce_layer(layer: keras.Layer) -> tuple[Any, ...]:
    layer_class = type(layer)
    base_class: Any = next(filter(_is_keras_class, layer_class.__mro__))
    if base_class not in (keras.Layer, keras.Model) or layer_class.get_config is not base_class.get_config:
        config = keras.saving.serialize_keras_object(layer)
        config.pop("compile_config", None)
        return functools.partial(keras.saving.deserialize_keras_object, safe_mode=False), (config,)
    attributes = {name: getattr(layer, name) for name in (*_list_own_attributes(layer, base_class), *_PUBLIC_SETTINGS)}
    arguments = (layer_class, isinstance(layer, keras.Model), layer.name, layer.dtype_policy.name)
    return _create_empty_layer, arguments, attributes, None, None, _set_attributes


def _list_own_attributes(layer: keras.Layer, base_class: type) -> list[str]:
    """Returns the attributes that hold layers or that the subclass's code names, except for those that Keras sets."""
    own_classes = [cls for cls in type(layer).__mro__ if cls not in base_class.__mro__]
    members = [getattr(member, "fget", member) for cls in own_classes for member in vars(cls).values()]
    functions = [inspect.unwrap(member) for member in members if inspect.isfunction(member)]
    used_names = {name for function in functions for name in _list_names(function.__code__)}
    excluded_names = {*dir(base_class()), *_TRAINING_ATTRIBUTES}
    # `vars` has the order in which the weights were created; on torch, only `dir` has the sublayers.
    names = dict.fromkeys([*vars(layer), *(name for name in dir(layer) if not hasattr(type(layer), name))])
    return [
        name
        for name in names
        if name not in excluded_names and (name in used_names or isinstance(getattr(layer, name), keras.Layer))
    ]


def _list_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _list_names(constant)


def _is_keras_class(cls: type) -> bool:
    return cls.__module__.partition(".")[0] == "keras"


def _create_empty_layer(layer_class: Any, is_model: bool, name: str, dtype_policy: str) -> Any:
    layer = layer_class.__new__(layer_class)
    (keras.Model if is_model else keras.Layer).__init__(layer, name=name, dtype=dtype_policy)
    return layer


def _set_attributes(layer: keras.Layer, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        setattr(layer, name, value)


def _create_variable(values: np.ndarray, dtype: str, trainable: bool, name: str) -> keras.Variable:
    return keras.Variable(values, dtype=dtype, trainable=trainable, name=name)


def _create_tensor(values: np.ndarray) -> Any:
    return keras.ops.convert_to_tensor(values)
