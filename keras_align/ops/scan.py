"""The loop over time steps that every recurrent layer runs."""

from collections.abc import Collection

from keras import ops, tree

from keras_align.backend.loops import scan_states
from keras_align.backend.shapes import restore_static_shape
from keras_align.backend.trace_mode import TraceMode, is_mode_active
from keras_align.ops.counted_loop import State, StepFunction, run_counted_loop
from keras_align.types import Tensor

__all__ = ["State", "StepFunction", "expand_to_rank", "scan_sequence"]


def scan_sequence(
    step: StepFunction,
    state: State,
    x: Tensor,
    mask: Tensor | None,
    output_names: Collection[str],
    reverse: bool = False,
    training: bool | None = None,
) -> tuple[State, dict[str, Tensor]]:
    """Applies `state = step(state, x[:, t], t)` at each time step t.

    Args:
        step: Computes the next state. It must not draw random numbers: on JAX a seed cannot advance inside a loop.
        state: The initial state.
        x: The input sequence, (B, T, ...).
        mask: (B, T), or `None`. The state is unchanged at masked time steps.
        output_names: The keys of the state entries to return for every time step.
        reverse: Whether to iterate from the last time step to the first.
        training: Whether a gradient will be computed, which selects the loop implementation.

    Returns:
        The final state, and a dictionary with a (B, T, ...) tensor for each of `output_names`.
    """
    is_litert = is_mode_active(TraceMode.CONVERSION) and not is_mode_active(TraceMode.ONNX)
    if mask is not None:
        step = _skip_masked_steps(step, mask)
    elif is_litert:
        step = _copy_next_state(step)
    step = _preserve_state_shapes(step)
    # A scan stores the state of every time step, which only gradients and outputs need. It uses tensor lists, which
    # LiteRT does not support.
    use_scan = (training or output_names) and not is_litert
    run_loop = _run_scan if use_scan else run_counted_loop
    final_state, outputs = run_loop(step, state, _swap_batch_and_time(x), output_names, reverse)
    return final_state, {name: _swap_batch_and_time(outputs[name]) for name in output_names}


def expand_to_rank(x: Tensor, rank: int) -> Tensor:
    """Appends axes of size 1 to `x` until it has `rank` axes."""
    while len(x.shape) < rank:
        x = ops.expand_dims(x, -1)
    return x


def _skip_masked_steps(step: StepFunction, mask: Tensor) -> StepFunction:
    time_major_mask = _swap_batch_and_time(expand_to_rank(ops.cast(mask, "bool"), 3))

    def run_masked_step(state: State, step_input: Tensor, time_index: Tensor) -> State:
        next_state = step(state, step_input, time_index)
        is_valid = ops.take(time_major_mask, time_index, axis=0)

        def select_value(updated: Tensor, previous: Tensor) -> Tensor:
            return ops.where(expand_to_rank(is_valid, len(previous.shape)), updated, previous)

        return tree.map_structure(select_value, next_state, state)

    return run_masked_step


def _copy_next_state(step: StepFunction) -> StepFunction:
    """LiteRT overwrites its loop variables one at a time, which loses an entry that `step` moves to a later key.

    A move cannot be detected, since the converter reduces `x * 1` and the like to one. So each entry is copied, by a
    lookup at an index that the converter cannot fold. The select of a masked step is such a copy too.
    """

    def run_step(state: State, step_input: Tensor, time_index: Tensor) -> State:
        next_state = step(state, step_input, time_index)
        zero = ops.minimum(time_index, 0)
        return tree.map_structure(lambda value: ops.take(ops.expand_dims(value, 0), zero, axis=0), next_state)

    return run_step


def _preserve_state_shapes(step: StepFunction) -> StepFunction:
    """A TensorFlow loop variable must not lose a static size."""

    def run_step(state: State, step_input: Tensor, time_index: Tensor) -> State:
        next_state = step(state, step_input, time_index)
        return tree.map_structure(lambda new, old: restore_static_shape(new, old.shape), next_state, state)

    return run_step


def _run_scan(
    step: StepFunction, initial_state: State, x: Tensor, output_names: Collection[str], reverse: bool
) -> tuple[State, dict[str, Tensor]]:
    """Runs the loop as a scan. `x` and the outputs are time-major, (T, B, ...)."""

    def flip_if_reversed(sequence: Tensor) -> Tensor:
        return ops.flip(sequence, axis=0) if reverse else sequence

    time_indices = ops.arange(ops.shape(x)[0], dtype="int32")
    inputs = (flip_if_reversed(x), flip_if_reversed(time_indices))
    states = scan_states(lambda state, step_inputs: step(state, *step_inputs), initial_state, inputs)
    final_state = tree.map_structure(lambda stacked: stacked[-1], states)
    return final_state, {name: flip_if_reversed(states[name]) for name in output_names}


def _swap_batch_and_time(x: Tensor) -> Tensor:
    return ops.transpose(x, (1, 0, *range(2, len(x.shape))))
