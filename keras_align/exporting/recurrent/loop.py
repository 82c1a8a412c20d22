"""Runs the cell of a Keras `RNN` in a loop that has no tensor lists in LiteRT."""

import keras
from keras import ops, tree

from keras_align.ops.scan import State, expand_to_rank, scan_sequence
from keras_align.types import Nest, Tensor


def run_cell_loop(
    layer: keras.layers.RNN, sequences: Tensor, initial_state: Nest, mask: Tensor | None
) -> tuple[Tensor, Tensor, Nest]:
    """Computes what `layer.inner_loop` does. The cell inherits `training` from the call of `layer`.

    Args:
        layer: The recurrent layer.
        sequences: (B, T, ...).
        initial_state: The list of the cell's states, which may be nested.
        mask: (B, T, ...), or `None`.

    Returns:
        The last output, the outputs in the order of iteration, and the final states. Without
        `layer.return_sequences`, the outputs contain only the last one.
    """

    def run_step(state: State, step_input: Tensor, time_index: Tensor) -> State:
        output, next_states = layer.cell(step_input, tuple(tree.pack_sequence_as(initial_state, state["cell"])))
        return {"cell": tree.flatten(next_states), "output": output}

    # A cell need not declare its output shape. Only the static shape of this result is used, so it is pruned.
    sample_output, _ = layer.cell(sequences[:, 0], tuple(initial_state))
    output_shape = (ops.shape(sequences)[0], *ops.shape(sample_output)[1:])
    state = {"cell": tree.flatten(initial_state), "output": ops.zeros(output_shape, sample_output.dtype)}
    output_names = ["output"] if layer.return_sequences else []
    final_state, history = scan_sequence(run_step, state, sequences, mask, output_names, layer.go_backwards)

    last_output = final_state["output"]
    outputs = history.get("output")
    if mask is not None and layer.zero_output_for_mask:
        last_output = _zero_masked_outputs(last_output, mask[:, 0 if layer.go_backwards else -1])
        outputs = None if outputs is None else _zero_masked_outputs(outputs, mask)
    if outputs is None:
        outputs = ops.expand_dims(last_output, 1)
    elif layer.go_backwards:
        outputs = ops.flip(outputs, axis=1)
    return last_output, outputs, tree.pack_sequence_as(initial_state, final_state["cell"])


def _zero_masked_outputs(outputs: Tensor, mask: Tensor) -> Tensor:
    is_valid = expand_to_rank(ops.cast(mask, "bool"), len(outputs.shape))
    return ops.where(is_valid, outputs, ops.zeros((), outputs.dtype))
