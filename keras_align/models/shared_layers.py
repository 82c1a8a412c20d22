"""Keeping shared layers shared through `get_config` and `from_config`.

Keras tracks shared objects only inside `save` and `load_model`. Elsewhere, each reference to a tied
embedding would become a separate layer.
"""

import collections
from collections.abc import Mapping
from typing import Any

import keras

from keras_align.models.traversal import list_layers

_PLACEHOLDER_NAME = "keras_align>SharedLayer"


def find_shared_layers(components: Mapping[str, keras.Layer]) -> dict[str, dict[str, int]]:
    """Returns, per component, the key and group index of each layer that another component contains too.

    A layer's key is its class name and its name; layers with the same group index are one object.
    A key that several layers of the component have is omitted, as it would identify none.
    """
    layers = {name: list_layers(component) for name, component in components.items()}
    holder_counts = collections.Counter(id(layer) for members in layers.values() for layer in members)
    shared_layers = {}
    group_indices: dict[int, int] = {}
    for name, members in layers.items():
        keys = [f"{type(layer).__name__}/{layer.name}" for layer in members]
        shared_layers[name] = {
            key: group_indices.setdefault(id(layer), len(group_indices))
            for key, layer in zip(keys, members, strict=True)
            if holder_counts[id(layer)] > 1 and keys.count(key) == 1
        }
    return shared_layers


def deserialize_with_shared_layers(configs: Mapping[str, Any], shared_layers: Mapping[str, Any]) -> dict[str, Any]:
    """Deserializes each value of `configs`, creating each group of `find_shared_layers` only once."""
    instances: dict[int, keras.Layer] = {}

    class SharedLayer:
        @classmethod
        def from_config(cls, config: dict[str, Any]) -> keras.Layer:
            if config["group"] not in instances:
                instances[config["group"]] = keras.saving.deserialize_keras_object(config["layer"])
            return instances[config["group"]]

    def insert_placeholders(value: Any, groups: Mapping[str, int]) -> Any:
        if isinstance(value, list):
            return [insert_placeholders(item, groups) for item in value]
        if not isinstance(value, dict):
            return value
        value = {name: insert_placeholders(item, groups) for name, item in value.items()}
        match value:
            case {"class_name": class_name, "config": {"name": name}} if f"{class_name}/{name}" in groups:
                # A functional model reads a layer's name and connections from beside its config.
                connections = {key: value[key] for key in ("name", "inbound_nodes") if key in value}
                config = {"group": groups[f"{class_name}/{name}"], "layer": value}
                return {"module": None, "class_name": _PLACEHOLDER_NAME, "config": config, **connections}
        return value

    with keras.saving.custom_object_scope({_PLACEHOLDER_NAME: SharedLayer}):
        return {
            name: keras.saving.deserialize_keras_object(insert_placeholders(config, shared_layers.get(name, {})))
            for name, config in configs.items()
        }
