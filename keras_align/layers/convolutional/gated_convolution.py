"""The residual block of ConvS2S."""

from collections.abc import Sequence
from typing import Any

from keras import ops

from keras_align.arguments import require_positive
from keras_align.errors import UserError
from keras_align.layers.base import Layer, declare_inputs, register
from keras_align.layers.convolutional.normalized_dense import NormalizedDense
from keras_align.layers.core.dropout import Dropout
from keras_align.ops.masking import zero_padding
from keras_align.types import Shape, Tensor


def add_preserving_variance(x: Tensor, y: Tensor) -> Tensor:
    """Returns `√½·(x + y)`, which has the variance of `x` and `y` if they are independent and equal in variance."""
    return (x + y) * 0.5**0.5


@register
class GatedConvolution(Layer):
    """A weight-normalized convolution with a gated linear unit (GLU) and a residual connection.

    `[A; B] = conv(Dropout(x))`, `y = √½·(A⊙σ(B) + x)`. The convolution reads masked positions as zeros. The residual x
    is projected if its width differs from `channels`.
    (Gehring et al., 2017, "Convolutional Sequence to Sequence Learning", sections 3.2 and 3.4.)

    Args:
        channels: The output width.
        kernel_size: The number of positions in the window. It must be odd unless `causal` is set.
        causal: Whether the window ends at the output position rather than being centered on it.
        dropout: The dropout rate for the convolution's input.
        **kwargs: Base layer arguments, such as `name` and `dtype`.

    Call arguments:
        x: The input sequence.
        x_mask: Boolean (B, T), false at padding. Defaults to the Keras mask of `x`.
        training: Whether to apply dropout.

    Returns:
        The output sequence y.

    Shapes: `x` (B, T, D) -> (B, T, channels).

    >>> ka.layers.GatedConvolution(channels=6, kernel_size=3)(np.ones((2, 5, 8), "float32")).shape
    TensorShape([2, 5, 6])
    """

    def __init__(
        self, channels: int, kernel_size: int = 3, causal: bool = False, dropout: float = 0.0, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        require_positive(channels=channels, kernel_size=kernel_size)
        if not causal and kernel_size % 2 == 0:
            raise UserError(f"`kernel_size` must be odd unless `causal=True`. Received: kernel_size={kernel_size}")
        self.channels = channels
        self.kernel_size = kernel_size
        self.causal = causal
        self.dropout = dropout
        self.drop = Dropout(dropout, dtype=self.dtype_policy)

    def build(self, x_shape: Shape) -> None:
        self.input_width = x_shape[-1]
        # The GLU divides the variance by 4, and dropout divides it by `1 - dropout`.
        variance_scale = 4 * (1 - self.dropout)
        window_width = self.kernel_size * self.input_width
        self.convolution = NormalizedDense(
            window_width, 2 * self.channels, variance_scale, dtype=self.dtype_policy, name="convolution"
        )
        if self.input_width != self.channels:
            self.shortcut = NormalizedDense(self.input_width, self.channels, dtype=self.dtype_policy, name="shortcut")

    @declare_inputs(x="B T D")
    def call(self, x: Tensor, x_mask: Tensor | None = None, training: bool | None = None) -> Tensor:
        return self.add_residual(x, self.convolve_sequence(x, x_mask))

    def convolve_sequence(self, x: Tensor, mask: Tensor | None) -> Tensor:
        """Returns `A⊙σ(B)` (B, T, channels) for the sequence `x` (B, T, D) with the padding `mask` (B, T)."""
        total_padding = self.kernel_size - 1
        left_padding = total_padding if self.causal else total_padding // 2
        x = zero_padding(self.drop(x), mask)
        padded_x = ops.pad(x, [[0, 0], [left_padding, total_padding - left_padding], [0, 0]])
        window = [padded_x[:, offset : offset - total_padding or None] for offset in range(self.kernel_size)]
        return self.convolve_window(window)

    def convolve_window(self, window: Sequence[Tensor]) -> Tensor:
        """Returns `A⊙σ(B)` (..., channels) for a `window` of `kernel_size` inputs (..., D) in time order."""
        values, gates = ops.split(self.convolution(ops.concatenate(list(window), axis=-1)), 2, axis=-1)
        return values * ops.sigmoid(gates)

    def add_residual(self, x: Tensor, output: Tensor) -> Tensor:
        """Returns `√½·(x + output)`, projecting the block's input `x` to `channels` if necessary."""
        residual = x if self.input_width == self.channels else self.shortcut(x)
        return add_preserving_variance(residual, output)
