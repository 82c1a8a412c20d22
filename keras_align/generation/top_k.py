"""An exact top-k that is faster than the runtimes' kernels on a large vocabulary."""

from collections.abc import Collection

import numpy as np
from keras import ops

from keras_align.backend.indexing import create_range, gather
from keras_align.ops.masking import LARGE_NEGATIVE
from keras_align.types import Tensor

_BLOCK_SIZES = sorted(range(16, 257), key=lambda size: abs(size - 48))  # in order of preference


def top_k(scores: Tensor, k: int, row_count: Tensor, suppressed_ids: Collection[int] = ()) -> tuple[Tensor, Tensor]:
    """Finds the `k` largest values in each row.

    They lie within the `k` blocks that have the largest maxima, and a maximum is vectorized where a heap is not.

    Args:
        scores: (R, V).
        k: The number of values per row.
        row_count: R. It is an argument so that what depends on it can be hoisted out of the search's loop.
        suppressed_ids: Columns that rank last.

    Returns:
        The values and their column indices, both (R, k).
    """
    column_count = scores.shape[-1]
    penalty = np.isin(np.arange(column_count), list(suppressed_ids)) * np.float32(LARGE_NEGATIVE)
    block_size = next(
        (size for size in _BLOCK_SIZES if column_count % size == 0 and 4 * k * size <= column_count), None
    )
    if block_size is None:
        return ops.top_k(ops.add(scores, penalty[None]), k)
    blocks_per_row = column_count // block_size
    # A block's maximum may be in a suppressed column. One extra block for each costs less than masking all scores.
    selected_count = k + len({token_id // block_size for token_id in suppressed_ids})
    blocks = ops.reshape(scores, [-1, block_size])
    row_indices = ops.expand_dims(create_range(row_count), 1)
    block_maxima = ops.reshape(ops.max(blocks, axis=1), [-1, blocks_per_row])
    _, block_indices = ops.top_k(block_maxima, selected_count)
    selected_scores = gather(blocks, block_indices + row_indices * blocks_per_row)
    selected_scores += gather(penalty.reshape(-1, block_size), block_indices)
    values, flat_indices = ops.top_k(ops.reshape(selected_scores, [-1, selected_count * block_size]), k)
    block_ranks = flat_indices // block_size
    source_blocks = gather(ops.reshape(block_indices, [-1]), block_ranks + row_indices * selected_count)
    return values, (source_blocks - block_ranks) * block_size + flat_indices
