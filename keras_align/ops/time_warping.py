"""The dynamic program of soft dynamic time warping.

The (N + 1, M + 1) grid has a border row and column, and every path starts at (0, 0). Anti-diagonal k holds the cells
(i, k − i) for i = 0…N. It depends only on the two previous anti-diagonals, so each is computed in one vectorized step.
"""

from keras import ops

from keras_align.ops.scan import State, scan_sequence
from keras_align.ops.squared_distances import compute_squared_distances
from keras_align.types import Tensor

_INFINITE_COST = 1e30  # finite, because the difference of two infinities is NaN


def compute_move_costs(x: Tensor, y: Tensor, x_mask: Tensor, y_mask: Tensor) -> Tensor:
    """Computes the cost of entering each cell from above, from the left and diagonally.

    Args:
        x: Shape (B, N, D).
        y: Shape (B, M, D).
        x_mask: Shape (B, N), true at valid frames.
        y_mask: Shape (B, M).

    Returns:
        Shape (B, N + M, 3·(N + 1)): for each anti-diagonal, the concatenated costs of the three moves.
    """
    distances = compute_squared_distances(x, y, x_mask, y_mask)
    distances = ops.pad(distances, ((0, 0), (1, 0), (1, 0)), constant_values=_INFINITE_COST)
    batch_size, height, width = ops.shape(distances)
    row_indices = ops.expand_dims(ops.arange(height, dtype="int32"), 0)
    diagonal_indices = ops.expand_dims(ops.arange(1, height + width - 1, dtype="int32"), 1)
    column_indices = ops.clip(diagonal_indices - row_indices, 0, width - 1)
    flat_distances = ops.reshape(distances, (batch_size, height * width))
    costs = ops.take(flat_distances, row_indices * width + column_indices, axis=1)

    # A path crosses a masked row vertically and a masked column horizontally, at no cost.
    is_row_masked = _gather_is_masked(x_mask, row_indices)
    is_column_masked = _gather_is_masked(y_mask, column_indices)
    from_above = ops.where(is_row_masked, 0.0, ops.where(is_column_masked, _INFINITE_COST, costs))
    from_left = ops.where(is_row_masked, _INFINITE_COST, ops.where(is_column_masked, 0.0, costs))
    from_diagonal = ops.where(ops.logical_or(is_row_masked, is_column_masked), _INFINITE_COST, costs)
    return ops.concatenate([from_above, from_left, from_diagonal], axis=2)


def accumulate_costs(
    move_costs: Tensor, gamma: float, return_diagonals: bool, training: bool | None
) -> tuple[Tensor, Tensor | None]:
    """Runs the forward recursion.

    Args:
        move_costs: The result of `compute_move_costs`.
        gamma: The temperature of the soft minimum.
        return_diagonals: Whether to return the accumulated cost of every cell.
        training: Whether a gradient will be computed.

    Returns:
        The total cost (B,), and the anti-diagonals (B, N + M, N + 1) of accumulated costs or `None`.
    """

    def step(state: State, step_costs: Tensor, diagonal_index: Tensor) -> State:
        min_cost, weights = _compute_move_weights(step_costs, state["last"], state["before_last"], gamma)
        soft_min_cost = min_cost - gamma * ops.log(weights[0] + weights[1] + weights[2])
        return {"last": soft_min_cost, "before_last": state["last"]}

    output_names = ["last"] if return_diagonals else []
    initial_state = _create_initial_state(move_costs)
    final_state, outputs = scan_sequence(step, initial_state, move_costs, None, output_names, training=training)
    return final_state["last"][:, -1], outputs.get("last")


def compute_expected_alignment(move_costs: Tensor, diagonals: Tensor, gamma: float, training: bool | None) -> Tensor:
    """Runs the backward recursion, which distributes each cell's probability over its three predecessors.

    Args:
        move_costs: The result of `compute_move_costs`.
        diagonals: The anti-diagonals from `accumulate_costs`.
        gamma: The temperature of the soft minimum.
        training: Whether a gradient will be computed.

    Returns:
        The probability (B, N, M) that the path visits each cell.
    """
    initial_diagonals = {name: ops.expand_dims(value, 1) for name, value in _create_initial_state(move_costs).items()}
    last = ops.concatenate([initial_diagonals["last"], diagonals[:, :-1]], axis=1)
    before_last = ops.concatenate([initial_diagonals["before_last"], last[:, :-1]], axis=1)
    _, weights = _compute_move_weights(move_costs, last, before_last, gamma)
    total_weight = weights[0] + weights[1] + weights[2]
    move_probabilities = ops.concatenate([weight / total_weight for weight in weights], axis=2)

    def step(state: State, step_probabilities: Tensor, diagonal_index: Tensor) -> State:
        probabilities = ops.split(step_probabilities, 3, axis=1)
        from_above, from_left, from_diagonal = (state["next"] * probability for probability in probabilities)
        return {
            "current": state["next"],
            "next": state["second_next"] + from_left + _shift_up(from_above, 0.0),
            "second_next": _shift_up(from_diagonal, 0.0),
        }

    zeros = ops.zeros_like(diagonals[:, 0])
    initial_state = {"current": zeros, "next": _shift_up(zeros, 1.0), "second_next": zeros}
    _, outputs = scan_sequence(
        step, initial_state, move_probabilities, None, ["current"], reverse=True, training=training
    )
    return _convert_diagonals_to_grid(outputs["current"])


def _gather_is_masked(mask: Tensor, indices: Tensor) -> Tensor:
    """Returns whether the frames at the grid `indices` are masked. Index 0, the border, is not."""
    is_masked = ops.pad(1.0 - ops.cast(mask, "float32"), ((0, 0), (1, 0)))
    return ops.take(is_masked, indices, axis=1) > 0.5


def _compute_move_weights(
    move_costs: Tensor, last: Tensor, before_last: Tensor, gamma: float
) -> tuple[Tensor, list[Tensor]]:
    """Returns each cell's minimum total cost, and the unnormalized weights of its three moves."""
    origin_costs = (_shift_down(last, _INFINITE_COST), last, _shift_down(before_last, _INFINITE_COST))
    totals = [origin + move for origin, move in zip(origin_costs, ops.split(move_costs, 3, axis=-1), strict=True)]
    min_cost = ops.stop_gradient(ops.minimum(ops.minimum(totals[0], totals[1]), totals[2]))
    return min_cost, [ops.exp((min_cost - total) / gamma) for total in totals]


def _create_initial_state(move_costs: Tensor) -> State:
    """Returns anti-diagonal 0, and the unreachable one before it."""
    unreachable = ops.zeros_like(ops.split(move_costs[:, 0], 3, axis=1)[0]) + _INFINITE_COST
    return {"last": _shift_down(unreachable, 0.0), "before_last": unreachable}


def _convert_diagonals_to_grid(diagonals: Tensor) -> Tensor:
    """Converts (B, N + M, N + 1) to (B, N, M), without the border."""
    batch_size, diagonal_count, height = ops.shape(diagonals)
    row_indices = ops.expand_dims(ops.arange(1, height, dtype="int32"), 1)
    column_indices = ops.expand_dims(ops.arange(diagonal_count - height + 1, dtype="int32"), 0)
    flat_diagonals = ops.reshape(diagonals, (batch_size, diagonal_count * height))
    return ops.take(flat_diagonals, (row_indices + column_indices) * height + row_indices, axis=1)


def _shift_down(cells: Tensor, fill_value: float) -> Tensor:
    leading_cells = cells[:, :-1] if len(cells.shape) == 2 else cells[:, :, :-1]
    return ops.pad(leading_cells, [(0, 0)] * (len(cells.shape) - 1) + [(1, 0)], constant_values=fill_value)


def _shift_up(cells: Tensor, fill_value: float) -> Tensor:
    return ops.pad(cells[:, 1:], ((0, 0), (0, 1)), constant_values=fill_value)
