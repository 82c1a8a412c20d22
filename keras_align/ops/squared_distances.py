"""Pairwise squared Euclidean distances that stay accurate for nearby points."""

from keras import ops

from keras_align.ops.masking import zero_padding
from keras_align.types import Tensor

_MAX_EXACT_INTEGER = 256  # bfloat16 represents every integer up to this


def compute_squared_distances(x: Tensor, y: Tensor, x_mask: Tensor, y_mask: Tensor) -> Tensor:
    """Computes `‖x_i − y_j‖²` as `‖x_i‖² + ‖y_j‖² − 2·x_iᵀy_j`.

    Args:
        x: Shape (B, N, D).
        y: Shape (B, M, D).
        x_mask: Shape (B, N), true at valid positions.
        y_mask: Shape (B, M).

    Returns:
        The distances (B, N, M). Those of masked positions are finite and meaningless.
    """
    # Centering changes no distance, and prevents catastrophic cancellation for signals far from the origin.
    valid_count = ops.maximum(ops.sum(ops.cast(ops.expand_dims(x_mask, 2), x.dtype), axis=1, keepdims=True), 1.0)
    center = ops.stop_gradient(ops.sum(zero_padding(x, x_mask), axis=1, keepdims=True) / valid_count)
    x = zero_padding(x - center, x_mask)
    y = ops.transpose(zero_padding(y - center, y_mask), (0, 2, 1))
    squared_norms = ops.sum(x * x, axis=2, keepdims=True) + ops.sum(y * y, axis=1, keepdims=True)
    return squared_norms - 2.0 * _multiply_precisely(x, y)


def _multiply_precisely(x: Tensor, y: Tensor) -> Tensor:
    """Computes `x @ y` accurately even if an accelerator rounds the operands, as TF32 and bfloat16 matmuls do.

    Each operand is split into small integers, which rounding preserves, and a remainder, whose error is negligible.
    """
    x_scale, x_integers, x_remainder = _split_operand(x, axis=2)
    y_scale, y_integers, y_remainder = _split_operand(y, axis=1)
    left = ops.concatenate([x_integers, x_integers, x_remainder], axis=2)
    right = ops.concatenate([y_integers, y_remainder, y / y_scale], axis=1)
    return ops.matmul(left, right) * x_scale * y_scale


def _split_operand(operand: Tensor, axis: int) -> tuple[Tensor, Tensor, Tensor]:
    """Returns `scale`, `integers` and `remainder` such that `operand = scale·(integers + remainder)`."""
    scale = ops.stop_gradient(ops.max(ops.abs(operand), axis=axis, keepdims=True)) / _MAX_EXACT_INTEGER + 1e-12
    integers = ops.stop_gradient(ops.round(operand / scale))
    return scale, integers, operand / scale - integers
