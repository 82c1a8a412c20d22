"""The weight-normalized linear layer of ConvS2S."""

from typing import Any

import keras
from keras import ops

from keras_align.layers.base import Layer
from keras_align.types import Tensor


class NormalizedDense(Layer):
    """Computes `x·(g·V/‖V‖) + b`, with one norm and one gain g per output unit.

    (Salimans and Kingma, 2016, "Weight Normalization".)

    Args:
        input_width: The size of the input's last axis.
        units: The size of the output's last axis.
        variance_scale: The ratio of the output variance to the input variance at initialization.
        **kwargs: Base layer arguments, such as `name` and `dtype`.
    """

    def __init__(self, input_width: int, units: int, variance_scale: float = 1.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.input_width = input_width
        self.units = units
        self.variance_scale = variance_scale
        direction_initializer = keras.initializers.RandomNormal(stddev=(variance_scale / input_width) ** 0.5)
        gain_initializer = keras.initializers.Constant(variance_scale**0.5)
        self.direction = self.add_weight((input_width, units), direction_initializer, name="direction", autocast=False)
        self.gain = self.add_weight((units,), gain_initializer, name="gain", autocast=False)
        self.bias = self.add_weight((units,), "zeros", name="bias")
        self.built = True

    def call(self, x: Tensor) -> Tensor:
        scale = ops.multiply(self.gain, ops.rsqrt(ops.sum(ops.square(self.direction), axis=0)))
        # Scale the smaller tensor: the output for one decoding step, and the kernel for a whole sequence.
        if len(x.shape) == 2:
            output = ops.matmul(x, ops.cast(self.direction, x.dtype)) * ops.cast(scale, x.dtype)
        else:
            kernel = ops.multiply(self.direction, scale)
            output = ops.matmul(x, ops.cast(kernel, x.dtype))
        return output + ops.cast(self.bias, x.dtype)
