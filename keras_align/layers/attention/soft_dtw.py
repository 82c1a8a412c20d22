"""Differentiable dynamic time warping."""

import math
from typing import Any

from keras import ops

from keras_align.arguments import require_range
from keras_align.layers.base import Layer, declare_inputs, register
from keras_align.ops.masking import get_mask_or_ones
from keras_align.ops.time_warping import accumulate_costs, compute_expected_alignment, compute_move_costs
from keras_align.types import Shape, Tensor


@register
class SoftDTW(Layer):
    """The soft minimum of the costs of all monotonic alignments of two signals.

    `R_ij = ‖x_i − y_j‖² + softmin(R_{i−1,j}, R_{i,j−1}, R_{i−1,j−1})`, `softmin(r) = −γ·log Σ exp(−r/γ)`, and the cost
    `D(x, y)` is the last R. The expected alignment, `∂D/∂‖x_i − y_j‖²`, is the probability that the path visits (i, j).
    (Cuturi and Blondel, 2017, "Soft-DTW: a Differentiable Loss Function for Time-Series".)

    Masked frames are skipped at any position. A pair with a fully masked signal gives zeros.

    Args:
        gamma: γ, in units of squared distance. As it approaches 0, the cost approaches that of standard DTW.
        divergence: Whether to return `D(x, y) − ½·D(x, x) − ½·D(y, y)`, which is 0 at x = y, where D can be negative.
            (Blondel et al., 2021, "Differentiable Divergences Between Time Series".)
        **kwargs: Base layer arguments, such as `name` and `dtype`.

    Call arguments:
        x: Shape (B, N, D).
        y: Shape (B, M, D).
        x_mask: Shape (B, N), true at valid frames. Defaults to the Keras mask of `x`.
        y_mask: Shape (B, M). Defaults to the Keras mask of `y`.
        return_alignment: Whether to also return the expected alignment.
        training: Whether a gradient will be computed, which selects the loop implementation.

    Returns:
        The cost (B,) and, with `return_alignment`, the alignment (B, N, M), in at least float32.

    >>> x = np.array([[[0.0], [1.0], [2.0]]], "float32")
    >>> y = np.array([[[0.0], [3.0]]], "float32")
    >>> cost, alignment = ka.layers.SoftDTW(gamma=0.01)(x, y, return_alignment=True)
    >>> cost.numpy().round(2).tolist(), alignment.numpy().round(2).tolist()
    ([2.0], [[[1.0, 0.0], [1.0, 0.0], [0.0, 1.0]]])
    """

    def __init__(self, gamma: float = 1.0, divergence: bool = False, **kwargs: Any) -> None:
        super().__init__(**{"autocast": False, **kwargs})  # a sum of squared distances overflows float16
        require_range("gamma", gamma, above=0, below=math.inf)
        self.gamma = float(gamma)
        self.divergence = divergence

    def build(self, x_shape: Shape, y_shape: Shape) -> None:
        """Creates no weights. The signature defines the saved build configuration."""

    @declare_inputs(x="B N D", y="B M D")
    def call(
        self,
        x: Tensor,
        y: Tensor,
        x_mask: Tensor | None = None,
        y_mask: Tensor | None = None,
        return_alignment: bool = False,
        training: bool | None = None,
    ) -> Tensor:
        x_mask = get_mask_or_ones(x, x_mask)
        y_mask = get_mask_or_ones(y, y_mask)
        dtype = "float64" if self.compute_dtype == "float64" else "float32"
        x = ops.cast(x, dtype)
        y = ops.cast(y, dtype)
        move_costs = compute_move_costs(x, y, x_mask, y_mask)
        cost, diagonals = accumulate_costs(move_costs, self.gamma, return_alignment, training)
        if self.divergence:
            for signal, mask in ((x, x_mask), (y, y_mask)):
                self_move_costs = compute_move_costs(signal, signal, mask, mask)
                self_cost, _ = accumulate_costs(self_move_costs, self.gamma, return_diagonals=False, training=training)
                cost = cost - self_cost / 2
        has_valid_frames = ops.logical_and(ops.any(x_mask, axis=1), ops.any(y_mask, axis=1))
        cost = ops.where(has_valid_frames, cost, 0.0)
        if not return_alignment:
            return cost
        alignment = compute_expected_alignment(move_costs, diagonals, self.gamma, training)
        is_valid_pair = ops.logical_and(ops.expand_dims(x_mask, 2), ops.expand_dims(y_mask, 1))
        return cost, ops.where(is_valid_pair, alignment, 0.0)

    def compute_mask(self, x: Tensor, previous_mask: Tensor | None = None) -> list[Tensor | None]:
        # The cost has no time axis. The rows of the alignment are the frames of `x`.
        return [None, super().compute_mask(x, previous_mask)]
