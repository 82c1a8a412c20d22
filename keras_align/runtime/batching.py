"""Grouping inputs into batches, and padding them."""

from collections.abc import Sequence

import numpy as np

MAX_BATCH_TOKENS = 4096  # for inference, padding included, so long sentences run in smaller batches


def group_by_length(
    lengths: Sequence[int], max_tokens: int = MAX_BATCH_TOKENS, max_rows: int | None = None
) -> list[list[int]]:
    """Groups items of similar length, longest first so that parallel workers finish together.

    Args:
        lengths: The token count of each item. Items of length 0 are in no batch.
        max_tokens: The limit on a batch's row count times its longest row. A longer item is a batch by itself.
        max_rows: The limit on a batch's row count.

    Returns:
        The indices into `lengths` of each batch.
    """
    indices = sorted((index for index, length in enumerate(lengths) if length), key=lambda index: -lengths[index])
    sorted_lengths = [lengths[index] for index in indices]
    return [indices[rows] for rows in split_sorted_lengths(sorted_lengths, max_tokens, max_rows)]


def split_sorted_lengths(
    lengths: Sequence[int] | np.ndarray, max_tokens: int, max_rows: int | None = None
) -> list[slice]:
    """Returns the slices that split positive `lengths`, in decreasing order, into batches as `group_by_length` does."""
    batches = []
    start = 0
    while start < len(lengths):
        row_count = max(1, min(max_rows or len(lengths), max_tokens // int(lengths[start])))
        batches.append(slice(start, start + row_count))
        start += row_count
    return batches


def pad_to_shape(array: np.ndarray, shape: Sequence[int], padding_value: float = 0) -> np.ndarray:
    """Returns `array` with `padding_value` appended along each axis, up to `shape`."""
    padded = np.full(shape, padding_value, array.dtype)
    padded[tuple(map(slice, array.shape))] = array
    return padded


def stack_padded(rows: Sequence[np.ndarray], padding_value: float = 0) -> np.ndarray:
    """Stacks arrays of equal rank and dtype, padding each axis to its largest size with `padding_value`."""
    row_shape = [max(sizes) for sizes in zip(*(row.shape for row in rows), strict=True)]
    batch = np.full((len(rows), *row_shape), padding_value, rows[0].dtype)
    for index, row in enumerate(rows):
        batch[index, ...][tuple(map(slice, row.shape))] = row
    return batch
