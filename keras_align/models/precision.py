"""Tracing a model under another dtype policy than the one that it is saved with."""

import contextlib
from collections.abc import Callable, Iterator

import keras

from keras_align.models.traversal import list_layers


@contextlib.contextmanager
def override_dtype_policy(model: keras.Model, policy: str, should_replace: Callable[[str], bool]) -> Iterator[bool]:
    """Temporarily gives layers another dtype policy. Their variables keep their dtype.

    Args:
        model: The model whose layers, at any depth, are changed.
        policy: The name of the new policy.
        should_replace: Takes the name of a layer's current policy and returns whether to replace it.

    Yields:
        Whether any layer was changed.
    """
    layers = [layer for layer in list_layers(model) if layer.dtype_policy.name != policy]
    layers = [layer for layer in layers if should_replace(layer.dtype_policy.name)]
    with contextlib.ExitStack() as restore:
        for layer in layers:
            restore.callback(setattr, layer, "dtype_policy", layer.dtype_policy)
            layer.dtype_policy = policy
        yield bool(layers)
