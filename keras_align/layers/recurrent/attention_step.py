"""The attention step and the loop over time steps that `AttentionRNN` and the token decoders share."""

from collections.abc import Callable, Collection

import keras
from keras import ops

from keras_align.layers.attention.memory_attention import KeyedMemory, MemoryAttention
from keras_align.layers.recurrent import cells
from keras_align.ops.masking import one_hot_first_valid
from keras_align.ops.scan import State, scan_sequence
from keras_align.types import Nest, Tensor

# Maps one time step's input, the context, the state and the noise of the attention scores to the next state.
UpdateFunction = Callable[[Tensor, Nest, State, Tensor | None], State]


def create_attention_state(memory_mask: Tensor, attention_width: int, dtype: str) -> State:
    """Returns the attention's output (B, `attention_width`) and alignment (B, S) that precede the first step."""
    return {
        "attention_output": ops.zeros((ops.shape(memory_mask)[0], attention_width), dtype),
        "alignment": one_hot_first_valid(memory_mask, dtype),
    }


def run_attention_step(
    cell: keras.Layer,
    attention: MemoryAttention,
    combine: keras.Layer | None,
    x: Tensor,
    memory: KeyedMemory,
    state: State,
    noise: Tensor | None,
) -> State:
    """Computes `s_t = Cell([x_t; s̃_{t−1}])`, `c_t = Attend(s_t, memory)` and `s̃_t = combine([s_t; c_t])`.

    Args:
        cell: A built Keras cell.
        attention: A built attention layer.
        combine: A built dense layer. With `None`, s̃ is the context vector c.
        x: The input of this time step, (R, D).
        memory: The result of `attention.project_memory`.
        state: The previous state.
        noise: Added to the attention scores, (R, S).

    Returns:
        The next state: the `cell` states, the cell's `output` s, the `attention_output` s̃ and the `alignment`.
    """
    cell_input = ops.concatenate([x, state["attention_output"]], axis=1)
    output, cell_states = cells.run_cell(cell, cell_input, state["cell"])
    attention_output, alignment = attention.step(output, memory, state["alignment"], noise)
    if combine is not None:
        attention_output = combine(ops.concatenate([output, attention_output], axis=1))
    return {"cell": cell_states, "output": output, "attention_output": attention_output, "alignment": alignment}


def scan_steps(
    update_state: UpdateFunction,
    attention: MemoryAttention | None,
    context: Nest,
    initial_state: State,
    x: Tensor,
    mask: Tensor | None,
    output_names: Collection[str],
    training: bool | None,
) -> tuple[State, dict[str, Tensor]]:
    """Runs `scan_sequence`, and draws all random numbers before its loop. Call it in a `cells.dropout_mask_scope`.

    Args:
        update_state: Runs one time step.
        attention: The layer that samples the noise of the scores in training, or `None`.
        context: Passed to `update_state` unchanged.
        initial_state: The state before the first time step.
        x: The input sequence, (B, T, D).
        mask: (B, T), or `None`. The state is unchanged at masked time steps.
        output_names: The keys of the state entries to return for every time step.
        training: Whether to apply the cell's dropout and the noise.

    Returns:
        The final state, and a dictionary with a (B, T, ...) tensor for each of `output_names`.
    """
    noise = None
    if training and attention is not None:
        noise = attention.sample_score_noise((ops.shape(x)[1], *ops.shape(initial_state["alignment"])))

    def run_step(state: State, step_input: Tensor, time_index: Tensor) -> State:
        step_noise = None if noise is None else ops.take(noise, time_index, axis=0)
        return update_state(step_input, context, state, step_noise)

    if training:
        run_step(initial_state, x[:, 0], 0)  # makes the cell sample its dropout masks outside the loop
    return scan_sequence(run_step, initial_state, x, mask, output_names, training=training)
