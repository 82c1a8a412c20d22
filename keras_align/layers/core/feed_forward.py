"""The position-wise feed-forward network."""

import functools
from collections.abc import Callable
from typing import Any

import keras

from keras_align.arguments import require_positive
from keras_align.errors import UserError
from keras_align.layers.base import declare_inputs, register
from keras_align.layers.core.dropout import Dropout
from keras_align.layers.core.options import DenseOptions, LayerWithOptions, declare_options
from keras_align.types import Shape, Tensor


def get_activation(activation: Any) -> Callable[[Tensor], Tensor]:
    """Returns a Keras activation, or for "gelu_tanh" the tanh approximation of GELU, which has no name in Keras."""
    if activation == "gelu_tanh":
        return functools.partial(keras.activations.gelu, approximate=True)
    try:
        function: Callable[[Tensor], Tensor] = keras.activations.get(activation)
    except ValueError as error:
        raise UserError(
            f'`activation` must be a Keras activation or "gelu_tanh". Received: activation={activation!r}'
        ) from error
    return function


@register
class FeedForward(LayerWithOptions[DenseOptions]):
    """A two-layer network that is applied to each position.

    `activation(x·W₁ + b₁)·W₂ + b₂`. (Vaswani et al., 2017, "Attention Is All You Need", section 3.3.)
    If `gated`, the hidden layer is multiplied by `x·V + c`. (Shazeer, 2020, "GLU Variants Improve Transformer".)

    Args:
        intermediate_dim: The width of the hidden layer.
        activation: The name of the hidden layer's Keras activation, or "gelu_tanh" for GELU's tanh approximation.
        gated: Whether the hidden layer is a gated linear unit: SwiGLU with `activation="silu"`, GEGLU with "gelu".
        dropout: The dropout rate of the hidden layer.
        seed: The seed of the dropout masks.
        **kwargs: `use_bias`, `kernel_initializer`, `bias_initializer`, `kernel_regularizer` and `bias_regularizer`, as
            in `MultiHeadAttention`, and base layer arguments, such as `name` and `dtype`.

    Call arguments:
        x: Shape (..., D), of rank 2 or more.
        mask: The shape of `x` without its last axis, true at valid positions. Defaults to the Keras mask of `x`.

    Returns:
        A tensor with the shape of `x`.

    >>> ka.layers.FeedForward(intermediate_dim=16)(np.ones((2, 5, 8), "float32")).shape
    TensorShape([2, 5, 8])
    """

    options_class = DenseOptions

    @declare_options(DenseOptions)
    def __init__(
        self,
        intermediate_dim: int,
        activation: str = "relu",
        gated: bool = False,
        dropout: float = 0.0,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        require_positive(intermediate_dim=intermediate_dim)
        self.intermediate_dim = intermediate_dim
        self.activation = activation
        self.gated = gated
        self.dropout = dropout
        self.seed = seed
        self.drop = Dropout(dropout, seed, dtype=self.dtype_policy) if dropout else None

    def build(self, x_shape: Shape) -> None:
        width = x_shape[-1]
        activation = get_activation(self.activation)
        self.expand = self.build_projection(width, self.intermediate_dim, "expand", activation=activation)
        if self.gated:
            self.expand_linear = self.build_projection(width, self.intermediate_dim, "expand_linear")
        self.contract = self.build_projection(self.intermediate_dim, width, "contract")

    @declare_inputs(x="... T D")
    def call(self, x: Tensor) -> Tensor:
        return self.contract(self._compute_hidden_units(x))

    def _compute_hidden_units(self, x: Tensor) -> Tensor:
        hidden = self.expand(x)
        if self.gated:
            hidden = hidden * self.expand_linear(x)
        return hidden if self.drop is None else self.drop(hidden)
