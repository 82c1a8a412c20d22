"""Runs Keras's LSTM and GRU cells as ONNX's `LSTM` and `GRU` operators, under any mask.

The operators take only a length per row. So the valid time steps are gathered to the start of each row, and the
outputs are gathered back. The gathers also convert to and from the time-major layout, so a mask costs no extra copy.

Only what ONNX Runtime's CUDA provider computes correctly is used. It rejects `layout=1`, ignores `activations` and
`linear_before_reset=0`, ignores the lengths when it reverses the input for `direction="reverse"`, and returns zeros
instead of the initial state for a length of 0.
"""

import itertools
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf
from keras import ops

from keras_align.types import Tensor

# TensorFlow has no equivalent operation, so the trace contains a placeholder that never runs. Its token is this prefix
# and the operator's type and attributes as JSON. `exporting/onnx/recurrent_operators.py` replaces it.
PLACEHOLDER_OP_TYPE = "PyFuncStateless"
TOKEN_PREFIX = "keras_align.recurrent:"


class _Operator(NamedTuple):
    op_type: str
    gate_order: tuple[int, ...]  # the index in Keras's weights of each gate, in ONNX's order
    state_count: int
    attributes: dict[str, int]


_OPERATORS = {
    keras.layers.LSTMCell: _Operator("LSTM", (0, 3, 1, 2), 2, {}),
    keras.layers.GRUCell: _Operator("GRU", (0, 1, 2), 1, {"linear_before_reset": 1}),
}


def supports_cells(cells: Sequence[Any]) -> bool:
    """Returns whether one native operator can run `cells`, which has one cell per direction."""
    return all(
        type(cell) in _OPERATORS
        and type(cell) is type(cells[0])
        and cell.units == cells[0].units
        and cell.activation is keras.activations.tanh
        and cell.recurrent_activation is keras.activations.sigmoid
        and getattr(cell, "reset_after", True)
        and cell.compute_dtype == cell.variable_dtype == "float32"
        for cell in cells
    )


def run_cells(
    cells: Sequence[Any],
    x: Tensor,
    mask: Tensor | None,
    initial_states: Sequence[Tensor] | None,
    zero_output_for_mask: bool,
    go_backwards: bool = False,
) -> tuple[Tensor, Tensor, list[Tensor]]:
    """Runs one cell, or a forward and a backward cell, with Keras's semantics at masked time steps.

    Args:
        cells: One cell per direction, which `supports_cells` accepts.
        x: The input sequence, (B, T, D).
        mask: (B, T), or `None`.
        initial_states: The states (B, units) of the first cell followed by those of the second, or `None` for zeros.
        zero_output_for_mask: Whether the output at a masked time step is zero, rather than the previous output. With
            two cells, the output sequence is always zero there, as in `keras.layers.Bidirectional`.
        go_backwards: Whether to reverse the time axis of `x` and `mask` first.

    Returns:
        The last output (B, directions, units), the output sequence (B, T, directions, units), and the final states in
        the order of `initial_states`.
    """
    batch_size, length, _ = ops.shape(x)
    if initial_states is None:
        state_count = len(cells) * _OPERATORS[type(cells[0])].state_count
        initial_states = [tf.zeros((batch_size, cells[0].units))] * state_count
    initial_states = [ops.cast(state, "float32") for state in initial_states]
    state_count = len(initial_states) // len(cells)
    # ONNX Runtime's CPU kernels end the process with a segmentation fault on an empty batch.
    x, *initial_states = (_pad_empty_batch(tensor, batch_size) for tensor in (x, *initial_states))
    mask = None if mask is None else _pad_empty_batch(tf.cast(tf.cast(mask, tf.bool), tf.int32), batch_size)
    stacked_states = [tf.stack(initial_states[index::state_count]) for index in range(state_count)]
    if go_backwards:
        reversed_indices = length - 1 - tf.range(length)
        x = tf.gather(x, reversed_indices, axis=1)
        mask = None if mask is None else tf.gather(mask, reversed_indices, axis=1)

    if mask is None:
        # Without time steps, this reshape raises an error, as Keras does. ONNX Runtime's `GRU` would abort the process.
        time_major_x = tf.reshape(tf.transpose(x, (1, 0, 2)), (tf.maximum(length, 1), *ops.shape(x)[::2]))
        outputs, *final_states = _emit_operator(cells, time_major_x, stacked_states, lengths=None)
        outputs = tf.transpose(outputs, (2, 0, 1, 3))
        last_output = final_states[0]
    else:
        last_output, outputs, final_states = _run_masked(cells, x, mask > 0, stacked_states, zero_output_for_mask)
    direction_states = zip(*map(tf.unstack, final_states), strict=True)
    results = [tf.transpose(last_output, (1, 0, 2)), outputs, *itertools.chain(*direction_states)]
    last_output, outputs, *final_states = (result[:batch_size] for result in results)
    return last_output, outputs, final_states


def _pad_empty_batch(x: Tensor, batch_size: Tensor) -> Tensor:
    """Returns `x`, or one row of zeros if `batch_size` is 0."""
    if isinstance(batch_size, int):
        return x
    padding = tf.zeros((tf.maximum(1 - batch_size, 0), *ops.shape(x)[1:]), x.dtype)
    return tf.concat([x, padding], axis=0)


def _run_masked(
    cells: Sequence[Any], x: Tensor, mask: Tensor, initial_states: list[Tensor], zero_output_for_mask: bool
) -> tuple[Tensor, Tensor, list[Tensor]]:
    """Returns the last output, the output sequence and the final states. States are (directions, B, units)."""
    integer_mask = tf.cast(mask, tf.int32)
    valid_counts = tf.cumsum(integer_mask, axis=1)
    lengths = valid_counts[:, -1]
    compact_x = _gather_valid_steps(x, integer_mask)
    compact_outputs, *final_states = _emit_operator(cells, compact_x, initial_states, tf.maximum(lengths, 1))

    # A row without valid time steps has run one masked step, whose results are discarded.
    has_valid_step = tf.expand_dims(lengths > 0, 1)
    has_last_output = has_valid_step
    if zero_output_for_mask:
        last_step_masks = [mask[:, -1:], mask[:, :1]]  # forward and backward
        has_last_output = tf.stack(last_step_masks[: len(cells)])
    last_output = tf.where(has_last_output, final_states[0], 0.0)
    final_states = [tf.where(has_valid_step, *states) for states in zip(final_states, initial_states, strict=True)]

    has_output = mask if zero_output_for_mask or len(cells) > 1 else valid_counts > 0
    step_indices = tf.where(has_output, valid_counts - 1, ops.shape(x)[1])
    return last_output, _gather_outputs(compact_outputs, step_indices), final_states


def _gather_valid_steps(x: Tensor, integer_mask: Tensor) -> Tensor:
    """Returns (T + 1, B, D), with each row's valid time steps first.

    Step T is beyond every row's length, so the operator's output there is zero.
    """
    batch_size, length, width = ops.shape(x)
    _, time_indices = tf.math.top_k(integer_mask * (length - tf.range(length)), k=length)
    time_indices = tf.concat([time_indices, time_indices[:, :1]], axis=1)
    flat_indices = tf.transpose(time_indices) + tf.range(batch_size) * length
    return tf.gather(tf.reshape(x, (batch_size * length, width)), flat_indices)


def _gather_outputs(outputs: Tensor, step_indices: Tensor) -> Tensor:
    """Returns (B, T, directions, units) from `outputs` (T + 1, directions, B, units), at `step_indices` (B, T)."""
    step_count, direction_count, batch_size, units = ops.shape(outputs)
    step_size = direction_count * batch_size
    first_indices = step_indices * step_size + tf.expand_dims(tf.range(batch_size), 1)
    flat_indices = tf.stack([first_indices + index * batch_size for index in range(direction_count)], axis=2)
    return tf.gather(tf.reshape(outputs, (step_count * step_size, units)), flat_indices)


def _emit_operator(
    cells: Sequence[Any], x: Tensor, initial_states: list[Tensor], lengths: Tensor | None
) -> list[Tensor]:
    """Returns the operator's outputs for the time-major `x`: (T, directions, B, units) and the final states."""
    operator = _OPERATORS[type(cells[0])]
    units = cells[0].units
    direction_weights = [_convert_weights(cell, operator.gate_order) for cell in cells]
    weights = [tf.stack(tensors) for tensors in zip(*direction_weights, strict=True)]
    direction = "forward" if len(cells) == 1 else "bidirectional"
    description = {
        "op_type": operator.op_type,
        "attributes": {"hidden_size": units, "direction": direction, **operator.attributes},
        "has_lengths": lengths is not None,
    }
    outputs, *final_states = tf.raw_ops.PyFuncStateless(
        input=[x, *weights, *([] if lengths is None else [lengths]), *initial_states],
        token=TOKEN_PREFIX + json.dumps(description),
        Tout=[tf.float32] * (1 + operator.state_count),
        name=operator.op_type,
    )
    # The placeholder has no shape function, and tf2onnx discards the result of `set_shape`.
    step_count, batch_size, _ = ops.shape(x)
    state_shape = (len(cells), batch_size, units)
    return [
        tf.reshape(outputs, (step_count, *state_shape)),
        *(tf.reshape(state, state_shape) for state in final_states),
    ]


def _convert_weights(cell: Any, gate_order: tuple[int, ...]) -> list[Tensor]:
    """Returns the operator's W, R and B for one direction.

    The file stores Keras's weights, so a shared weight is stored once and quantization treats it as any other. A
    runtime constant-folds these operations when it loads the file, and prepacks their results.
    """
    gate_count = len(gate_order)
    width = gate_count * cell.units

    def reorder_gates(weight: Tensor) -> Tensor:
        gates = tf.reshape(ops.convert_to_tensor(weight), (-1, gate_count, cell.units))
        return tf.reshape(tf.gather(gates, gate_order, axis=1), (-1, width))

    if not cell.use_bias:
        bias = tf.zeros((2, width))
    elif len(cell.bias.shape) == 1:  # an LSTM has no separate recurrent bias
        bias = tf.concat([reorder_gates(cell.bias), tf.zeros((1, width))], axis=0)
    else:
        bias = reorder_gates(cell.bias)
    kernels = [tf.transpose(reorder_gates(kernel)) for kernel in (cell.kernel, cell.recurrent_kernel)]
    return [*kernels, tf.reshape(bias, (2 * width,))]
