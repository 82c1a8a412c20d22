"""The encoder of ConvS2S."""

from collections.abc import Sequence
from typing import Any

from keras import ops

from keras_align.arguments import require_range
from keras_align.layers.base import Layer, declare_inputs, register
from keras_align.layers.convolutional.convolution_stack import ConvolutionStack
from keras_align.layers.convolutional.gated_convolution import add_preserving_variance
from keras_align.ops.masking import zero_padding
from keras_align.types import Nest, Shape, Tensor


@register
class ConvolutionalEncoder(Layer):
    """Centered `GatedConvolution` blocks between two projections: `z = W′·blocks(W·x)`.

    (Gehring et al., 2017, "Convolutional Sequence to Sequence Learning", section 3.)

    Args:
        convolutions: The `(channels, kernel_size)` of each block.
        dropout: The dropout rate for the input of each block.
        gradient_scale: The factor for the gradient of z in training. It compensates for the number of decoder blocks,
            each of which contributes to that gradient.
        return_values: Whether to also return the attention values for a `ConvolutionalDecoder`.
        **kwargs: Base layer arguments, such as `name` and `dtype`.

    Call arguments:
        x: The sum of the token embeddings and the position embeddings.
        x_mask: Boolean (B, S), false at padding. Defaults to the Keras mask of `x`.
        training: Whether to apply dropout and `gradient_scale`.

    Returns:
        z, or with `return_values` the keys and values `(z, √½·(z + x))`.

    Shapes: `x` (B, S, D) -> (B, S, D).

    >>> ka.layers.ConvolutionalEncoder([(6, 3), (12, 1)])(np.ones((2, 5, 8), "float32")).shape
    TensorShape([2, 5, 8])
    """

    def __init__(
        self,
        convolutions: Sequence[Sequence[int]],
        dropout: float = 0.0,
        gradient_scale: float = 1.0,
        return_values: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        require_range("gradient_scale", gradient_scale, above=0)
        self.stack = ConvolutionStack(
            convolutions, causal=False, dropout=dropout, dtype=self.dtype_policy, name="stack"
        )
        self.convolutions = convolutions
        self.dropout = dropout
        self.gradient_scale = gradient_scale
        self.return_values = return_values

    def build(self, x_shape: Shape) -> None:
        self.stack.build(x_shape)

    @declare_inputs(x="B S D")
    def call(self, x: Tensor, x_mask: Tensor | None = None, training: bool | None = None) -> Nest:
        hidden = self.stack.enter(x)
        for block in self.stack.blocks:
            hidden = block(hidden, x_mask=x_mask)
        keys = zero_padding(self.stack.leave(hidden), x_mask)
        if training:
            detached_keys = ops.stop_gradient(keys)
            keys = detached_keys + (keys - detached_keys) * self.gradient_scale
        return (keys, add_preserving_variance(keys, x)) if self.return_values else keys
