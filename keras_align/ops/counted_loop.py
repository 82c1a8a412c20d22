"""A loop over time steps without tensor lists, which LiteRT does not support.

LiteRT copies each modified loop variable in every iteration, so writing T outputs to one buffer takes O(T²) time.
Here an inner loop fills the buffer of a short chunk, and an outer loop writes whole chunks. With three levels, a time
step copies 32 + T / 256 outputs instead of T.
"""

from collections.abc import Callable, Collection
from typing import Any

from keras import ops

from keras_align.types import Nest, Tensor

State = dict[str, Nest]  # Every tensor in it has shape (B, ...).
StepFunction = Callable[[State, Tensor, Tensor], State]
Outputs = dict[str, Tensor]

_CHUNK_LENGTHS = (256, 16)  # time steps; each is a multiple of the next


def run_counted_loop(
    step: StepFunction, initial_state: State, x: Tensor, output_names: Collection[str], reverse: bool
) -> tuple[State, Outputs]:
    """Applies `state = step(state, x[t], t)` at each time step t.

    Args:
        step: Computes the next state.
        initial_state: The state before the first iteration.
        x: The time-major input sequence, (T, B, ...).
        output_names: The keys of the state entries to return for every time step.
        reverse: Whether to iterate from the last time step to the first.

    Returns:
        The final state, and a dictionary with a (T, B, ...) tensor for each of `output_names`.
    """
    length = ops.shape(x)[0]
    chunk_lengths = [size for size in _CHUNK_LENGTHS if output_names and (x.shape[0] is None or size < x.shape[0])]
    strides = [*chunk_lengths, 1]  # the time steps per iteration at each level, from the outermost
    # From the innermost level outwards, a buffer is a whole number of the next level's buffers.
    buffer_lengths: list[Any] = [1]
    for chunk_length in reversed(chunk_lengths):
        buffer_lengths.insert(0, _round_up(_get_minimum(length, chunk_length), buffer_lengths[0]))
    buffer_lengths.insert(0, _round_up(length, buffer_lengths[0]))
    # Created outside the loops, where a size that is computed would make LiteRT allocate in every iteration.
    empty_buffers = [_create_buffers(initial_state, output_names, size) for size in buffer_lengths[:-1]]
    chunk_indices = [ops.arange(size, dtype="int32") for size in buffer_lengths[1:-1]]

    def run_level(level: int, state: State, chunk: Tensor, start: Tensor, step_count: Tensor) -> Nest:
        stride = strides[level]
        iteration_count = step_count if stride == 1 else (step_count + stride - 1) // stride

        def run_iteration(iteration: Tensor, loop_variables: Nest) -> Nest:
            state, buffers = loop_variables
            offset = iteration_count - 1 - iteration if reverse else iteration
            if stride == 1:
                state = step(state, ops.take(chunk, offset, axis=0), start + offset)
                outputs = {name: ops.expand_dims(state[name], 0) for name in output_names}
            else:
                offset = offset * stride
                # An inner loop copies its inputs when it starts, so it gets only its own time steps.
                inner_chunk = ops.take(chunk, ops.minimum(offset + chunk_indices[level], step_count - 1), axis=0)
                inner_count = ops.minimum(step_count - offset, stride)
                state, outputs = run_level(level + 1, state, inner_chunk, start + offset, inner_count)
            return state, {name: _write_outputs(buffers[name], offset, outputs[name]) for name in output_names}

        return ops.fori_loop(0, iteration_count, run_iteration, (state, empty_buffers[level]))

    final_state, buffers = run_level(0, initial_state, x, 0, length)
    return final_state, {name: buffers[name][:length] for name in output_names}


def _get_minimum(length: Any, limit: int) -> Any:
    """Keeps a static `length` static."""
    return min(length, limit) if isinstance(length, int) else ops.minimum(length, limit)


def _round_up(length: Any, multiple: Any) -> Any:
    """Returns the smallest positive multiple of `multiple` that is at least `length`."""
    last_index = max(length - 1, 0) if isinstance(length, int) else ops.maximum(length - 1, 0)
    return (last_index // multiple + 1) * multiple


def _create_buffers(state: State, output_names: Collection[str], length: Any) -> Outputs:
    return {name: ops.zeros((length, *ops.shape(state[name])), state[name].dtype) for name in output_names}


def _write_outputs(buffer: Tensor, offset: Tensor, outputs: Tensor) -> Tensor:
    start_indices = ops.stack([offset, *[0] * (len(buffer.shape) - 1)])
    return ops.slice_update(buffer, start_indices, outputs)
