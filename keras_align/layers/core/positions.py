"""Position encodings of a sequence (B, T, D) or of a single position (B, D)."""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_align.arguments import require_choice, require_positive
from keras_align.backend.shapes import is_shape_probe
from keras_align.errors import UserError
from keras_align.layers.base import Layer, declare_inputs, register
from keras_align.types import Shape, Tensor


def get_position_indices(x: Tensor, start: Tensor) -> Tensor:
    """Returns the int32 positions from `start`: shape (T,) for `x` (B, T, D), or a scalar for `x` (B, D)."""
    start = ops.cast(start, "int32")
    return start if len(x.shape) == 2 else start + ops.arange(ops.shape(x)[-2], dtype="int32")


def compute_sinusoids(positions: Tensor, width: int, layout: str = "interleaved") -> Tensor:
    """Encodes `positions` of any shape as (..., width), in float32: half precision merges adjacent positions."""
    channels = np.arange(width)
    if layout == "interleaved":
        exponents = channels // 2 * 2 / width
        is_sine = channels % 2 == 0
    elif layout == "split":
        sine_count = (width + 1) // 2
        exponents = channels % sine_count * 2 / width
        is_sine = channels < sine_count
    else:
        half_width = width // 2
        exponents = channels % half_width / max(half_width - 1, 1)
        is_sine = channels < half_width
    positions = ops.cast(positions, "float32")
    if len(positions.shape):
        positions = ops.expand_dims(positions, -1)
    frequencies = ops.convert_to_tensor((10000.0**-exponents).astype("float32"))
    angles = positions * frequencies
    return ops.where(is_sine, ops.sin(angles), ops.cos(angles))


@register
class SinusoidalEncoding(Layer):
    """Adds fixed sines and cosines of the position. There is no length limit.

    `PE(p)[2k] = sin(ω_k·p)`, `PE(p)[2k+1] = cos(ω_k·p)`, `ω_k = 10000^(−2k/D)`.
    (Vaswani et al., 2017, "Attention Is All You Need", section 3.5.)

    Args:
        layout: "interleaved", as above; Marian's "split": all sines, then all cosines; or tensor2tensor's
            "concatenated", which is "split" with `ω_k = 10000^(−k/(D/2−1))`.
        **kwargs: Base layer arguments, such as `name` and `dtype`.

    Call arguments:
        x: A sequence (B, T, D), or the single position `start` as (B, D).
        start: The position p of the first element, an integer or a scalar tensor.
        mask: The shape of `x` without its last axis, true at valid positions. Defaults to the Keras mask of `x`.

    Returns:
        A tensor with the shape of `x`.

    >>> ka.layers.SinusoidalEncoding()(np.zeros((1, 2, 2), "float32")).numpy().round(2).ravel()
    array([0.  , 1.  , 0.84, 0.54], dtype=float32)
    """

    def __init__(self, layout: str = "interleaved", **kwargs: Any) -> None:
        super().__init__(**kwargs)
        require_choice("layout", layout, ("interleaved", "split", "concatenated"))
        self.layout = layout

    def build(self, x_shape: Shape) -> None:
        if self.layout == "concatenated" and x_shape[-1] % 2:
            raise UserError(f'`x.shape[-1]` must be even for layout="concatenated". Received: x.shape={tuple(x_shape)}')

    @declare_inputs(x="... T D")
    def call(self, x: Tensor, start: Tensor = 0) -> Tensor:
        encoding = compute_sinusoids(get_position_indices(x, start), x.shape[-1], self.layout)
        return x + ops.cast(encoding, x.dtype)


@register
class LearnedPositions(Layer):
    """Adds a trainable vector for each position.

    `x_t + P[start + t]`. (Gehring et al., 2017, "Convolutional Sequence to Sequence Learning", section 3.1.)

    Args:
        max_length: The number of rows of P. A position beyond them is an error.
        **kwargs: Base layer arguments, such as `name` and `dtype`.

    Call arguments:
        x: A sequence (B, T, D), or the single position `start` as (B, D).
        start: The position of the first element, an integer or a scalar tensor.
        mask: The shape of `x` without its last axis, true at valid positions. Defaults to the Keras mask of `x`.

    Returns:
        A tensor with the shape of `x`.

    >>> ka.layers.LearnedPositions(max_length=16)(np.zeros((2, 5, 8), "float32")).shape
    TensorShape([2, 5, 8])
    """

    def __init__(self, max_length: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        require_positive(max_length=max_length)
        self.max_length = max_length

    def build(self, x_shape: Shape) -> None:
        initializer = keras.initializers.RandomNormal(stddev=0.1)
        self.table = self.add_weight((self.max_length, x_shape[-1]), initializer, name="table")

    @declare_inputs(x="... T D")
    def call(self, x: Tensor, start: Tensor = 0) -> Tensor:
        indices = get_position_indices(x, start)
        length = 1 if len(x.shape) == 2 else x.shape[-2]
        if is_shape_probe(x):
            indices = ops.zeros_like(indices)
        elif isinstance(start, int) and isinstance(length, int) and not 0 <= start <= self.max_length - length:
            raise UserError(
                f"The positions of `x` must be at least 0 and below max_length={self.max_length}. "
                f"Received: x.shape={tuple(x.shape)}, start={start}"
            )
        return x + ops.take(self.table, indices, axis=0)
