"""Adaptive computation time (ACT): each position runs steps until its halting probabilities sum to one."""

from collections.abc import Callable
from typing import NamedTuple

from keras import ops

from keras_align.backend.trace_mode import TraceMode, is_mode_active
from keras_align.types import Nest, Tensor

# (x, depth from 0, is_running (..., 1), carry) -> (new state, attention scores or None, new carry)
StepFunction = Callable[[Tensor, Tensor, Tensor, Nest], tuple[Tensor, Tensor, Nest]]


class ACTState(NamedTuple):
    """The loop variables. Sums are float32, and per-position scalars have a last axis of size 1."""

    depth: Tensor  # The number of iterations so far.
    x: Tensor  # The next step's input. It is constant once a position has halted.
    is_running: Tensor
    cumulative_probability: Tensor  # The total weight of the steps so far.
    remainder: Tensor  # The weight of the final step.
    step_counts: Tensor
    output: Tensor  # The weighted sum of the states.
    scores: Nest  # The weighted sum of the attention scores, or () if they are not requested.
    carry: Nest


def run_act_loop(
    apply_step: StepFunction,
    compute_halting_logits: Callable[[Tensor], Tensor],
    compute_signal: Callable[[Tensor], Tensor],
    initial_state: Tensor,
    is_valid: Tensor,
    initial_scores: Nest,
    carry: Nest,
    max_steps: int,
    threshold: float,
    exit_early: bool,
) -> ACTState:
    """Applies `apply_step` to `state + compute_signal(depth)` until every position has halted. (Graves, 2016.)

    Args:
        apply_step: Computes the next state.
        compute_halting_logits: Maps a step's input (..., D) to logits (..., 1).
        compute_signal: Maps a depth to the position and step encoding.
        initial_state: Shape (..., D).
        is_valid: Shape (..., 1). Positions where it is false never run.
        initial_scores: Zeros in the shape of the attention scores, or () to skip their sum.
        carry: The initial value of the state that `apply_step` passes from one step to the next.
        max_steps: The step at which every position halts.
        threshold: The cumulative probability above which a position halts.
        exit_early: Whether to use a while loop. Otherwise it is unrolled, which JAX needs for a gradient.
            The result is the same.

    Returns:
        The final loop variables.
    """

    def run_iteration(loop: ACTState) -> ACTState:
        probability = ops.sigmoid(ops.cast(compute_halting_logits(loop.x), "float32"))
        next_depth = loop.depth + 1
        # The last step has a threshold that no position is below. LiteRT's GPU delegate takes no boolean scalars.
        step_threshold = ops.cast(ops.where(next_depth < max_steps, threshold, -1.0), "float32")
        continues = ops.logical_and(loop.is_running, loop.cumulative_probability + probability <= step_threshold)
        running_indicator = ops.cast(loop.is_running, "float32")
        continuing_indicator = ops.cast(continues, "float32")
        remainder = (running_indicator - continuing_indicator) * (1.0 - loop.cumulative_probability)
        weight = continuing_indicator * probability + remainder
        state, scores, next_carry = apply_step(loop.x, loop.depth, loop.is_running, loop.carry)
        return ACTState(
            depth=next_depth,
            x=ops.where(loop.is_running, state + compute_signal(next_depth), loop.x),
            is_running=continues,
            cumulative_probability=loop.cumulative_probability + weight,
            remainder=loop.remainder + remainder,
            step_counts=loop.step_counts + running_indicator,
            output=loop.output + _scale_positions(state, weight),
            scores=() if isinstance(loop.scores, tuple) else loop.scores + _scale_positions(scores, weight),
            carry=next_carry,
        )

    depth = ops.convert_to_tensor(0, "int32")
    zeros = ops.zeros_like(is_valid, "float32")
    loop = ACTState(
        depth=depth,
        x=initial_state + compute_signal(depth),
        is_running=is_valid,
        cumulative_probability=zeros,
        remainder=zeros,
        step_counts=zeros,
        output=ops.zeros_like(initial_state, "float32"),
        scores=initial_scores,
        carry=carry,
    )
    if exit_early and not is_mode_active(TraceMode.DELEGATE):
        return ops.while_loop(lambda loop: ops.any(loop.is_running), lambda loop: (run_iteration(loop),), (loop,))[0]
    for _ in range(max_steps):
        loop = run_iteration(loop)
    return loop


def run_fixed_depth_loop(
    apply_step: StepFunction,
    compute_signal: Callable[[Tensor], Tensor],
    state: Tensor,
    is_valid: Tensor,
    carry: Nest,
    step_count: int,
) -> ACTState:
    """Runs `step_count` steps at every position, and gives the last one weight 1. See `run_act_loop`."""
    for depth in range(step_count):
        state, scores, carry = apply_step(state + compute_signal(depth), depth, is_valid, carry)
    weight = ops.cast(is_valid, "float32")
    return ACTState(
        depth=step_count,
        x=state,
        is_running=ops.zeros_like(is_valid),
        cumulative_probability=weight,
        remainder=weight,
        step_counts=weight * step_count,
        output=state,
        scores=() if scores is None else _scale_positions(scores, weight),
        carry=carry,
    )


def compute_ponder_cost(loop: ACTState) -> Tensor:
    """Returns the mean over valid positions of the step count plus the remainder. Only the latter has a gradient."""
    valid_count = ops.sum(ops.minimum(loop.step_counts, 1.0))
    return ops.sum(loop.step_counts + loop.remainder) / ops.maximum(valid_count, 1.0)


def _scale_positions(values: Tensor, weight: Tensor) -> Tensor:
    """Multiplies each position's state, or its attention scores (B, H, T, S), by its `weight`, in float32."""
    if len(values.shape) == 4:
        weight = ops.expand_dims(weight, 1)
    return ops.cast(values, "float32") * weight
