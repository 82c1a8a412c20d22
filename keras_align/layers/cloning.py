"""Preserves the sharing of a sublayer between several layers in `keras.models.clone_model`.

That function copies each top-level layer through `from_config(get_config())` and passes no context between the
copies. Only its stack frame is common to all of them, so the copies are cached there.
`SharedInConfigs` extends this to every way of restoring a config.
"""

from typing import Any, ClassVar, Self

import keras

from keras_align.backend.call_stack import find_frames
from keras_align.layers.base import Layer

_CACHE_NAME = "__keras_align_clones__"
_SOURCE_ID_KEY = "clone_source_id"


class SharedInClones:
    """A layer mixin: one `clone_model` call copies the layer once, however many layers hold it."""

    # The outermost call of any of these in progress holds the copies.
    _restoring_functions: ClassVar[tuple[Any, ...]] = (keras.models.clone_model,)
    # Within a call of any of these, the config identifies its layer.
    _serializing_functions: ClassVar[tuple[Any, ...]] = (keras.models.clone_model,)

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()  # type: ignore[misc]
        return {**config, _SOURCE_ID_KEY: id(self)} if find_frames(*self._serializing_functions) else config

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        config = dict(config)
        source_id = config.pop(_SOURCE_ID_KEY, None)
        clones = None if source_id is None else _get_clone_cache(cls._restoring_functions)
        if clones is None:
            return super().from_config(config)  # type: ignore[misc]
        if source_id not in clones:
            clones[source_id] = super().from_config(config)  # type: ignore[misc]
        elif hasattr(clones[source_id], "output") and find_frames(keras.Model.from_config):
            # Keras rebuilds a nested model from its layers' call indices, which an earlier call would shift.
            return super().from_config(config)  # type: ignore[misc]
        return clones[source_id]


class SharedInConfigs(SharedInClones):
    """A layer mixin: the layer also stays shared through `from_config` and `load_model`.

    Keras's own tracking applies only to saved files, and loses a layer that two sublayers of one layer hold.
    """

    _restoring_functions = (
        keras.models.clone_model,
        keras.saving.deserialize_keras_object,
        keras.Model.from_config,
        keras.Sequential.from_config,
        Layer.from_config,
    )
    _serializing_functions = (keras.saving.serialize_keras_object,)


def _get_clone_cache(functions: tuple[Any, ...]) -> dict[int, Any] | None:
    """Returns the cache of the outermost call of any of `functions` in progress, or `None` outside of one."""
    frames = find_frames(*functions)
    return frames[-1].f_locals.setdefault(_CACHE_NAME, {}) if frames else None
