"""Multi-head attention, over whole sequences and for cached decoding steps."""

from typing import Any, NamedTuple

import keras
from keras import ops

from keras_align.arguments import require_positive
from keras_align.backend.onednn import swap_middle_axes
from keras_align.errors import UserError
from keras_align.layers.attention.cache import (
    Cache,
    DynamicKVCache,
    StaticKVCache,
    compute_slot_distances,
    get_beam_count,
    split_beams_and_heads,
)
from keras_align.layers.base import declare_inputs, register
from keras_align.layers.core.dropout import Dropout
from keras_align.layers.core.options import AttentionOptions, LayerWithOptions, declare_options
from keras_align.layers.core.relative_position_bias import RelativePositionBias
from keras_align.layers.input_shapes import require_shapes
from keras_align.ops.attention import compute_attention, mean_over_heads
from keras_align.ops.attention_masks import AttentionMasks, expand_attention_mask, zero_unattended_keys
from keras_align.ops.masking import LARGE_NEGATIVE, get_mask_or_ones, resolve_mask, zero_padding
from keras_align.ops.positions import apply_rotary_encoding, compute_alibi_bias
from keras_align.ops.step_attention import compute_step_attention
from keras_align.types import Shape, Tensor


class ProjectedMemory(NamedTuple):
    """The memory as cross-attention reads it: one row per batch item, shared by its beams."""

    keys: Tensor  # (B, num_key_value_heads, S, key_dim)
    values: Tensor  # (B, num_key_value_heads, S, value_dim), zero at masked positions
    mask: Tensor  # (B, 1, 1, S)


@register
class MultiHeadAttention(LayerWithOptions[AttentionOptions]):
    """Multi-head self-attention, or cross-attention if the first call has a `memory`.

    `[head_1; …; head_H]·Wᴼ`, with `head_i = softmax(QW_i^Q (KW_i^K)ᵀ/√d_k)·VW_i^V`.
    (Vaswani et al., 2017, "Attention Is All You Need", section 3.2.2.)

    Args:
        num_heads: The number of heads, H.
        key_dim: The width of each head's queries and keys. Defaults to D divided by `num_heads`.
        value_dim: The width of each head's values. Defaults to `key_dim`.
        dropout: The dropout rate of the attention weights.
        num_key_value_heads: The number of key and value heads, which must divide H. Each serves a group of adjacent
            query heads, which shrinks the decoding cache (Ainslie et al., 2023). Defaults to H.
        attention_scale: The factor of the dot products, instead of `1/√d_k`. T5 uses 1.
        position_encoding: For self-attention, how the score of query t and key s depends on their distance.
            "rotary" rotates channels i and i + d_k/2 of both by an angle proportional to the position (Su et al.,
            2021). "alibi" subtracts `|t − s|` times a fixed slope per head (Press et al., 2022). "relative" adds a
            new `RelativePositionBias`, which is bidirectional unless `use_causal_mask`; pass an instance to size or
            share it.
        sliding_window: For self-attention, query t attends only to keys s with `|t − s| < sliding_window`.
        rotary_max_wavelength: The base of the rotary frequencies.
        use_bias: Whether the projections have biases.
        kernel_initializer: The initializer of the projection kernels. Defaults to Glorot uniform. Projections of
            the same input are columns of one kernel.
        bias_initializer: The initializer of the biases. Defaults to zeros.
        kernel_regularizer: The regularizer of the projection kernels.
        bias_regularizer: The regularizer of the biases.
        seed: The seed of the dropout masks.
        **kwargs: Base layer arguments, such as `name` and `dtype`.

    Call arguments:
        query: Shape (B, T, D).
        memory: Shape (B, S, Dm). If `None`, the layer attends to `query`.
        query_mask: Shape (B, T), true at valid positions. Defaults to the Keras mask of `query`.
        memory_mask: Shape (B, S). Defaults to the Keras mask of `memory`, or to `query_mask` in self-attention.
        attention_mask: Shape (T, S), (B, T, S) or (B, H, T, S), true where a query may attend. Any axis may be 1.
        use_causal_mask: Whether query t attends only to positions up to t.
        return_attention_scores: Whether to also return the attention weights.

    Returns:
        The output (B, T, D) and, with `return_attention_scores`, the weights (B, H, T, S).

    >>> x = np.ones((2, 5, 8), "float32")
    >>> ka.layers.MultiHeadAttention(num_heads=2)(x, use_causal_mask=True).shape
    TensorShape([2, 5, 8])
    """

    options_class = AttentionOptions

    @declare_options(AttentionOptions)
    def __init__(
        self,
        num_heads: int,
        key_dim: int | None = None,
        value_dim: int | None = None,
        dropout: float = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        require_positive(num_heads=num_heads, key_dim=key_dim, value_dim=value_dim)
        self.num_heads = num_heads
        self.key_dim = key_dim
        self.value_dim = value_dim
        self.dropout = dropout
        self.key_value_head_count = self.layer_options.num_key_value_heads or num_heads
        if num_heads % self.key_value_head_count:
            raise UserError(
                "`num_heads` must be divisible by `num_key_value_heads`. "
                f"Received: num_heads={num_heads}, num_key_value_heads={self.key_value_head_count}"
            )
        self.drop = Dropout(dropout, self.layer_options.seed, dtype=self.dtype_policy)
        self.relative_bias = self._resolve_relative_bias()

    def build(self, query_shape: Shape, memory_shape: Shape | None = None) -> None:
        width = query_shape[-1]
        if self.key_dim is None and width % self.num_heads:
            raise UserError(
                "`query.shape[-1]` must be divisible by `num_heads`. "
                f"Received: query.shape[-1]={width}, num_heads={self.num_heads}"
            )
        self.key_width = self.key_dim or width // self.num_heads
        self.value_width = self.value_dim or self.key_width
        self.has_memory = memory_shape is not None
        self._validate_position_options(memory_shape)
        query_units = self.num_heads * self.key_width
        key_value_units = self.key_value_head_count * (self.key_width + self.value_width)
        self.has_fused_projection = not self.has_memory and self.key_value_head_count == self.num_heads
        if self.has_fused_projection:
            # One matmul computes all projections, in the layout [head 1: q k v][head 2: q k v]...
            self.query_key_value = self.build_projection(width, query_units + key_value_units, "query_key_value")
        else:
            self.query = self.build_projection(width, query_units, "query")
            self.key_value = self.build_projection((memory_shape or query_shape)[-1], key_value_units, "key_value")
        self.combine = self.build_projection(self.num_heads * self.value_width, width, "combine")

    @declare_inputs(query="B T D", memory="B S Dm")
    def call(
        self,
        query: Tensor,
        memory: Tensor | None = None,
        query_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        attention_mask: Tensor | None = None,
        use_causal_mask: bool = False,
        return_attention_scores: bool = False,
    ) -> Tensor:
        require_memory_as_built(self, memory)
        masks = self._collect_masks(query, memory, query_mask, memory_mask, attention_mask, use_causal_mask)
        if memory is None:
            queries, keys, values = self.project_self(query)
            if memory_mask is not None or attention_mask is not None:
                # These masks can hide positions that `query_mask` has not sanitized.
                keys = zero_unattended_keys(keys, masks, ops.shape(query)[1])
                values = zero_unattended_keys(values, masks, ops.shape(query)[1])
        else:
            if attention_mask is not None:
                memory = zero_unattended_keys(memory, masks, ops.shape(query)[1])
            queries = self._project_heads(self.query, query, self.num_heads)
            keys, values = self._project_keys_and_values(memory)
        output, weights = self._attend_sequence(query, [queries, keys, values], masks, return_attention_scores)
        return (output, weights) if return_attention_scores else output

    def create_cache(self, batch_size: Tensor, max_length: int | None = None, depth: int = 1) -> Cache:
        """Returns the self-attention cache before the first decoding step.

        Args:
            batch_size: B.
            max_length: If given, the cache has a static shape with this many positions.
            depth: How many times the layer is applied to each position. Each application has its own heads.
        """
        shape = (batch_size, depth * self.key_value_head_count, max_length or 0)
        keys = ops.zeros((*shape, self.key_width), self.compute_dtype)
        values = ops.zeros((*shape, self.value_width), self.compute_dtype)
        return StaticKVCache(keys, values) if max_length else DynamicKVCache(keys, values)

    def step_self_attention(self, x: Tensor, index: Tensor, cache: Cache) -> tuple[Tensor, Cache]:
        """Applies causal self-attention to `x` (R, D) at position `index`. Returns the output (R, D) and the cache."""
        queries, keys, values = self.project_self(x, index, get_beam_count(cache))
        cache, slot_mask = cache.write(keys, values, index)
        penalty = self._compute_slot_penalty(cache, index)
        output, _ = self._attend_step(queries, cache.keys, cache.values, slot_mask, penalty)
        return output, cache

    def project_memory(self, memory: Tensor, mask: Tensor | None) -> ProjectedMemory:
        """Projects `memory` (B, S, Dm) with its `mask` (B, S) once, for `read_memory` and `step_cross_attention`."""
        float_mask = ops.cast(get_mask_or_ones(memory, mask), "float32")
        float_mask = ops.expand_dims(ops.expand_dims(float_mask, 1), 1)
        keys, values = self._project_keys_and_values(zero_padding(memory, mask))
        values = values * ops.cast(ops.swapaxes(float_mask, 2, 3), values.dtype)  # removes the bias
        return ProjectedMemory(keys, values, float_mask)

    def read_memory(self, query: Tensor, memory: ProjectedMemory, return_weights: bool = True) -> tuple[Tensor, Tensor]:
        """Applies cross-attention to `query` (B, T, D). Returns the output, and the weights (B, H, T, S) or `None`."""
        queries = self._project_heads(self.query, query, self.num_heads)
        masks = AttentionMasks(key_mask=ops.cast(ops.squeeze(memory.mask, (1, 2)), "bool"))
        return self._attend_sequence(query, [queries, memory.keys, memory.values], masks, return_weights)

    def step_cross_attention(self, x: Tensor, memory: ProjectedMemory, beam_count: int = -1) -> tuple[Tensor, Tensor]:
        """Applies cross-attention to one position per beam.

        Args:
            x: Shape (R, D).
            memory: The result of `project_memory`.
            beam_count: K, or -1 to infer it. An ONNX export is faster if it is given.

        Returns:
            The output (R, D) and the alignment (R, S).
        """
        batch_size = -1 if beam_count > 0 else ops.shape(memory.keys)[0]
        queries = split_beams_and_heads(self.query(x), beam_count, self.num_heads, batch_size)
        output, weights = self._attend_step(queries, memory.keys, memory.values, memory.mask)
        # The masked values are zero already, so the weights are masked only in graphs that use the alignment.
        alignment = mean_over_heads(weights) * ops.squeeze(memory.mask, 1)
        return output, ops.reshape(alignment, (-1, ops.shape(memory.mask)[3]))

    def project_self(self, x: Tensor, index: Tensor = None, beam_count: int = 1) -> list[Tensor]:
        """Returns the queries, keys and values of self-attention, with the rotary encoding applied if there is one.

        Args:
            x: A sequence (B, T, D), or one position per beam (B·K, D).
            index: The position, if `x` is not a sequence.
            beam_count: K.

        Returns:
            Three tensors of shape (B, heads, T or K, width).
        """
        if self.has_fused_projection:
            projections = self._project_heads(self.query_key_value, x, self.num_heads, beam_count)
            queries, keys, values = ops.split(projections, [self.key_width, 2 * self.key_width], axis=3)
        else:
            queries = self._project_heads(self.query, x, self.num_heads, beam_count)
            keys, values = self._project_keys_and_values(x, beam_count)
        if self.layer_options.position_encoding == "rotary":
            positions = index if len(x.shape) == 2 else ops.arange(ops.shape(x)[1], dtype="int32")
            queries, keys = apply_rotary_encoding([queries, keys], positions, self.layer_options.rotary_max_wavelength)
        return [queries, keys, values]

    def merge_heads(self, heads: Tensor, leading_shape: Shape) -> Tensor:
        """Applies Wᴼ to `heads` (B, T, H, value_dim). Returns shape (*leading_shape, D)."""
        return self.combine(ops.reshape(heads, (*leading_shape, self.num_heads * self.value_width)))

    def _resolve_relative_bias(self) -> RelativePositionBias | None:
        encoding = self.layer_options.position_encoding
        if encoding == "relative":
            return RelativePositionBias(self.num_heads, dtype=self.dtype_policy, name="relative_bias")
        if not isinstance(encoding, RelativePositionBias):
            return None
        if encoding.num_heads != self.num_heads:
            raise UserError(
                "`position_encoding.num_heads` must equal `num_heads`. "
                f"Received: position_encoding.num_heads={encoding.num_heads}, num_heads={self.num_heads}"
            )
        return encoding

    def _validate_position_options(self, memory_shape: Shape | None) -> None:
        for name in ("position_encoding", "sliding_window"):
            value = getattr(self.layer_options, name)
            if memory_shape is not None and value is not None:
                raise UserError(
                    f"`{name}` applies only to self-attention, for which the layer is called without a `memory`. "
                    f"Received: {name}={value!r}, memory.shape={tuple(memory_shape)}"
                )
        if self.layer_options.position_encoding == "rotary" and self.key_width % 2:
            raise UserError(
                '`position_encoding="rotary"` needs an even `key_dim`, by default `query.shape[-1] / num_heads`. '
                f"Received: key_dim={self.key_width}"
            )

    def _collect_masks(
        self,
        query: Tensor,
        memory: Tensor | None,
        query_mask: Tensor | None,
        memory_mask: Tensor | None,
        attention_mask: Tensor | None,
        use_causal_mask: bool,
    ) -> AttentionMasks:
        require_shapes(
            query=(query, "B T D"),
            memory=(query if memory is None else memory, "B S Dm"),
            memory_mask=(memory_mask, "B S"),
            attention_mask=(attention_mask, f"T? S? | B? T? S? | B? {self.num_heads}? T? S?"),
        )
        if not self.has_memory:
            memory_mask = resolve_mask(memory_mask, query_mask)
        attention_mask = expand_attention_mask(attention_mask)
        window = self.layer_options.sliding_window
        return AttentionMasks(query_mask, memory_mask, attention_mask, use_causal_mask, window)

    @property
    def _has_distance_bias(self) -> bool:
        return self.relative_bias is not None or self.layer_options.position_encoding == "alibi"

    def _compute_distance_bias(self, distances: Tensor, is_causal: bool) -> Tensor:
        """Returns the float32 score bias (H, N) of the keys at `distances` (N,) after the query."""
        if self.relative_bias is None:
            return compute_alibi_bias(distances, self.num_heads)
        return ops.transpose(self.relative_bias.look_up_bias(distances, bidirectional=not is_causal), (1, 0))

    def _compute_slot_penalty(self, cache: Cache, index: Tensor) -> Tensor | None:
        """Returns what the distance bias and the window subtract from the score of each slot: (H or 1, slots)."""
        window = self.layer_options.sliding_window
        if not self._has_distance_bias and window is None:
            return None
        distances = compute_slot_distances(cache, index)
        penalty = -self._compute_distance_bias(distances, is_causal=True) if self._has_distance_bias else None
        if window is None:
            return penalty
        window_penalty = ops.cast(ops.expand_dims(distances, 0) <= -window, "float32") * -LARGE_NEGATIVE
        return window_penalty if penalty is None else penalty + window_penalty

    def _attend_sequence(
        self, query: Tensor, projections: list[Tensor], masks: AttentionMasks, return_weights: bool
    ) -> tuple[Tensor, Tensor]:
        """Returns the output and the weights or `None`, for the queries, keys and values in `projections`."""
        # The sizes come from `query`, as in `_project_heads`: for one head, tf2onnx turns the transpose into a reshape.
        batch_size, length, _ = ops.shape(query)
        bias = None
        if self._has_distance_bias:
            distances = ops.arange(2 * length - 1, dtype="int32") - (length - 1)
            bias = self._compute_distance_bias(distances, masks.is_causal)
        queries, keys, values = projections
        scale = self.layer_options.attention_scale
        heads, weights = compute_attention(queries, keys, values, masks, bias, self.drop, return_weights, scale)
        return self.merge_heads(swap_middle_axes(heads), (batch_size, length)), weights

    def _attend_step(
        self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, penalty: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        scale = self.layer_options.attention_scale
        heads, weights = compute_step_attention(queries, keys, values, mask, penalty, scale)
        return self.merge_heads(swap_middle_axes(heads), (-1,)), weights

    def _project_keys_and_values(self, memory: Tensor, beam_count: int = 1) -> list[Tensor]:
        projections = self._project_heads(self.key_value, memory, self.key_value_head_count, beam_count)
        return ops.split(projections, [self.key_width], axis=3)

    def _project_heads(self, dense: keras.layers.Dense, x: Tensor, head_count: int, beam_count: int = 1) -> Tensor:
        """Applies `dense` to `x` (B, T, D) or (B·K, D), and splits the result into heads (B, heads, T or K, width)."""
        projected = dense(x)
        if len(x.shape) == 2:
            return split_beams_and_heads(projected, beam_count, head_count)
        # The sizes come from `x`: tf2onnx miscompiles a reshape of a `Dense` output that reads that output's shape.
        heads = ops.reshape(projected, (*ops.shape(x)[:2], head_count, dense.units // head_count))
        return swap_middle_axes(heads)


def require_memory_as_built(layer: Any, memory: Tensor | None) -> None:
    """Raises `UserError` unless `memory` is given exactly if `layer` was built with one."""
    if layer.has_memory != (memory is not None):
        built_as = "with" if layer.has_memory else "without"
        received = "memory=None" if memory is None else f"memory.shape={tuple(memory.shape)}"
        raise UserError(
            f"Layer '{layer.name}' was built {built_as} a `memory`, and every call must match. Use separate layers "
            f"for self-attention and cross-attention. Received: {received}"
        )
