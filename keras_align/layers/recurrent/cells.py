"""Runs any Keras recurrent cell, including `StackedRNNCells`, on a flat tuple of states."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
from keras import ops, tree

from keras_align.errors import UserError
from keras_align.ops.scan import State
from keras_align.types import Nest, Tensor

CELL_CLASSES = {"gru": keras.layers.GRUCell, "lstm": keras.layers.LSTMCell}


def require_cell(cell: Any) -> None:
    """Raises `UserError` unless `cell` is a Keras recurrent cell."""
    if not isinstance(cell, keras.Layer) or isinstance(cell, keras.layers.RNN) or not hasattr(cell, "state_size"):
        raise UserError(
            f"`cell` must be a Keras recurrent cell, such as keras.layers.GRUCell(64). Received: cell={cell!r}"
        )


def flatten_cells(cell: keras.Layer) -> list[keras.Layer]:
    """Returns the cells of a `StackedRNNCells` from bottom to top, or `[cell]` for any other cell."""
    if isinstance(cell, keras.layers.StackedRNNCells):
        return [leaf_cell for child_cell in cell.cells for leaf_cell in flatten_cells(child_cell)]
    return [cell]


def get_state_sizes(cell: keras.Layer) -> list[int]:
    """Returns the width of each state of `cell`, as a flat list."""
    return tree.flatten(cell.state_size)


def get_output_size(cell: keras.Layer) -> int:
    """Returns the output width of `cell`, which defaults to the width of its first state."""
    return getattr(cell, "output_size", None) or get_state_sizes(cell)[0]


def get_default_states(cell: keras.Layer, batch_size: Tensor) -> list[Tensor]:
    """Returns the initial states that `cell` defines, or zeros, as a flat list."""
    if hasattr(cell, "get_initial_state"):
        return tree.flatten(cell.get_initial_state(batch_size=batch_size))
    return [ops.zeros((batch_size, state_size)) for state_size in get_state_sizes(cell)]


def create_cell_state(cell: keras.Layer, cell_states: list[Tensor], batch_size: Tensor, dtype: str) -> State:
    """Returns the `cell` states and the `output` that precede the first step. Empty `cell_states` are the default."""
    cell_states = cell_states or get_default_states(cell, batch_size)
    return {
        "cell": tuple(ops.cast(cell_state, dtype) for cell_state in cell_states),
        "output": ops.zeros((batch_size, get_output_size(cell)), dtype),
    }


def get_cell_weights(cell: keras.Layer, dtype: str) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the kernel, the recurrent kernel and the bias of a `GRUCell` or an `LSTMCell`, cast to `dtype`."""
    return ops.cast(cell.kernel, dtype), ops.cast(cell.recurrent_kernel, dtype), ops.cast(cell.bias, dtype)


def run_cell(cell: keras.Layer, x: Tensor, states: tuple[Tensor, ...]) -> tuple[Tensor, tuple[Tensor, ...]]:
    """Runs one step of `cell` on `x` (B, D) and its flat `states`. Returns the output and the next flat states."""
    state_iterator = iter(states)

    def pack_states(state_size: Nest) -> Nest:
        if isinstance(state_size, int):
            return next(state_iterator)
        return [pack_states(child_size) for child_size in state_size]

    state_sizes = [cell.state_size] if isinstance(cell.state_size, int) else cell.state_size
    output, next_states = cell(x, pack_states(state_sizes))
    return output, tuple(tree.flatten(next_states))


@contextlib.contextmanager
def dropout_mask_scope(cell: keras.Layer) -> Iterator[None]:
    """Resets the dropout masks of `cell` on exit. Keras cells cache them from their first call until a reset."""
    try:
        yield
    finally:
        for leaf_cell in flatten_cells(cell):
            if hasattr(leaf_cell, "reset_dropout_mask"):
                leaf_cell.reset_dropout_mask()
                leaf_cell.reset_recurrent_dropout_mask()
