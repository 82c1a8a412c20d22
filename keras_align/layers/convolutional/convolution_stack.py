"""The sublayers that the ConvS2S encoder and decoder have in common."""

from collections.abc import Sequence
from typing import Any

from keras_align.errors import UserError
from keras_align.layers.base import Layer
from keras_align.layers.convolutional.gated_convolution import GatedConvolution
from keras_align.layers.convolutional.normalized_dense import NormalizedDense
from keras_align.types import Shape


class ConvolutionStack(Layer):
    """A container of `GatedConvolution` blocks between an input projection and an output projection.

    Args:
        convolutions: The `(channels, kernel_size)` of each block.
        causal: Whether the blocks are causal.
        dropout: The dropout rate of the blocks.
        **kwargs: Base layer arguments, such as `name` and `dtype`.

    Attributes:
        enter: The input projection, from the embedding's width to the first block's channels.
        blocks: The blocks.
        leave: The output projection, from the last block's channels to the embedding's width.
    """

    def __init__(self, convolutions: Sequence[Sequence[int]], causal: bool, dropout: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if not convolutions or any(not isinstance(pair, Sequence) or len(pair) != 2 for pair in convolutions):
            raise UserError(
                "`convolutions` must list one or more (channels, kernel_size) pairs. "
                f"Received: convolutions={convolutions}"
            )
        self.convolutions = convolutions
        self.causal = causal
        self.dropout = dropout
        self.blocks = [
            GatedConvolution(channels, kernel_size, causal, dropout, dtype=self.dtype_policy)
            for channels, kernel_size in convolutions
        ]

    def build(self, x_shape: Shape) -> None:
        width = x_shape[-1]
        channels = self.blocks[0].channels
        # The attribute names `enter` and `leave` are weight paths in saved models.
        self.enter = NormalizedDense(width, channels, 1 - self.dropout, dtype=self.dtype_policy, name="enter")
        for block in self.blocks:
            block.build((None, None, channels))
            channels = block.channels
        self.leave = NormalizedDense(channels, width, dtype=self.dtype_policy, name="leave")
