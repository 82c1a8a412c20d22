"""Overrides the methods of a model's recurrent layers while a converter traces it."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf
from keras import ops

from keras_align.backend.trace_mode import TraceMode, is_mode_active
from keras_align.errors import ExportError
from keras_align.exporting.recurrent import native
from keras_align.exporting.recurrent.loop import run_cell_loop
from keras_align.exporting.recurrent.method_override import override_method
from keras_align.exporting.recurrent.time_distributed import time_distributed_scope
from keras_align.layers import RecurrentEncoder
from keras_align.layers.recurrent.cells import dropout_mask_scope, flatten_cells
from keras_align.models.traversal import list_layers
from keras_align.types import Nest, Tensor

_STOCK_INNER_LOOPS = (keras.layers.RNN.inner_loop, keras.layers.LSTM.inner_loop, keras.layers.GRU.inner_loop)
_MERGE_FUNCTIONS: dict[str | None, Callable[[Tensor], list[Tensor]]] = {  # of a tensor (..., 2, units)
    "concat": lambda x: [_merge_last_axes(x)],
    "sum": lambda x: [ops.add(*ops.unstack(x, axis=-2))],
    "mul": lambda x: [ops.multiply(*ops.unstack(x, axis=-2))],
    "ave": lambda x: [ops.add(*ops.unstack(x, axis=-2)) / 2],
    None: lambda x: ops.unstack(x, axis=-2),
}


def require_stateless_layers(model: keras.Model) -> None:
    """Raises `ExportError` for a stateful recurrent layer, since each call of an export must be independent."""
    for layer in list_layers(model):
        if isinstance(layer, keras.layers.RNN | keras.layers.Bidirectional) and layer.stateful:
            raise ExportError(
                f"Layer '{layer.name}' has `stateful=True`, and an export keeps no state between calls. Create it with "
                "`return_state=True` instead, and pass the states as model inputs through `initial_state`."
            )


def describe_custom_loops(model: keras.Model) -> str | None:
    """Returns why LiteRT rejects the recurrent layers that override `inner_loop`, or `None` if `model` has none."""
    names = [
        repr(layer.name)
        for layer in list_layers(model)
        if isinstance(layer, keras.layers.RNN) and type(layer).inner_loop not in _STOCK_INNER_LOOPS
    ]
    if not names:
        return None
    return (
        f"layer {', '.join(names)} overrides `inner_loop` and needs TensorList operators, which LiteRT lacks. "
        "Move its computation into a cell for keras.layers.RNN, or replace it with ka.layers.RecurrentEncoder."
    )


@contextlib.contextmanager
def recurrent_conversion_scope(model: keras.Model) -> Iterator[None]:
    """Makes the recurrent layers of `model` emit convertible operations, and restores them on exit.

    Enter it inside a `keras.StatelessScope`.
    """
    with time_distributed_scope(model), contextlib.ExitStack() as stack:
        for layer in list_layers(model):
            if isinstance(layer, keras.layers.RNN):
                # After an exception, the cell would keep a symbolic dropout mask.
                stack.enter_context(dropout_mask_scope(layer.cell))
                _freeze_dropout_seeds(layer.cell)
            for method_name, function in _select_overrides(layer).items():
                stack.enter_context(override_method(layer, method_name, function))
        yield


def _freeze_dropout_seeds(root_cell: keras.Layer) -> None:
    """Keras samples a cell's dropout masks even for inference, and a captured variable breaks LiteRT's signature."""
    for cell in flatten_cells(root_cell):
        seed_generator = getattr(cell, "seed_generator", None)
        if isinstance(seed_generator, keras.random.SeedGenerator):
            with tf.init_scope():
                seed = seed_generator.state.numpy()
            seed_generator.state.assign(tf.constant(seed))  # only in the stateless scope


def _select_overrides(layer: Any) -> dict[str, Callable[..., Any]]:
    """Returns the replacements for the methods of `layer`, by name. A subclass's own method is never replaced."""
    layer_class = type(layer)
    if isinstance(layer, keras.layers.RNN) and layer_class.inner_loop in _STOCK_INNER_LOOPS:
        return {"inner_loop": _run_inner_loop}
    if not is_mode_active(TraceMode.ONNX):
        return {}
    if layer_class.call is keras.layers.Bidirectional.call and _is_native_bidirectional(layer):
        return {"call": _call_bidirectional}
    if isinstance(layer, RecurrentEncoder) and native.supports_cells(layer.directions):
        return {"run_directions": _run_encoder_directions}
    return {}


def _is_native_bidirectional(layer: keras.layers.Bidirectional) -> bool:
    directions = [layer.forward_layer, layer.backward_layer]
    stock_classes = (keras.layers.RNN, keras.layers.LSTM, keras.layers.GRU)
    if any(type(direction) not in stock_classes for direction in directions) or layer.forward_layer.go_backwards:
        return False
    has_default_masking = all(direction.zero_output_for_mask == layer.return_sequences for direction in directions)
    return has_default_masking and native.supports_cells([direction.cell for direction in directions])


def _is_native_call(sequences: Tensor, mask: Tensor | None, training: bool | None) -> bool:
    """The native operators have no dropout, and skip only whole time steps."""
    return not training and sequences.dtype == "float32" and (mask is None or len(mask.shape) == 2)


def _run_inner_loop(
    layer: keras.layers.RNN, sequences: Tensor, initial_state: Nest, mask: Nest, training: bool | None = False
) -> tuple[Tensor, Tensor, Nest]:
    """Replaces `RNN.inner_loop`, whose tensor lists LiteRT does not support."""
    mask = keras.tree.flatten(mask)[0]
    is_native_cell = is_mode_active(TraceMode.ONNX) and native.supports_cells([layer.cell])
    if is_native_cell and _is_native_call(sequences, mask, training):
        last_output, outputs, states = native.run_cells(
            [layer.cell], sequences, mask, initial_state, layer.zero_output_for_mask, layer.go_backwards
        )
        return _merge_last_axes(last_output), _merge_last_axes(outputs), states
    if layer.unroll:  # has no loop, which is what a GPU delegate needs
        return type(layer).inner_loop(layer, sequences, initial_state, mask, training)
    return run_cell_loop(layer, sequences, initial_state, mask)


def _call_bidirectional(
    layer: keras.layers.Bidirectional,
    sequences: Tensor,
    initial_state: Nest = None,
    mask: Tensor | None = None,
    training: bool | None = None,
) -> Nest:
    """Replaces `Bidirectional.call` with one native operator, which saves reversing and concatenating sequences."""
    if not _is_native_call(sequences, mask, training):
        return type(layer).call(layer, sequences, initial_state, mask, training)
    cells = [layer.forward_layer.cell, layer.backward_layer.cell]
    last_output, outputs, states = native.run_cells(cells, sequences, mask, initial_state, layer.return_sequences)
    results = _MERGE_FUNCTIONS[layer.merge_mode](outputs if layer.return_sequences else last_output)
    if layer.return_state:
        results = [*results, *states]
    return tuple(results) if len(results) > 1 else results[0]


def _run_encoder_directions(
    layer: RecurrentEncoder, x: Tensor, mask: Tensor | None, training: bool | None
) -> list[Tensor]:
    """Replaces `RecurrentEncoder.run_directions` with one native operator."""
    if not _is_native_call(x, mask, training):
        return type(layer).run_directions(layer, x, mask, training)
    _, outputs, states = native.run_cells(layer.directions, x, mask, None, zero_output_for_mask=True)
    state_count = len(states) // len(layer.directions)
    merged_states = [ops.concatenate(states[index::state_count], axis=-1) for index in range(state_count)]
    return [_merge_last_axes(outputs), *merged_states]


def _merge_last_axes(x: Tensor) -> Tensor:
    *leading_sizes, direction_count, units = ops.shape(x)
    return ops.reshape(x, (*leading_sizes, direction_count * units))
