"""Padding any batch to one of a few shapes, since XLA compiles once per shape."""

from collections.abc import Mapping

import numpy as np

from keras_align.errors import UserError
from keras_align.runtime.batching import pad_to_shape
from keras_align.types import Arrays, RunFunction, Shape

BATCH_BUCKETS = (1, 8, 64)
JAX_BATCH_BUCKETS = (1, 8, 32, 128)  # less padding, since JAX has no dynamic search to use instead
MIN_LENGTH_BUCKET = 16  # each further bucket is twice as long


def pad_to_bucket(array: np.ndarray, padding_value: int, max_length: int | None = None) -> np.ndarray:
    """Pads axis 1 to the next length bucket, but not beyond `max_length`, the encoder's limit if it has one."""
    row_count, length, *feature_shape = array.shape
    bucket = max(MIN_LENGTH_BUCKET, 1 << (length - 1).bit_length())
    padded_length = max(min(bucket, max_length or bucket), length)
    return pad_to_shape(array, (row_count, padded_length, *feature_shape), padding_value)


def trim_outputs(outputs: Arrays, lengths: Mapping[int, int], report_shapes: Mapping[str, Shape]) -> Arrays:
    """Removes the steps after the longest result, and the source positions that `pad_to_bucket` added.

    Args:
        outputs: The outputs of the static search, each (B, N, ...).
        lengths: Maps the padded length of an input to its original length.
        report_shapes: The symbolic shape (B, ...) of each output that the encoder reports.
    """
    step_count = outputs["lengths"].max()
    trimmed_outputs = {}
    for name, array in outputs.items():
        sizes = list(array.shape)
        if name in report_shapes:
            source_axes = [axis + 1 for axis, size in enumerate(report_shapes[name]) if axis and size is None]
        else:
            source_axes = [3] if name == "alignment" else []
            sizes[2:3] = [step_count] if array.ndim > 2 else []
        for axis in source_axes:
            sizes[axis] = lengths.get(sizes[axis], sizes[axis])
        trimmed_outputs[name] = array[tuple(map(slice, sizes))]
    return trimmed_outputs


def run_in_batch_buckets(
    search: RunFunction, inputs: Mapping[str, np.ndarray], batch_sizes: tuple[int, ...] = BATCH_BUCKETS
) -> Arrays:
    """Runs `search`, whose output shapes are static, on any number of rows, using only the ascending `batch_sizes`."""
    row_count = len(next(iter(inputs.values())))
    if not row_count:
        raise UserError("The batch is empty.")
    chunks = []
    for start in range(0, row_count, batch_sizes[-1]):
        chunk_size = min(row_count - start, batch_sizes[-1])
        batch_size = next(size for size in batch_sizes if size >= chunk_size)
        # Copies of the last row fill the batch: they are valid input, and finish at the same step.
        row_indices = start + np.minimum(np.arange(batch_size), chunk_size - 1)
        outputs = search({name: array[row_indices] for name, array in inputs.items()})
        chunks.append({name: array[:chunk_size] for name, array in outputs.items()})
    return {name: np.concatenate([chunk[name] for chunk in chunks]) for name in chunks[0]}
