"""Draws the next token with `temperature`, `top_k` and `top_p`, from given uniform random numbers."""

import math

from keras import ops

from keras_align.backend.indexing import create_range, gather, gather_columns
from keras_align.backend.inference import run_static_shape_loop
from keras_align.generation.options import SearchOptions
from keras_align.types import Nest, Tensor

# A token is drawn in two stages, a block and then a column in it. Short cumulative sums are faster than one over the
# vocabulary, and their smaller rounding errors seldom make two runtimes draw different tokens.
_BLOCK_SIZE = 128
_MAX_INVERSE_TEMPERATURE = 1e20  # keeps scaled log-probabilities finite
_MIN_TOKEN_PROBABILITY = 1e-6  # of the most probable token, in a vocabulary of up to a million
_MAX_FAILURE_PROBABILITY = 1e-9  # that the last round of rejection sampling ends outside the nucleus


def count_draws(options: SearchOptions) -> int:
    """Returns N, the number of uniform random numbers that one step needs."""
    return 1 if options.top_k else 2 * _count_rounds(options)


def sample_sorted_columns(log_probs: Tensor, uniforms: Tensor, options: SearchOptions) -> Tensor:
    """Draws a column (R, 1) of `log_probs` (R, k), which is in descending order. `uniforms` is (R, N)."""
    weights = _compute_weights(log_probs, options)
    if options.top_p is not None and options.top_p < 1:
        preceding_mass = ops.cumsum(weights, axis=1) - weights
        weights = _keep_where(preceding_mass <= _compute_nucleus_mass(weights, options.top_p), weights)
    return _draw_column(weights, uniforms)


def sample_columns(log_probs: Tensor, uniforms: Tensor, options: SearchOptions) -> Tensor:
    """Draws a column (R, 1) of `log_probs` (R, V). `uniforms` is (R, N).

    `top_p` needs no sort. A drawn token is in the nucleus if the more probable tokens have less mass than `top_p`;
    otherwise the next round draws among those. Each round's distribution is proportional to the model's on the whole
    nucleus, so the result is exact. Tokens of equal probability are all inside the nucleus, or all outside.
    """
    blocks = _split_into_blocks(_compute_weights(log_probs, options))
    block_sums = ops.sum(blocks, axis=2)
    threshold = ops.zeros_like(uniforms[:, :1])
    if options.top_p is None or options.top_p == 1:
        column, _ = _draw_from_blocks(blocks, block_sums, threshold, uniforms)
        return column
    nucleus_mass = _compute_nucleus_mass(block_sums, options.top_p)

    def is_rejected(block_sums: Tensor) -> Tensor:
        return ops.sum(block_sums, axis=1, keepdims=True) > nucleus_mass

    def needs_round(round_index: Tensor, column: Tensor, threshold: Tensor, block_sums: Tensor) -> Tensor:
        is_any_rejected = ops.max(ops.cast(is_rejected(block_sums), "float32")) > 0
        return ops.logical_and(is_any_rejected, round_index < _count_rounds(options))

    def draw_again(round_index: Tensor, column: Tensor, threshold: Tensor, block_sums: Tensor) -> Nest:
        round_uniforms = gather(uniforms, 2 * round_index + create_range(2), axis=1)
        new_column, weight = _draw_from_blocks(blocks, block_sums, threshold, round_uniforms)
        column = ops.where(is_rejected(block_sums), new_column, column)
        threshold = ops.where(is_rejected(block_sums), weight, threshold)
        return round_index + 1, column, threshold, sum_blocks_above(threshold)

    def sum_blocks_above(threshold: Tensor) -> Tensor:
        return ops.sum(_keep_where(blocks > ops.expand_dims(threshold, 2), blocks), axis=2)

    column, threshold = _draw_from_blocks(blocks, block_sums, threshold, uniforms)
    variables = (ops.ones((), "int32"), column, threshold, sum_blocks_above(threshold))
    _, column, _, _ = run_static_shape_loop(needs_round, draw_again, variables)
    return column


def _count_rounds(options: SearchOptions) -> int:
    """Each rejection keeps at most a uniform fraction of the mass, so a Poisson variable bounds their number."""
    mean = -math.log(max(options.top_p or 1, _MIN_TOKEN_PROBABILITY))
    round_count = 0
    failure_probability = 1.0
    while failure_probability > _MAX_FAILURE_PROBABILITY:
        failure_probability -= math.exp(-mean) * mean**round_count / math.factorial(round_count)
        round_count += 1
    return round_count


def _compute_weights(log_probs: Tensor, options: SearchOptions) -> Tensor:
    """Returns unnormalized probabilities, of which each row's largest is 1."""
    logits = log_probs - ops.max(log_probs, axis=1, keepdims=True)
    if options.temperature not in (None, 1):
        logits = logits * min(1 / options.temperature, _MAX_INVERSE_TEMPERATURE)
    return ops.exp(logits)


def _compute_nucleus_mass(weights: Tensor, top_p: float) -> Tensor:
    return ops.sum(weights, axis=1, keepdims=True) * top_p


def _split_into_blocks(weights: Tensor) -> Tensor:
    """Pads `weights` (R, V) with zeros, and reshapes it to (R, blocks, `_BLOCK_SIZE`)."""
    row_count, column_count = ops.shape(weights)
    block_count = (column_count + _BLOCK_SIZE - 1) // _BLOCK_SIZE
    if not isinstance(column_count, int):
        block_count = column_count // _BLOCK_SIZE + 1  # so that the padding is never empty
    if not isinstance(column_count, int) or column_count % _BLOCK_SIZE:
        padding = ops.zeros((row_count, block_count * _BLOCK_SIZE - column_count), "float32")
        weights = ops.concatenate([weights, padding], axis=1)
    return ops.reshape(weights, (row_count, block_count, _BLOCK_SIZE))


def _draw_from_blocks(blocks: Tensor, block_sums: Tensor, threshold: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """Draws among the weights above `threshold`, which sum to `block_sums`. Returns the column and its weight."""
    block_index = _draw_column(block_sums, uniforms[:, :1])
    weights = ops.reshape(gather_columns(blocks, block_index), (-1, _BLOCK_SIZE))
    offset = _draw_column(_keep_where(weights > threshold, weights), uniforms[:, 1:2])
    return block_index * _BLOCK_SIZE + offset, gather_columns(weights, offset)


def _draw_column(weights: Tensor, uniform: Tensor) -> Tensor:
    """Inverts the cumulative distribution of `weights` (R, C). No rounding error selects a column of weight 0."""
    target = uniform * ops.sum(weights, axis=1, keepdims=True)
    starts_before_target = ops.logical_and(ops.cumsum(weights, axis=1) - weights <= target, weights > 0)
    columns = ops.cast(starts_before_target, "float32") * ops.cast(create_range(ops.shape(weights)[1]), "float32")
    return ops.cast(ops.max(columns, axis=1, keepdims=True), "int32")


def _keep_where(condition: Tensor, weights: Tensor) -> Tensor:
    return weights * ops.cast(condition, "float32")
