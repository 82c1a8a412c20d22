"""The dense sublayer of every composite layer."""

import json
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_align.types import Tensor

_QUANTIZATION_KEY = "quantization"


class _Dense(keras.layers.Dense):
    """A `Dense` that stores its quantization with its weights, because its parent's config does not describe it."""

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        if not training or len(inputs.shape) == 2:
            return super().call(inputs)
        # TensorFlow fuses the matmul, bias and activation only for a rank-2 input.
        *leading_shape, width = ops.shape(inputs)
        outputs = super().call(ops.reshape(inputs, (-1, width)))
        return ops.reshape(outputs, (*leading_shape, self.units))

    def quantize(self, mode: Any = None, type_check: bool = False, **options: Any) -> None:
        super().quantize(mode, type_check=False, **options)  # the type check would skip a subclass

    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)
        if self.quantization_mode is not None:
            config = keras.saving.serialize_keras_object(self.quantization_config)
            description = json.dumps({"mode": self.quantization_mode, "config": config})
            store[_QUANTIZATION_KEY] = np.frombuffer(description.encode(), np.uint8)

    def load_own_variables(self, store: Any) -> None:
        variables = {key: store[key] for key in store.keys()}  # noqa: SIM118 (Keras's store is not iterable)
        encoded_description = variables.pop(_QUANTIZATION_KEY, None)
        if encoded_description is not None and self.quantization_mode is None:
            description = json.loads(np.asarray(encoded_description).tobytes())
            self.quantize(description["mode"], config=keras.saving.deserialize_keras_object(description["config"]))
        super().load_own_variables(variables)


def create_dense(input_width: int, units: int, **kwargs: Any) -> keras.layers.Dense:
    """Returns a built dense layer from `input_width` to `units` features. `kwargs` are `Dense` arguments."""
    layer = _Dense(units, **kwargs)
    layer.build((None, input_width))
    return layer
