"""Solvers of the recurrence `u_j = exp(d_j)·u_{j−1} + a_j`, with `u_{−1} = 0` and `d_j ≤ 0`.

Neither divides by a cumulative product of the decay factors, which underflows after a few small ones.
"""

from keras import ops

from keras_align.types import Tensor

_BLOCK_SIZE = 8


def solve_recurrence(log_decay: Tensor, inputs: Tensor) -> Tensor:
    """Evaluates the closed form `u_j = Σ_{k≤j} a_k·exp(Σ_{k<l≤j} d_l)`, in S² operations per row.

    Args:
        log_decay: d, float32 of shape (R, S).
        inputs: a, float32 of shape (R, S).

    Returns:
        u, of shape (R, S).
    """
    indices = ops.arange(ops.shape(inputs)[1], dtype="int32")
    offsets = ops.reshape(indices, (1, 1, -1)) - ops.reshape(indices, (1, -1, 1))  # j − k, with k on axis 1
    log_factors = ops.expand_dims(log_decay, 1) * ops.cast(offsets > 0, "float32")
    factors = ops.exp(ops.cumsum(log_factors, axis=2)) * ops.cast(offsets >= 0, "float32")
    return ops.sum(ops.expand_dims(inputs, 2) * factors, axis=1)


def solve_recurrence_blockwise(log_decay: Tensor, inputs: Tensor) -> Tensor:
    """Returns the result of `solve_recurrence` in 8·S + (S/8)² operations per row.

    It solves each block of 8 positions from zero, and then the recurrence of the blocks' last values.
    """
    row_count, length = ops.shape(inputs)
    block_count = (length + _BLOCK_SIZE - 1) // _BLOCK_SIZE
    # The last block is filled with copies of the last position, which do not affect earlier positions.
    padded_indices = ops.minimum(ops.arange(block_count * _BLOCK_SIZE, dtype="int32"), length - 1)
    block_log_decay = ops.reshape(ops.take(log_decay, padded_indices, axis=1), (-1, _BLOCK_SIZE))
    block_inputs = ops.reshape(ops.take(inputs, padded_indices, axis=1), (-1, _BLOCK_SIZE))
    local_values = solve_recurrence(block_log_decay, block_inputs)
    cumulative_log_decay = ops.cumsum(block_log_decay, axis=1)

    last_values = solve_recurrence(
        ops.reshape(cumulative_log_decay[:, -1], (row_count, block_count)),
        ops.reshape(local_values[:, -1], (row_count, block_count)),
    )
    carried_values = ops.reshape(shift_right(last_values), (-1, 1))
    values = local_values + carried_values * ops.exp(cumulative_log_decay)
    values = ops.reshape(values, (row_count, block_count * _BLOCK_SIZE))
    return ops.take(values, ops.arange(length, dtype="int32"), axis=1)


def shift_right(x: Tensor) -> Tensor:
    """Shifts each row of `x` (R, S) by one position, inserting a zero at index 0."""
    return ops.pad(x, [[0, 0], [1, 0]])[:, :-1]
