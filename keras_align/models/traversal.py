"""Listing the layers inside a model."""

from collections.abc import Mapping
from typing import Any

import keras


def list_layers(root: keras.Layer) -> list[keras.Layer]:
    """Returns `root` and every layer inside it, at any depth, once each.

    Keras lists the layers of a model but not those of a layer, so a layer's attributes are searched.
    """
    layers: dict[int, keras.Layer] = {}
    pending: list[Any] = [root]
    while pending:
        value = pending.pop()
        if isinstance(value, list | tuple):
            pending.extend(value)
        elif isinstance(value, Mapping):
            pending.extend(value.values())
        elif isinstance(value, keras.Layer) and id(value) not in layers:
            layers[id(value)] = value
            pending.extend(vars(value).values())
            if isinstance(value, keras.Model):
                pending.extend(value.layers)
    return list(layers.values())


def list_loss_names(model: keras.Model) -> list[str]:
    """Returns the names of the losses with which `model` was compiled."""
    losses = keras.tree.flatten(getattr(model, "loss", None))
    return [x if isinstance(x, str) else getattr(x, "__name__", type(x).__name__) for x in losses if x is not None]
