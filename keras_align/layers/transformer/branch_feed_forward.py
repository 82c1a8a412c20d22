"""The feed-forward half of a multi-branch block: `Σ_i α_i·FFN(u_i)` for branches u of shape (H, B·T, D)."""

from typing import Any

import keras
from keras import ops

from keras_align.errors import UserError
from keras_align.layers.core.feed_forward import FeedForward, get_activation
from keras_align.layers.core.options import DenseOptions, LayerWithOptions
from keras_align.types import Shape, Tensor


def mix_branches(branches: Tensor, alpha: Tensor) -> Tensor:
    """Returns the sum (B·T, D) of `branches` weighted by `alpha` (H,). A matmul avoids a scaled copy of `branches`."""
    flat_branches = ops.reshape(branches, (alpha.shape[0], -1))
    mixed = ops.matmul(ops.expand_dims(alpha, 0), flat_branches)
    return ops.reshape(mixed, (-1, branches.shape[-1]))


class SharedFeedForward(FeedForward):
    """One network for all branches. Its output projection is linear, so it runs once, on the mixed hidden units."""

    def transform_and_mix(self, branches: Tensor, alpha: Tensor) -> Tensor:
        return self.contract(mix_branches(self._compute_hidden_units(branches), alpha))


class SeparateFeedForwards(LayerWithOptions[DenseOptions]):
    """One network per branch, each with `intermediate_dim / num_branches` hidden units."""

    options_class = DenseOptions

    def __init__(self, num_branches: int, intermediate_dim: int, activation: str, gated: bool, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if intermediate_dim % num_branches:
            raise UserError(
                "With `shared_feed_forward=False`, `intermediate_dim` must be divisible by `num_branches`. "
                f"Received: intermediate_dim={intermediate_dim}, num_branches={num_branches}"
            )
        self.num_branches = num_branches
        self.intermediate_dim = intermediate_dim
        self.activation = activation
        self.gated = gated

    def build(self, x_shape: Shape) -> None:
        hidden_width = self.intermediate_dim // self.num_branches
        self.expand_kernel, self.expand_bias = self._add_dense_weights(x_shape[-1], hidden_width, "expand")
        self.contract_kernel, self.contract_bias = self._add_dense_weights(hidden_width, x_shape[-1], "contract")
        if self.gated:
            self.linear_kernel, self.linear_bias = self._add_dense_weights(x_shape[-1], hidden_width, "linear")

    def transform_and_mix(self, branches: Tensor, alpha: Tensor) -> Tensor:
        activate = get_activation(self.activation)
        hidden = activate(_apply_affine(branches, self.expand_kernel, self.expand_bias))
        if self.gated:
            hidden = hidden * _apply_affine(branches, self.linear_kernel, self.linear_bias)
        return mix_branches(_apply_affine(hidden, self.contract_kernel, self.contract_bias), alpha)

    def _add_dense_weights(self, input_width: int, units: int, name: str) -> tuple[Tensor, Tensor | None]:
        kernel_initializer = keras.initializers.RandomNormal(stddev=input_width**-0.5)
        kernel = self._add_stacked_weight((input_width, units), kernel_initializer, name, "kernel")
        bias = self._add_stacked_weight((1, units), "zeros", name, "bias") if self.layer_options.use_bias else None
        return kernel, bias

    def _add_stacked_weight(self, branch_shape: Shape, default_initializer: Any, name: str, kind: str) -> Tensor:
        """Adds the "kernel" or "bias" of all branches. An initializer runs per branch, so that its fans are correct."""
        initializer_name = f"{kind}_initializer"

        def initialize_branches(shape: Shape, dtype: str | None = None) -> Tensor:
            clones = [self.layer_options.create_dense_arguments()[initializer_name] for _ in range(self.num_branches)]
            return ops.stack([initialize(shape[1:], dtype=dtype) for initialize in clones])

        arguments = self.layer_options.create_dense_arguments()
        return self.add_weight(
            (self.num_branches, *branch_shape),
            initialize_branches if initializer_name in arguments else default_initializer,
            regularizer=arguments.get(f"{kind}_regularizer"),
            name=f"{name}_{kind}",
        )


def _apply_affine(x: Tensor, kernel: Tensor, bias: Tensor | None) -> Tensor:
    product = ops.matmul(x, ops.cast(kernel, x.dtype))
    return product if bias is None else product + ops.cast(bias, x.dtype)
