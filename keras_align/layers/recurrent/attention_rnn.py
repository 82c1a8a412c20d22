"""A recurrent layer with attention, on continuous inputs."""

import contextvars
import dataclasses
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from keras_align.arguments import require_positive
from keras_align.backend.trace_mode import disable_autograph
from keras_align.errors import UserError
from keras_align.layers.attention.memory_attention import KeyedMemory, MemoryAttention, require_memory_attention
from keras_align.layers.base import Layer, declare_inputs, register
from keras_align.layers.input_shapes import require_shapes
from keras_align.layers.recurrent import cells
from keras_align.layers.recurrent.attention_step import create_attention_state, run_attention_step, scan_steps
from keras_align.layers.recurrent.horizon import compute_horizon, validate_steps
from keras_align.ops.masking import get_mask_or_ones, zero_padding
from keras_align.ops.memory import flatten_memory_shapes, unpack_memory
from keras_align.ops.scan import State
from keras_align.ops.validation import fill_invalid_with_nan
from keras_align.types import Nest, Shape, Tensor


@dataclasses.dataclass
class _CallInfo:
    """What `compute_mask` needs to know about the current call. Keras passes it only the first input and its mask."""

    is_rollout: bool = False
    rollout_mask: Tensor | None = None


_current_call: contextvars.ContextVar[_CallInfo] = contextvars.ContextVar("attention_rnn_call")


@register
class AttentionRNN(Layer):
    """Runs any Keras cell over continuous inputs, attending to a memory at each step. It can feed back its own output.

    `s_t = Cell([x_t; s̃_{t−1}])`, `c_t = Attend(s_t, memory)`, `s̃_t = activation(W·[s_t; c_t])`, `s̃_0 = 0`: the step
    of `AttentionDecoder`. The output is s̃_t, or `y_t = W′·s̃_t + b` with `project_output`.
    (Luong et al., 2015, "Effective Approaches to Attention-based Neural Machine Translation", section 3.)

    Without `steps`, the layer returns one output per input (teacher forcing). With `steps`, it reads `inputs` and
    rolls out with `x_{t+1} = y_t`: it returns the output for the last unmasked input and the `steps − 1` outputs that
    follow. Both modes use the same weights and are differentiable.

    Args:
        cell: Any Keras recurrent cell, including `StackedRNNCells`.
        attention: A `BahdanauAttention`, `LuongAttention`, `SoftAttention` or `MonotonicAttention`.
        units: The width of s̃. Defaults to the cell's output width.
        activation: The activation of s̃.
        project_output: Whether to output y, which has the width F of `inputs`. A rollout requires it.
        return_state: Whether to also return the final state.
        **kwargs: Base layer arguments, such as `name` and `dtype`.

    Call arguments:
        inputs: The input sequence x. Masked time steps are skipped.
        memory: The sequence to attend to, or a tuple of it and the initial state, such as the `(sequence, h, c)` of a
            `RecurrentEncoder`.
        initial_state: A list of the cell's states, or the whole state that `return_state` returned. Defaults to the
            cell's default state.
        inputs_mask: Boolean (B, T), false at padding. Defaults to the Keras mask of `inputs`.
        memory_mask: Boolean (B, S), false at padding. Defaults to the Keras mask of `memory`.
        return_attention_scores: Whether to also return the alignment.
        training: Whether to apply the cell's dropout and the attention's score noise.
        steps: The number of outputs of a rollout, at least 1: a Python integer, or an integer tensor of shape (),
            (B,) or (B, 1). The output has the length of the largest value, and is masked beyond each batch item's own.
            A value out of range raises an error; under XLA, ONNX and LiteRT, which cannot raise, that batch item's
            output is NaN.
        max_steps: With a tensor for `steps`, a Python integer that bounds it and is the output's static length.
            Compiled JAX functions, such as `fit` and `predict`, require it.

    Returns:
        The output sequence, zero at masked time steps. With `return_attention_scores` or `return_state`, the tuple
        `(output, alignment, *state)` of those requested. The state is the cell's states, s̃ and the last alignment.

    Shapes: `inputs` (B, T, F), `memory` (B, S, Dm) -> (B, T, units), or (B, T, F) with `project_output`; alignment
    (B, T, S). In a rollout, the outputs have `steps` in place of T.

    >>> rnn = ka.layers.AttentionRNN(keras.layers.GRUCell(6), ka.layers.LuongAttention(), project_output=True)
    >>> history = np.ones((2, 9, 3), "float32")
    >>> rnn(history[:, -4:], history).shape, rnn(history[:, -1:], history, steps=12).shape
    (TensorShape([2, 4, 3]), TensorShape([2, 12, 3]))
    """

    def __init__(
        self,
        cell: keras.Layer,
        attention: MemoryAttention,
        units: int | None = None,
        activation: str | None = "tanh",
        project_output: bool = False,
        return_state: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        cells.require_cell(cell)
        require_memory_attention("attention", attention)
        require_positive(units=units)
        self.cell = cell
        self.attention = attention
        self.units = units or cells.get_output_size(cell)
        self.activation = activation
        self.project_output = project_output
        self.return_state = return_state

    def build(self, inputs_shape: Shape, memory_shape: Shape) -> None:
        sequence_shape = flatten_memory_shapes(memory_shape)[0]
        input_width = inputs_shape[-1]
        cell_width = cells.get_output_size(self.cell)
        if not self.cell.built:
            self.cell.build((None, input_width + self.units))
        if not self.attention.built:
            self.attention.build((None, cell_width), sequence_shape)
        self.combine = self.build_dense(
            cell_width + sequence_shape[-1], self.units, "combine", activation=self.activation, use_bias=False
        )
        if self.project_output:
            self.projection = self.build_dense(self.units, input_width, "projection")

    @disable_autograph
    def __call__(self, *args: Any, **kwargs: Any) -> Nest:
        for name in ("steps", "max_steps"):
            if isinstance(kwargs.get(name), np.integer):
                kwargs[name] = int(kwargs[name])
        steps = kwargs.get("steps")
        validate_steps(steps, kwargs.get("max_steps"))
        if steps is not None and not self.project_output:
            raise UserError(
                "`steps` requires `project_output=True`, which projects the output to the width of `inputs`. "
                f"Received: project_output={self.project_output}"
            )
        token = _current_call.set(_CallInfo(is_rollout=steps is not None))
        try:
            return super().__call__(*args, **kwargs)
        finally:
            _current_call.reset(token)

    @declare_inputs(inputs="B T F", memory="B S Dm", steps="B? | B? 1 | : int32")
    def call(
        self,
        inputs: Tensor,
        memory: Nest,
        initial_state: Nest = None,
        inputs_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        return_attention_scores: bool = False,
        training: bool | None = None,
        *,
        steps: int | Tensor | None = None,
        max_steps: int | None = None,
    ) -> Nest:
        inputs = ops.cast(inputs, self.compute_dtype)  # Keras casts only floats, and a series may hold counts
        (sequence, *memory_states), memory_mask = unpack_memory(memory, memory_mask)
        context = self.attention.project_memory(sequence, memory_mask)
        state = self._create_initial_state(context, memory_states, initial_state)
        has_coverage_loss = bool(getattr(self.attention, "coverage_weight", 0))
        # Exports copy each collected sequence at every step, so the alignment is collected only if it is used.
        extra_names = ["alignment"] if return_attention_scores or has_coverage_loss else []

        with cells.dropout_mask_scope(self.cell):
            if steps is None:
                output_mask = inputs_mask
                names = ["attention_output", *extra_names]
                state, sequences = scan_steps(
                    self._update_state, self.attention, context, state, inputs, inputs_mask, names, training
                )
                output = sequences["attention_output"]
                output = zero_padding(self.projection(output) if self.project_output else output, output_mask)
            else:
                output_mask, is_valid = compute_horizon(steps, max_steps, inputs)
                state = self._read_prefix(context, state, inputs, inputs_mask, training)
                state, sequences = self._roll_out(context, state, output_mask, extra_names, training)
                output = zero_padding(sequences["prediction"], output_mask)
                if not isinstance(steps, int):
                    output = fill_invalid_with_nan(output, is_valid)
                    _current_call.get(_CallInfo()).rollout_mask = output_mask

        outputs = [output]
        if return_attention_scores:
            outputs.append(zero_padding(sequences["alignment"], output_mask))
        if has_coverage_loss:
            self.add_loss(self.attention.compute_coverage_loss(sequences["alignment"], output_mask, memory_mask))
        if self.return_state:
            outputs += [*state["cell"], state["attention_output"], state["alignment"]]
        return tuple(outputs) if len(outputs) > 1 else output

    def compute_mask(self, inputs: Nest, previous_mask: Nest = None) -> Nest:
        """Returns the mask of the first output: that of `inputs`, or in a rollout that of each batch item's `steps`."""
        call_info = _current_call.get(_CallInfo())
        return call_info.rollout_mask if call_info.is_rollout else super().compute_mask(inputs, previous_mask)

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> Nest:
        """Returns the symbolic outputs. Tracing cannot infer a length that depends on the value of `steps`."""
        if not hasattr(kwargs.get("steps"), "shape"):
            return super().compute_output_spec(*args, **kwargs)
        length = kwargs.get("max_steps")
        outputs = super().compute_output_spec(*args, **{**kwargs, "max_steps": length or 1})
        _current_call.get(_CallInfo()).rollout_mask = None  # it belongs to the finished trace

        def set_length(output: keras.KerasTensor) -> keras.KerasTensor:
            if len(output.shape) != 3:
                return output
            return keras.KerasTensor((output.shape[0], length, output.shape[2]), output.dtype)

        return tree.map_structure(set_length, outputs)

    def _create_initial_state(self, context: KeyedMemory, memory_states: list[Tensor], initial_state: Nest) -> State:
        if memory_states and initial_state is not None:
            raise UserError("`initial_state` must be None if `memory` is a tuple that includes the initial state.")
        name = "memory" if memory_states else "initial_state"
        states = memory_states if initial_state is None else tree.flatten(initial_state)
        state_sizes = cells.get_state_sizes(self.cell)
        cell_state_count = len(state_sizes)
        if len(states) not in (0, cell_state_count, cell_state_count + 2):
            raise UserError(
                f"`{name}` must hold the cell's states, of widths {state_sizes}, or the whole state that "
                f"`return_state` returns. Received: state shapes {[tuple(x.shape) for x in states]}"
            )
        patterns = [*(f"B {size}" for size in state_sizes), f"B {self.units}", "B S"]
        first_index = 1 if memory_states else 0
        named_states = {f"{name}[{first_index + index}]": (x, patterns[index]) for index, x in enumerate(states)}
        require_shapes(memory=(context.values, "B S Dm"), **named_states)

        states = [ops.cast(x, self.compute_dtype) for x in states]
        batch_size = ops.shape(context.values)[0]
        state = cells.create_cell_state(self.cell, states[:cell_state_count], batch_size, self.compute_dtype)
        if len(states) > cell_state_count:
            return {**state, "attention_output": states[-2], "alignment": states[-1]}
        return {**state, **create_attention_state(context.mask, self.units, self.compute_dtype)}

    def _update_state(self, x: Tensor, context: KeyedMemory, state: State, noise: Tensor | None) -> State:
        next_state = run_attention_step(self.cell, self.attention, self.combine, x, context, state, noise)
        # The cell and the attention may have another dtype policy, and a loop variable cannot change its dtype.
        return tree.map_structure(lambda value: ops.cast(value, self.compute_dtype), next_state)

    def _read_prefix(
        self, context: KeyedMemory, state: State, inputs: Tensor, mask: Tensor | None, training: bool | None
    ) -> State:
        """Returns the state before the last unmasked input. That input is its `prediction`, which is read next."""
        mask = get_mask_or_ones(inputs, mask)
        valid_counts = ops.cumsum(ops.cast(mask, "int32"), axis=1)
        is_prefix = ops.logical_and(mask, valid_counts < valid_counts[:, -1:])
        is_last = ops.logical_and(mask, ops.logical_not(is_prefix))
        if inputs.shape[1] != 1:
            state, _ = scan_steps(self._update_state, self.attention, context, state, inputs, is_prefix, [], training)
        return {**state, "prediction": ops.sum(zero_padding(inputs, is_last), axis=1)}

    def _roll_out(
        self, context: KeyedMemory, state: State, mask: Tensor, extra_names: list[str], training: bool | None
    ) -> tuple[State, dict[str, Tensor]]:
        """Runs one step per position of `mask` (B, T), each on the previous step's `prediction`."""

        def update_state(_: Tensor, context: KeyedMemory, state: State, noise: Tensor | None) -> State:
            next_state = self._update_state(state["prediction"], context, state, noise)
            return {**next_state, "prediction": self.projection(next_state["attention_output"])}

        unused_inputs = ops.expand_dims(ops.cast(mask, "float32"), 2)  # sets the number of iterations
        names = ["prediction", *extra_names]
        return scan_steps(update_state, self.attention, context, state, unused_inputs, mask, names, training)
