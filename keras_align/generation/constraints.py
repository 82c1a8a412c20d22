"""The tokens that `min_length` and `no_repeat_ngram_size` forbid at a step."""

import numpy as np
from keras import ops

from keras_align.backend.indexing import create_range, gather
from keras_align.generation.options import SearchOptions
from keras_align.ops.masking import LARGE_NEGATIVE
from keras_align.ops.segments import sum_rows_by_index
from keras_align.text import SpecialIds
from keras_align.types import Tensor


def compute_penalty(
    ids: Tensor, index: Tensor, vocabulary_size: int, special_ids: SpecialIds, options: SearchOptions
) -> Tensor | None:
    """Computes what the constraints add to the log-probabilities of the next token.

    Args:
        ids: Each beam's output so far, (R, steps). Positions from `index` on are ignored.
        index: The position of the next token, a scalar.
        vocabulary_size: V.
        special_ids: The padding, BOS and EOS ids.
        options: The search options.

    Returns:
        (R, V), or (1, V) for all rows: at most `LARGE_NEGATIVE` at a forbidden token, and else 0.
        `None` if nothing is constrained.
    """
    penalty = None
    if options.min_length > 1:
        eos_penalty = create_token_penalty(vocabulary_size, [special_ids.end])
        penalty = ops.multiply(ops.cast(index < options.min_length - 1, "float32"), eos_penalty)
    if options.no_repeat_ngram_size:
        ngram_penalty = _compute_ngram_penalty(
            ids, index, vocabulary_size, special_ids.pad, options.no_repeat_ngram_size
        )
        penalty = ngram_penalty if penalty is None else ngram_penalty + penalty
    return penalty


def create_token_penalty(vocabulary_size: int, token_ids: list[int]) -> np.ndarray:
    """Returns (1, V), with `LARGE_NEGATIVE` at `token_ids` and 0 elsewhere."""
    return np.isin(np.arange(vocabulary_size), token_ids)[None] * np.float32(LARGE_NEGATIVE)


def _compute_ngram_penalty(ids: Tensor, index: Tensor, vocabulary_size: int, pad_id: int, size: int) -> Tensor:
    """Forbids the last token of each earlier n-gram that starts with the latest `size - 1` tokens."""
    row_count, step_count = ops.shape(ids)
    # No output contains the padding id, so an n-gram that starts with it matches nothing. No tensor is then empty.
    padded_ids = ops.concatenate([ops.full((row_count, size), pad_id, "int32"), ids], axis=1)
    ngram_starts = ops.expand_dims(create_range(step_count + 1), 0)
    last_tokens = padded_ids[:, size - 1 :]
    is_forbidden = ops.cast(ngram_starts <= index, "float32")
    if size > 1:
        offsets = create_range(size - 1)
        prefixes = gather(padded_ids, ops.reshape(ngram_starts, (-1, 1)) + offsets, axis=1)
        latest_tokens = gather(padded_ids, ops.expand_dims(index + 1 + offsets, 0), axis=1)
        is_forbidden = is_forbidden * ops.min(ops.cast(ops.equal(prefixes, latest_tokens), "float32"), axis=2)
    else:
        is_forbidden = is_forbidden * ops.ones((row_count, 1), "float32")
    flat_indices = ops.reshape(last_tokens + ops.expand_dims(create_range(row_count) * vocabulary_size, 1), (-1,))
    flat_penalties = ops.reshape(is_forbidden * LARGE_NEGATIVE, (-1, 1))
    penalty = sum_rows_by_index(flat_penalties, flat_indices, row_count * vocabulary_size)
    return ops.reshape(penalty, (-1, vocabulary_size))
