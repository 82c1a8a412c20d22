"""Custom gradients that are themselves differentiable."""

from collections.abc import Callable

import keras
from keras import ops

from keras_align.types import Nest, Tensor

Backward = Callable[[Tensor], Nest]


def call_with_custom_gradient(function: Callable[..., tuple[Tensor, Backward]], *inputs: Tensor) -> Tensor:
    """Calls `function(*inputs)` and differentiates it with the backward function that it returns.

    Args:
        function: Returns its output, and a function from the output's gradient to the gradients of `inputs`. For
            second derivatives to be correct, that function must not read values behind a `stop_gradient`, and may
            read intermediate values unless `must_recompute_intermediate_values()`.
        *inputs: The tensors to differentiate with respect to.

    Returns:
        The output of `function`.
    """

    def forward(*forward_inputs: Tensor) -> tuple[Tensor, Callable[..., Nest]]:
        output, backward = function(*forward_inputs)

        def compute_gradients(*args: Tensor, upstream: Tensor = None) -> Nest:
            # torch passes the inputs positionally and the output's gradient as `upstream`.
            return backward(args[0] if upstream is None else upstream)

        return output, compute_gradients

    return ops.custom_gradient(forward)(*inputs)


def hide_from_tape(x: Tensor) -> Tensor:
    """Keeps an eager TensorFlow tape from storing the forward pass of a custom gradient that reads `x`.

    The other backends store nothing there, and JAX differentiates that forward pass for second derivatives.
    """
    return ops.stop_gradient(x) if keras.backend.backend() == "tensorflow" else x


def tracks_intermediate_values() -> bool:
    """Returns whether autodiff records the forward pass of a custom gradient. torch runs it under `no_grad`."""
    return keras.backend.backend() != "torch"


def must_recompute_intermediate_values() -> bool:
    """Returns whether the running backward function is recorded by autodiff, but its forward pass was not."""
    if tracks_intermediate_values():
        return False
    import torch

    return torch.is_grad_enabled()
