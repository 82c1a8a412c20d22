"""Attention in memory linear in T and S: one tile of scores at a time, recomputed in the backward pass.

(Dao et al., 2022, "FlashAttention".) Elementwise passes over a tile cost as much as its matmuls, so terms that depend
only on the query or only on the key are added by the matmul, as extra columns of its operands.
"""

from keras import ops

from keras_align.backend.blocks import (
    apply_if_needed,
    gather_blocks,
    get_sizes,
    has_accelerator,
    loop_over_range,
    scatter_blocks,
)
from keras_align.backend.kernels import Kernel, NamedTensors, Tensors, call_kernel
from keras_align.backend.onednn import matmul_transposed
from keras_align.backend.random import derive_seed, sample_keep_mask
from keras_align.ops.attention_masks import AttentionMasks
from keras_align.ops.attention_tiles import (
    UNLIMITED_REACH,
    TiledMask,
    TileOptions,
    Tiling,
    expand_diagonals,
    is_unlimited,
    sum_diagonals,
)
from keras_align.ops.masking import LARGE_NEGATIVE
from keras_align.types import Tensor

# On a CPU, TensorFlow synchronizes its threads once per matrix, so one large matrix is faster than many small ones.
MAX_BLOCK_SIZE = 1024
# Smaller blocks skip more of what a causal mask or a window excludes.
_MAX_CAUSAL_BLOCK_SIZE = 512
_MIN_WINDOW_BLOCK_SIZE = 128
CPU_TILE_ELEMENTS = 2**20  # a few tiles fit in the cache
_ACCELERATOR_TILE_ELEMENTS = 2**24  # amortizes the kernel launches
# The initial running maximum. Being far above the masked scores, it gives them weight zero even in a fully masked row.
_MIN_SCORE = LARGE_NEGATIVE / 10


def compute_blockwise_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    masks: AttentionMasks,
    distance_bias: Tensor | None,
    scale: float,
    dropout_rate: float = 0.0,
    dropout_seed: Tensor | None = None,
) -> Tensor:
    """Computes the output of `compute_attention`, in float32 internally. It does not apply `masks.query_mask`.

    Args:
        queries: Shape (B, H, T, D).
        keys: Shape (B, H, S, D).
        values: Shape (B, H, S, Dv).
        masks: Which keys each query attends to.
        distance_bias: Shape (H, T + S - 1), or `None`.
        scale: The factor of the dot products.
        dropout_rate: The dropout rate of the weights.
        dropout_seed: The seed of that dropout, or `None` for no dropout.

    Returns:
        The output (B, H, T, Dv), in the dtype of `queries`.
    """
    operands = {"queries": queries, "keys": keys, "values": values, "distance_bias": distance_bias}
    inputs = {name: ops.cast(x, "float32") for name, x in operands.items() if x is not None}
    inputs["queries"] = inputs["queries"] * scale
    # With a key mask in every call, TensorFlow traces the kernel only once.
    constants = {"key_mask": ops.ones((1, 1), "bool") if masks.key_mask is None else ops.cast(masks.key_mask, "bool")}
    if masks.attention_mask is not None:
        constants["attention_mask"] = ops.cast(masks.attention_mask, "bool")
    if dropout_seed is not None:
        constants["seed"] = dropout_seed
    reach = min(int(masks.sliding_window) - 1, UNLIMITED_REACH) if masks.sliding_window else UNLIMITED_REACH
    options = TileOptions(
        reach,
        0 if masks.is_causal else reach,
        0.0 if dropout_seed is None else float(dropout_rate),
        _choose_block_size(masks),
        _ACCELERATOR_TILE_ELEMENTS if has_accelerator() else CPU_TILE_ELEMENTS,
    )
    output, _ = call_kernel(
        Kernel(_compute_outputs, _compute_gradients, _create_zero_outputs), options, inputs, constants
    )
    return ops.cast(output, queries.dtype)


def _choose_block_size(masks: AttentionMasks) -> int:
    limits = [MAX_BLOCK_SIZE]
    if masks.is_causal or masks.sliding_window:
        limits.append(_MAX_CAUSAL_BLOCK_SIZE)
    if masks.sliding_window:
        limits.append(max(int(masks.sliding_window), _MIN_WINDOW_BLOCK_SIZE))
    return min(limits)


class _TileTerms:
    """Computes the terms of a tile that depend on both the query and the key.

    A tile is addressed by `(group, query_block, key_block)`. If `is_transposed`, its rows are keys.
    """

    def __init__(self, tiling: Tiling, inputs: NamedTensors, constants: NamedTensors, is_transposed: bool) -> None:
        self._tiling = tiling
        self._is_transposed = is_transposed
        self._bias = inputs.get("distance_bias")
        self._seed = constants.get("seed")
        mask = constants.get("attention_mask")
        self._mask = None if mask is None else TiledMask(tiling, mask, is_transposed)
        block_sizes = (tiling.queries.size, tiling.keys.size)
        self._tile_shape = block_sizes[::-1] if is_transposed else block_sizes
        if self._bias is not None:
            offsets = ops.expand_dims(ops.arange(sum(block_sizes), dtype="int32"), 0) - (self._tile_shape[0] - 1)
            self._diagonal_offsets = -offsets if is_transposed else offsets

    def apply_to_scores(self, scores: Tensor, group: Tensor, query_block: Tensor, key_block: Tensor) -> Tensor:
        """Adds the distance bias, and `LARGE_NEGATIVE` at the masked pairs."""
        # The terms are subtracted, because oneDNN would fuse an addition into a much slower matmul.
        scores = self._apply_band(scores, self._get_corner_distance(query_block, key_block))
        if self._bias is not None:
            indices = self._get_bias_indices(group, query_block, key_block)
            scores = scores - expand_diagonals(
                -gather_blocks(ops.reshape(self._bias, (-1,)), indices), *self._tile_shape
            )
        if self._mask is not None:
            mask = self._mask.get_tile(self._tiling.get_head_indices(group), query_block, key_block)
            scores = scores - (ops.cast(mask, "float32") - 1.0) * LARGE_NEGATIVE
        return scores

    def apply_dropout(self, weights: Tensor, group: Tensor, query_block: Tensor, key_block: Tensor) -> Tensor:
        """Drops the same weights in the forward and the backward pass. It does not rescale the others."""
        if self._seed is None:
            return weights
        tiling = self._tiling
        seed = derive_seed(self._seed, (group * tiling.queries.count + query_block) * tiling.keys.count + key_block)
        shape = (tiling.heads.size, tiling.queries.size, tiling.keys.size)
        keep_mask = sample_keep_mask(shape, tiling.options.dropout_rate, seed)
        return weights * ops.cast(ops.swapaxes(keep_mask, 1, 2) if self._is_transposed else keep_mask, "float32")

    def compute_bias_gradient(
        self, score_gradients: Tensor, group: Tensor, query_block: Tensor, key_block: Tensor
    ) -> Tensor:
        """Returns one tile's contribution to the gradient of the distance bias."""
        indices = ops.reshape(self._get_bias_indices(group, query_block, key_block), (-1,))
        diagonal_sums = ops.reshape(sum_diagonals(score_gradients, *self._tile_shape), (-1,))
        num_heads, distance_count = get_sizes(self._bias)
        gradient = ops.segment_sum(diagonal_sums, indices, num_segments=num_heads * distance_count)
        return ops.reshape(gradient, (num_heads, distance_count))

    def _apply_band(self, scores: Tensor, corner_distance: Tensor) -> Tensor:
        """Masks the pairs that a causal mask or a window excludes. Only the tiles on the band's edges have any."""
        tiling = self._tiling
        if is_unlimited(tiling.options.reach_before) and is_unlimited(tiling.options.reach_after):
            return scores
        min_offset = -tiling.options.reach_before - corner_distance
        max_offset = tiling.options.reach_after - corner_distance

        def mask_scores(scores: Tensor) -> Tensor:
            query_offsets = ops.expand_dims(
                ops.arange(tiling.queries.size, dtype="int32"), int(not self._is_transposed)
            )
            key_offsets = ops.expand_dims(ops.arange(tiling.keys.size, dtype="int32"), int(self._is_transposed))
            is_excluded = (key_offsets < query_offsets + min_offset) | (key_offsets > query_offsets + max_offset)
            return scores - ops.cast(is_excluded, "float32") * -LARGE_NEGATIVE

        is_on_edge = (min_offset > 1 - tiling.queries.size) | (max_offset < tiling.keys.size - 1)
        return apply_if_needed(is_on_edge, mask_scores, scores)

    def _get_corner_distance(self, query_block: Tensor, key_block: Tensor) -> Tensor:
        """Returns s - t for the first query and the first key of a tile."""
        return key_block * self._tiling.keys.size - query_block * self._tiling.queries.size

    def _get_bias_indices(self, group: Tensor, query_block: Tensor, key_block: Tensor) -> Tensor:
        """Returns the index into the flattened bias for each head and diagonal. Those of padding are clipped."""
        distance_count = get_sizes(self._bias)[1]
        indices = (
            self._diagonal_offsets + self._get_corner_distance(query_block, key_block) + self._tiling.queries.length - 1
        )
        heads = self._tiling.get_head_indices(group) % self._tiling.num_heads
        return ops.expand_dims(heads * distance_count, 1) + ops.minimum(ops.maximum(indices, 0), distance_count - 1)


def _compute_outputs(options: TileOptions, inputs: NamedTensors, constants: NamedTensors) -> Tensors:
    """Returns the output (B, H, T, Dv) and the log-sum-exp (B, H, T, 1) of each query's scores."""
    tiling = Tiling(options, inputs["queries"], inputs["keys"])
    terms = _TileTerms(tiling, inputs, constants, is_transposed=False)
    query_blocks = tiling.split_blocks(inputs["queries"], tiling.queries)
    query_blocks = _append_columns(query_blocks, ops.ones_like(query_blocks[..., :1]))
    key_blocks = tiling.split_blocks(inputs["keys"], tiling.keys)
    key_blocks = _append_columns(key_blocks, _compute_key_bias(tiling, inputs, constants))
    value_blocks = tiling.split_blocks(inputs["values"], tiling.keys)
    value_width = get_sizes(value_blocks)[2]
    row_shape = (tiling.heads.size, tiling.queries.size)

    def attend_query_block(index: Tensor, results: Tensors) -> Tensors:
        group = index // tiling.queries.count
        query_block = index % tiling.queries.count
        head_indices = tiling.get_head_indices(group)
        query_indices = head_indices * tiling.queries.count + query_block
        queries = gather_blocks(query_blocks, query_indices)

        def add_key_block(key_block: Tensor, state: Tensors) -> Tensors:
            previous_max, weight_sum, value_sum = state
            key_indices = head_indices * tiling.keys.count + key_block
            scores = matmul_transposed(queries, gather_blocks(key_blocks, key_indices))
            scores = terms.apply_to_scores(scores, group, query_block, key_block)
            running_max = ops.maximum(previous_max, ops.max(scores, axis=2, keepdims=True))
            weights = ops.exp(scores - running_max)
            kept_weights = terms.apply_dropout(weights, group, query_block, key_block)
            correction = ops.exp(previous_max - running_max)
            weight_sum = weight_sum * correction + ops.sum(weights, axis=2, keepdims=True)
            value_sum = _accumulate(value_sum * correction, kept_weights, gather_blocks(value_blocks, key_indices))
            return running_max, weight_sum, value_sum

        zeros = ops.zeros((*row_shape, 1), "float32")
        state = (zeros + _MIN_SCORE, zeros, ops.zeros((*row_shape, value_width), "float32"))
        max_score, weight_sum, value_sum = loop_over_range(*tiling.get_key_range(query_block), add_key_block, state)
        weight_sum = ops.maximum(weight_sum, 1.0)  # the maximum's weight is 1, so this changes only fully masked rows
        block_results = (value_sum / (weight_sum * (1 - options.dropout_rate)), max_score + ops.log(weight_sum))
        return tuple(scatter_blocks(x, query_indices, block) for x, block in zip(results, block_results, strict=True))

    results = tuple(ops.zeros((*get_sizes(query_blocks)[:2], width), "float32") for width in (value_width, 1))
    results = loop_over_range(0, tiling.nonempty_group_count * tiling.queries.count, attend_query_block, results)
    return tuple(tiling.merge_blocks(blocks, tiling.queries) for blocks in results)


def _compute_gradients(
    options: TileOptions, inputs: NamedTensors, constants: NamedTensors, outputs: Tensors, output_gradients: Tensors
) -> NamedTensors:
    """Returns the gradients of `inputs`.

    The tiles are transposed, since TensorFlow's CPU kernel for `tileᵀ·x` is three times slower than that for `tile·x`.
    """
    tiling = Tiling(options, inputs["queries"], inputs["keys"])
    terms = _TileTerms(tiling, inputs, constants, is_transposed=True)
    output, log_sum = outputs
    upstream, log_sum_upstream = output_gradients
    # The weights are `exp(scores - shift) · normalizer`. An integer shift stays exact in a GPU's TF32 matmul.
    shift = ops.stop_gradient(ops.floor(log_sum))
    normalizer = ops.exp(shift - log_sum)
    baseline = (ops.sum(upstream * output, axis=3, keepdims=True) - log_sum_upstream) * normalizer
    upstream_blocks = tiling.split_blocks(upstream * (normalizer / (1 - options.dropout_rate)), tiling.queries)
    baseline_blocks = tiling.split_blocks(baseline, tiling.queries)
    shift_blocks = tiling.split_blocks(-shift, tiling.queries, LARGE_NEGATIVE)
    query_blocks = tiling.split_blocks(inputs["queries"], tiling.queries)
    key_blocks = tiling.split_blocks(inputs["keys"], tiling.keys)
    value_blocks = tiling.split_blocks(inputs["values"], tiling.keys)
    key_bias_blocks = _compute_key_bias(tiling, inputs, constants)
    extended_query_blocks = _append_columns(query_blocks, ops.ones_like(shift_blocks), shift_blocks)
    extended_upstream_blocks = _append_columns(upstream_blocks, -baseline_blocks)

    def differentiate_key_block(index: Tensor, gradients: NamedTensors) -> NamedTensors:
        group = index // tiling.keys.count
        key_block = index % tiling.keys.count
        head_indices = tiling.get_head_indices(group)
        key_indices = head_indices * tiling.keys.count + key_block
        keys = gather_blocks(key_blocks, key_indices)
        values = gather_blocks(value_blocks, key_indices)
        key_bias = gather_blocks(key_bias_blocks, key_indices)
        ones = ops.ones_like(key_bias)
        extended_keys = _append_columns(keys, key_bias, ones)
        extended_values = _append_columns(values, ones)
        transposed_keys = ops.swapaxes(keys, 1, 2)

        def add_query_block(query_block: Tensor, sums: NamedTensors) -> NamedTensors:
            tile = (group, query_block, key_block)
            query_indices = head_indices * tiling.queries.count + query_block

            def read(blocks: Tensor) -> Tensor:
                return gather_blocks(blocks, query_indices)

            scores = terms.apply_to_scores(matmul_transposed(extended_keys, read(extended_query_blocks)), *tile)
            weights = ops.exp(scores)
            kept_weights = terms.apply_dropout(weights, *tile)
            upstream_block = read(upstream_blocks)
            if options.dropout_rate:
                baseline_term = weights * ops.swapaxes(read(baseline_blocks), 1, 2)
                score_gradients = matmul_transposed(values, upstream_block) * kept_weights - baseline_term
            else:
                score_gradients = matmul_transposed(extended_values, read(extended_upstream_blocks)) * weights
            query_sum = _accumulate(read(sums["queries"]), transposed_keys, score_gradients)
            next_sums = {
                "queries": scatter_blocks(sums["queries"], query_indices, query_sum),
                "keys": _accumulate(sums["keys"], score_gradients, read(query_blocks)),
                "values": _accumulate(sums["values"], kept_weights, upstream_block),
            }
            if "distance_bias" in sums:
                next_sums["distance_bias"] = sums["distance_bias"] + terms.compute_bias_gradient(score_gradients, *tile)
            return next_sums

        sums = gradients | {"keys": ops.zeros_like(keys), "values": ops.zeros_like(values)}
        sums = loop_over_range(*tiling.get_query_range(key_block), add_query_block, sums)
        return sums | {name: scatter_blocks(gradients[name], key_indices, sums[name]) for name in ("keys", "values")}

    block_count, block_size, width = get_sizes(query_blocks)
    gradients = {
        "queries": ops.zeros((block_count, width, block_size), "float32"),  # transposed
        "keys": ops.zeros_like(key_blocks),
        "values": ops.zeros_like(value_blocks),
    }
    if "distance_bias" in inputs:
        gradients["distance_bias"] = ops.zeros_like(inputs["distance_bias"])
    gradients = loop_over_range(0, tiling.nonempty_group_count * tiling.keys.count, differentiate_key_block, gradients)
    return gradients | {
        "queries": tiling.merge_blocks(ops.swapaxes(gradients["queries"], 1, 2), tiling.queries),
        "keys": tiling.merge_blocks(gradients["keys"], tiling.keys),
        "values": tiling.merge_blocks(gradients["values"], tiling.keys),
    }


def _create_zero_outputs(inputs: NamedTensors) -> Tensors:
    row_shape = get_sizes(inputs["queries"])[:3]
    return tuple(ops.zeros((*row_shape, width), "float32") for width in (get_sizes(inputs["values"])[3], 1))


def _compute_key_bias(tiling: Tiling, inputs: NamedTensors, constants: NamedTensors) -> Tensor:
    """Returns blocks of one column, which is `LARGE_NEGATIVE` at masked and at padded keys, and zero elsewhere."""
    bias = (1.0 - ops.cast(constants["key_mask"], "float32")) * LARGE_NEGATIVE
    bias = ops.broadcast_to(ops.expand_dims(ops.expand_dims(bias, 1), 3), (*get_sizes(inputs["keys"])[:3], 1))
    return tiling.split_blocks(bias, tiling.keys, LARGE_NEGATIVE)


def _append_columns(*blocks: Tensor) -> Tensor:
    return ops.concatenate(blocks, axis=2)


def _accumulate(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    return total + ops.matmul(left, right)
