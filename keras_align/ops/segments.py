"""Sums over the rows that share an index, as in message passing."""

from keras import ops

from keras_align.backend.trace_mode import TraceMode, is_mode_active
from keras_align.types import Tensor


def sum_rows_by_index(x: Tensor, indices: Tensor, row_count: Tensor) -> Tensor:
    """Returns (`row_count`, D), whose row i is the sum of the rows of `x` (E, D) at which `indices` (E,) is i."""
    if is_mode_active(TraceMode.CONVERSION):
        # `ka.export` converts a scatter to one operator, and a segment sum to a sort and several gathers.
        return ops.scatter(ops.expand_dims(indices, 1), x, (row_count, x.shape[1]))
    # Keras's own ONNX export converts a scatter without adding the rows that share an index.
    return ops.segment_sum(x, indices, row_count)
