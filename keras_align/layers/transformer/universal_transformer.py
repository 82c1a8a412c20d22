"""The Universal Transformer's block."""

import math
from typing import Any, Self

import keras
from keras import ops

from keras_align.arguments import require_choice, require_positive, require_range
from keras_align.errors import UserError
from keras_align.layers.attention.cache import read_cache_position
from keras_align.layers.attention.multi_head_attention import ProjectedMemory, require_memory_as_built
from keras_align.layers.base import declare_inputs, register
from keras_align.layers.core.normalization import Residual
from keras_align.layers.core.options import BlockOptions, declare_options
from keras_align.layers.core.positions import compute_sinusoids, get_position_indices
from keras_align.layers.transformer.argument_order import reject_swapped_sizes
from keras_align.layers.transformer.attention_block import AttentionBlock
from keras_align.layers.transformer.depth_cache import DepthCache, fill_from_depth
from keras_align.layers.transformer.halting import (
    ACTState,
    StepFunction,
    compute_ponder_cost,
    run_act_loop,
    run_fixed_depth_loop,
)
from keras_align.layers.transformer.transitions import ConvolutionTransition, FeedForwardTransition
from keras_align.ops.masking import get_mask_or_ones
from keras_align.types import Nest, Shape, Tensor

_HALTING_DEFAULTS = {
    "ponder_penalty": 0.01,
    "threshold": 0.99,
    "halting_bias": 1.0,
    "halting_scale": 1.0,
    "exit_early": True,
}


@register
class UniversalTransformerBlock(AttentionBlock):
    """One Transformer block applied up to `max_steps` times, with adaptive computation time (ACT) per position.

    At step t, `x = s + c·(PE(position) + PE(t))`, `p = σ(k·wᵀx + b)` and `s ← Block(x)`. A position halts at the step
    N at which its p sum to more than `threshold`. That step gets the remainder R instead of p, and the output is
    `LN(Σ_t p_t·s_t)`. Other positions still attend to a halted position, which no longer changes. The layer adds the
    loss `ponder_penalty·mean(N + R)`.
    (Dehghani et al., 2019, "Universal Transformers"; Graves, 2016, "Adaptive Computation Time".)

    Args:
        num_heads: The number of attention heads, H. It must divide D, unless `key_dim` is given.
        intermediate_dim: The hidden width of the transition.
        max_steps: The maximum number of steps per position.
        dropout: The dropout rate of each sublayer's output.
        activation: The activation of the transition.
        norm_first: Whether to normalize each sublayer's input (pre-norm) or its residual sum (post-norm).
        transition: "feed_forward", or "convolution" for two separable convolutions.
        adaptive: If false, every position runs `max_steps` steps and the output is the last state. Passing any of
            `ponder_penalty`, `threshold`, `halting_bias`, `halting_scale` or `exit_early` is then an error.
        ponder_penalty: The weight of the ACT loss. Defaults to 0.01.
        threshold: The cumulative probability above which a position halts. Defaults to 0.99.
        halting_bias: The initial b. A lower value starts with more steps. Defaults to 1.
        halting_scale: The constant k. At a high learning rate, a small value such as 1/D keeps the depth from
            collapsing before the later steps have learned anything. Defaults to 1.
        signal_scale: The constant c.
        exit_early: Whether inference stops as soon as every position has halted. Otherwise it runs `max_steps`
            iterations, as training does, with the same result. Defaults to true.
        **kwargs: The further arguments of `TransformerEncoderBlock`. A `position_encoding` replaces `PE(position)`, and
            like `sliding_window` applies to self-attention only. `use_bias`, the initializers and the regularizers do
            not apply to the halting unit or to the depthwise filters.

    Call arguments:
        x: Shape (B, T, D).
        memory: Shape (B, S, Dm). If the first call has one, each step also attends to it.
        x_mask: Shape (B, T), true at valid positions. Defaults to the Keras mask of `x`.
        memory_mask: Shape (B, S). Defaults to the Keras mask of `memory`.
        attention_mask: The self-attention mask, of shape (T, T), (B, T, T) or (B, H, T, T). Any axis may be 1.
        use_causal_mask: Whether position t reads only positions up to t. Defaults to whether there is a `memory`.
        return_attention_scores: Whether to also return the attention weights.
        return_steps: Whether to also return the step counts N.
        training: Whether to apply dropout and run every iteration.

    Returns:
        The output (B, T, D). With `return_attention_scores`, also the weights (B, H, T, S) over the memory, or
        (B, H, T, T) without one, summed over the steps like the states. With `return_steps`, also the int32 step
        counts (B, T), which are 0 at padding.

    >>> block = ka.layers.UniversalTransformerBlock(num_heads=2, intermediate_dim=16, max_steps=4)
    >>> y, steps = block(np.ones((2, 5, 8), "float32"), return_steps=True)
    >>> y.shape, steps.shape, len(block.losses)
    (TensorShape([2, 5, 8]), TensorShape([2, 5]), 1)
    """

    @reject_swapped_sizes
    @declare_options(BlockOptions)
    def __init__(
        self,
        num_heads: int,
        intermediate_dim: int,
        max_steps: int,
        dropout: float = 0.1,
        activation: str = "relu",
        norm_first: bool = True,
        transition: str = "feed_forward",
        adaptive: bool = True,
        ponder_penalty: float | None = None,
        threshold: float | None = None,
        halting_bias: float | None = None,
        halting_scale: float | None = None,
        signal_scale: float = 1.0,
        exit_early: bool | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        require_positive(num_heads=num_heads, intermediate_dim=intermediate_dim, max_steps=max_steps)
        require_choice("transition", transition, ("feed_forward", "convolution"))
        require_range("signal_scale", signal_scale, minimum=0, below=math.inf)
        halting_options = _resolve_halting_options(
            adaptive,
            ponder_penalty=ponder_penalty,
            threshold=threshold,
            halting_bias=halting_bias,
            halting_scale=halting_scale,
            exit_early=exit_early,
        )
        self.num_heads = num_heads
        self.intermediate_dim = intermediate_dim
        self.max_steps = max_steps
        self.dropout = dropout
        self.activation = activation
        self.norm_first = norm_first
        self.transition = transition
        self.adaptive = adaptive
        self.ponder_penalty = halting_options["ponder_penalty"]
        self.threshold = halting_options["threshold"]
        self.halting_bias = halting_options["halting_bias"]
        self.halting_scale = halting_options["halting_scale"]
        self.signal_scale = signal_scale
        self.exit_early = halting_options["exit_early"]
        self.self_attention = self._create_attention(num_heads, "self_attention")
        transition_arguments = self._get_feed_forward_arguments("transition")
        transition_seed = self.layer_options.derive_seed("transition")
        self.transition_layer = (
            ConvolutionTransition(intermediate_dim, activation, dropout, transition_seed, **transition_arguments)
            if transition == "convolution"
            else FeedForwardTransition(intermediate_dim, activation, **transition_arguments)
        )

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        if not config.get("adaptive", True):  # A saved fixed-depth config may hold unused halting options.
            config = {name: value for name, value in config.items() if name not in _HALTING_DEFAULTS}
        return super().from_config(config)

    def build(self, x_shape: Shape, memory_shape: Shape | None = None) -> None:
        def create_residual(name: str) -> Residual:
            return self._create_residual(x_shape, self.dropout, self.norm_first, name)

        self.self_attention.build(x_shape)
        self.transition_layer.build(x_shape)
        self.self_residual = create_residual("self_residual")
        self.transition_residual = create_residual("transition_residual")
        self.has_memory = memory_shape is not None
        if self.has_memory:
            self.cross_attention = self._create_attention(self.num_heads, "cross_attention", use_positions=False)
            self.cross_attention.build(x_shape, memory_shape)
            self.cross_residual = create_residual("cross_residual")
        if self.adaptive:
            bias_initializer = keras.initializers.Constant(self.halting_bias)
            self.halting = self.build_dense(x_shape[-1], 1, "halting", bias_initializer=bias_initializer)
        self.norm = None
        if self.adaptive or self.norm_first:
            self.norm = self.layer_options.create_norm(dtype=self.dtype_policy, name="norm")
            self.norm.build(x_shape)

    @declare_inputs(x="B T D", memory="B S Dm")
    def call(
        self,
        x: Tensor,
        memory: Tensor | None = None,
        x_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        attention_mask: Tensor | None = None,
        use_causal_mask: bool | None = None,
        return_attention_scores: bool = False,
        return_steps: bool = False,
        training: bool | None = None,
    ) -> Tensor:
        require_memory_as_built(self, memory)
        causal = self.has_memory if use_causal_mask is None else use_causal_mask
        context = self.cross_attention.project_memory(memory, memory_mask) if self.has_memory else None

        def apply_step(x: Tensor, depth: Tensor, is_running: Tensor, last_inputs: Nest) -> tuple[Tensor, Tensor, Nest]:
            return_self_scores = return_attention_scores and context is None
            x, scores = self._apply_self_attention(
                x, return_self_scores, query_mask=x_mask, attention_mask=attention_mask, use_causal_mask=causal
            )
            if context is not None:
                query = self.cross_residual.prepare_input(x)
                attended, scores = self.cross_attention.read_memory(query, context, return_attention_scores)
                x = self.cross_residual(x, attended)
            x, last_inputs = self._apply_transition(x, is_running, last_inputs, causal)
            return x, scores, last_inputs

        initial_scores: Nest = ()
        if return_attention_scores:
            batch_size, query_length, _ = ops.shape(x)
            key_length = ops.shape(x if memory is None else memory)[1]
            initial_scores = ops.zeros((batch_size, self.num_heads, query_length, key_length), "float32")
        is_valid = ops.expand_dims(get_mask_or_ones(x, x_mask), -1)
        loop = self._run_loop(apply_step, x, 0, is_valid, initial_scores, self._create_last_inputs(x), training)
        if self.adaptive:
            self.add_loss(self.ponder_penalty * compute_ponder_cost(loop))

        output, step_counts = self._compute_outputs(loop)
        extra_outputs = []
        if return_attention_scores:
            extra_outputs.append(ops.cast(loop.scores, self.compute_dtype))
        if return_steps:
            extra_outputs.append(step_counts)
        return (output, *extra_outputs) if extra_outputs else output

    def start(self, memory: Tensor, mask: Tensor, max_length: int | None = None) -> tuple[ProjectedMemory, DepthCache]:
        """Returns the context and the initial state, as `TransformerDecoderBlock.start` does."""
        batch_size = ops.shape(memory)[0]
        attention_cache = self.self_attention.create_cache(batch_size, max_length, depth=self.max_steps)
        history = tuple(
            ops.zeros((batch_size, self.max_steps, *shape), self.compute_dtype)
            for shape in self.transition_layer.get_history_shapes()
        )
        state = DepthCache(attention_cache, history, step_counts=ops.zeros((batch_size,), "int32"))
        return self.cross_attention.project_memory(memory, mask), state

    def step(
        self, x: Tensor, index: Tensor, context: ProjectedMemory, state: DepthCache
    ) -> tuple[Tensor, DepthCache, Tensor]:
        """Returns the output, the next state and the alignment, as `TransformerDecoderBlock.step` does."""
        head_count = self.self_attention.key_value_head_count

        def apply_step(x: Tensor, depth: Tensor, is_running: Tensor, carry: Nest) -> tuple[Tensor, Tensor, Nest]:
            last_inputs, entries = carry
            cache, history = state.read_depth(depth, head_count)
            x, cache = self._step_self_attention(x, index, cache)
            x, alignment = self._step_cross_attention(x, context, cache)
            x, last_inputs = self._apply_transition(x, is_running, last_inputs, causal=True, history=history)
            entries = fill_from_depth(depth, entries, [*read_cache_position(cache, index), *last_inputs])
            return x, alignment, (last_inputs, entries)

        row_count = ops.shape(x)[0]
        last_inputs = self._create_last_inputs(x)
        # This position's cache entries at every depth: its keys, its values and each convolution's input.
        head_widths = (self.self_attention.key_width, self.self_attention.value_width)
        entry_widths = [*(head_count * width for width in head_widths), *(inputs.shape[-1] for inputs in last_inputs)]
        entries = tuple(ops.zeros((row_count, self.max_steps, width), x.dtype) for width in entry_widths)
        initial_alignment = ops.zeros((row_count, ops.shape(context.mask)[-1]), "float32")
        is_valid = ops.ones((row_count, 1), "bool")
        loop = self._run_loop(apply_step, x, index, is_valid, initial_alignment, (last_inputs, entries))
        _, entries = loop.carry
        if self.adaptive:  # The depths that the loop skipped get the keys and values of the halted state.
            _, keys, values = self.self_attention.project_self(self.self_residual.prepare_input(loop.x), index)
            entries = (*fill_from_depth(loop.depth, entries[:2], [keys, values]), *entries[2:])
        output, step_counts = self._compute_outputs(loop)
        return output, state.write(entries, index, step_counts), loop.scores

    def report(self, state: DepthCache) -> dict[str, Tensor]:
        """Returns `steps` (R,), the number of steps that the most recent token in `state` ran."""
        return {"steps": state.step_counts}

    def _run_loop(
        self,
        apply_step: StepFunction,
        x: Tensor,
        start: Tensor,
        is_valid: Tensor,
        initial_scores: Nest,
        carry: Nest,
        training: bool | None = None,
    ) -> ACTState:
        width = x.shape[-1]
        position_signal = None
        if self.layer_options.position_encoding is None:
            position_signal = compute_sinusoids(get_position_indices(x, start) + 1, width)

        def compute_signal(depth: Tensor) -> Tensor:
            step_signal = compute_sinusoids(depth + 1, width)
            signal = step_signal if position_signal is None else position_signal + step_signal
            return ops.cast(signal * self.signal_scale, self.compute_dtype)

        def compute_halting_logits(x: Tensor) -> Tensor:
            return self.halting(x * self.halting_scale)

        if not self.adaptive:
            return run_fixed_depth_loop(apply_step, compute_signal, x, is_valid, carry, self.max_steps)
        return run_act_loop(
            apply_step,
            compute_halting_logits,
            compute_signal,
            x,
            is_valid,
            initial_scores,
            carry,
            self.max_steps,
            self.threshold,
            exit_early=self.exit_early and not training,
        )

    def _apply_transition(
        self, x: Tensor, is_running: Tensor, last_inputs: Nest, causal: bool, history: Nest = ()
    ) -> tuple[Tensor, Nest]:
        inputs = self.transition_residual.prepare_input(x)
        transformed, last_inputs = self.transition_layer.transform(inputs, is_running, last_inputs, causal, history)
        return self.transition_residual(x, transformed), last_inputs

    def _create_last_inputs(self, x: Tensor) -> tuple[Tensor, ...]:
        return tuple(
            ops.zeros((*ops.shape(x)[:-1], channel_count), self.compute_dtype)
            for _, channel_count in self.transition_layer.get_history_shapes()
        )

    def _compute_outputs(self, loop: ACTState) -> tuple[Tensor, Tensor]:
        """Returns the normalized output and the int32 step counts."""
        output = loop.output if self.norm is None else self.norm(loop.output)
        return output, ops.cast(ops.squeeze(loop.step_counts, -1), "int32")


def _resolve_halting_options(adaptive: bool, **options: Any) -> dict[str, Any]:
    """Validates the halting options and replaces `None` by the default. Without ACT, they all remain `None`."""
    explicit_options = {name: value for name, value in options.items() if value is not None}
    if not adaptive:
        if explicit_options:
            received = ", ".join(f"{name}={value}" for name, value in explicit_options.items())
            raise UserError(f"Halting options need `adaptive=True`. Received: adaptive={adaptive}, {received}")
        return options
    options = {**_HALTING_DEFAULTS, **explicit_options}
    require_range("threshold", options["threshold"], above=0, below=1)
    for name in ("ponder_penalty", "halting_scale"):
        require_range(name, options[name], minimum=0, below=math.inf)
    return options
