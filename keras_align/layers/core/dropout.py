"""The dropout sublayer of every composite layer."""

from typing import Any

import keras
from keras import ops

from keras_align.arguments import require_range
from keras_align.backend.random import sample_keep_mask
from keras_align.layers.base import Layer
from keras_align.types import Tensor


class Dropout(Layer):
    """Inverted dropout. Mask and scale form one float tensor, so each pass costs one multiplication.

    Args:
        rate: The probability of setting an element to zero in training.
        seed: The seed of the random masks.
        **kwargs: Base layer arguments, such as `name` and `dtype`.
    """

    def __init__(self, rate: float, seed: int | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        require_range("dropout", rate, minimum=0, below=1)
        self.rate = rate
        self.seed = seed
        self.seed_generator = keras.random.SeedGenerator(seed) if rate else None
        self.built = True

    def call(self, x: Tensor, training: bool | None = None, return_seed: bool = False) -> Tensor:
        if not training or self.seed_generator is None:
            return None if return_seed else x
        if return_seed:
            return self.seed_generator.next()
        keep_mask = sample_keep_mask(ops.shape(x), self.rate, self.seed_generator)
        return x * (ops.cast(keep_mask, x.dtype) * (1 / (1 - self.rate)))

    def draw_seed(self, x: Tensor) -> Tensor | None:
        """Returns a seed for a caller that applies this dropout itself, or `None` if the dropout is inactive.

        It calls the layer on the tensor `x`, since only a call receives `training` from the enclosing layers.
        """
        return self(x, return_seed=True) if self.rate else None
