"""The transition functions that a Universal Transformer applies after attention, at each step.

Both have the method `transform(x, is_running, last_inputs, causal, history)`, which returns the output and the updated
`last_inputs`:

- `last_inputs` holds each convolution's input at every position's last running step. It starts at zero, so padding,
  which never runs, stays zero.
- `history` is empty for a sequence `x` (B, T, D). For one position `x` (R, D), it holds each convolution's inputs at
  the preceding positions.
"""

from typing import Any

import keras
from keras import ops

from keras_align.errors import UserError
from keras_align.layers.core.dropout import Dropout
from keras_align.layers.core.feed_forward import FeedForward, get_activation
from keras_align.layers.core.options import DenseOptions, LayerWithOptions
from keras_align.types import Nest, Shape, Tensor

_KERNEL_SIZES = (3, 5)


class FeedForwardTransition(FeedForward):
    """A position-wise feed-forward network. It has no convolutions, and so no history."""

    def get_history_shapes(self) -> list[tuple[int, int]]:
        return []

    def transform(
        self, x: Tensor, is_running: Tensor, last_inputs: Nest, causal: bool, history: Nest
    ) -> tuple[Tensor, Nest]:
        return self(x), ()


class ConvolutionTransition(LayerWithOptions[DenseOptions]):
    """Two depthwise separable convolutions, of kernel sizes 3 and 5, with the activation and dropout between them."""

    options_class = DenseOptions

    def __init__(
        self, intermediate_dim: int, activation: str, dropout: float, seed: int | None, gated: bool, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        if gated:
            raise UserError(
                '`gated_feed_forward` needs `transition="feed_forward"`. Received: transition="convolution"'
            )
        self.intermediate_dim = intermediate_dim
        self.activation = activation
        self.dropout = dropout
        self.drop = Dropout(dropout, seed, dtype=self.dtype_policy)

    def build(self, x_shape: Shape) -> None:
        width = x_shape[-1]
        self.filters = [
            self._add_filters(kernel_size, channel_count)
            for kernel_size, channel_count in zip(_KERNEL_SIZES, (width, self.intermediate_dim), strict=True)
        ]
        activation = get_activation(self.activation)
        self.expand = self.build_projection(width, self.intermediate_dim, "expand", activation=activation)
        self.contract = self.build_projection(self.intermediate_dim, width, "contract")

    def get_history_shapes(self) -> list[tuple[int, int]]:
        """Returns the (preceding positions, channels) that each convolution reads in a decoding step."""
        return [(filters.shape[0] - 1, filters.shape[1]) for filters in self.filters]

    def transform(
        self, x: Tensor, is_running: Tensor, last_inputs: Nest, causal: bool, history: Nest
    ) -> tuple[Tensor, Nest]:
        last_x, last_hidden = last_inputs
        x_history, hidden_history = history or (None, None)
        x = ops.where(is_running, x, last_x)
        hidden = self.drop(self.expand(_convolve_depthwise(x, self.filters[0], causal, x_history)))
        hidden = ops.where(is_running, hidden, last_hidden)
        output = self.contract(_convolve_depthwise(hidden, self.filters[1], causal, hidden_history))
        return output, (x, hidden)

    def _add_filters(self, kernel_size: int, channel_count: int) -> keras.Variable:
        initializer = keras.initializers.RandomNormal(stddev=kernel_size**-0.5)
        return self.add_weight((kernel_size, channel_count), initializer, name=f"filters_{kernel_size}")


def _convolve_depthwise(x: Tensor, filters: Tensor, causal: bool, history: Tensor | None) -> Tensor:
    """Convolves each channel along the positions, as a sum of shifted slices, which every runtime supports."""
    filters = ops.cast(filters, x.dtype)
    if history is not None:
        window = ops.concatenate([history, ops.expand_dims(x, 1)], axis=1)
        return ops.sum(window * filters, axis=1)
    total_padding = filters.shape[0] - 1
    left_padding = total_padding if causal else total_padding // 2
    padded = ops.pad(x, [[0, 0], [left_padding, total_padding - left_padding], [0, 0]])
    return sum(padded[:, tap : (tap - total_padding) or None] * filters[tap] for tap in range(filters.shape[0]))
