"""Operations with a variant that bypasses oneDNN.

On x86, TensorFlow dispatches every softmax, transpose and batched matmul to oneDNN, which wakes its thread pool
regardless of the tensor size. In a decoding step that overhead exceeds the computation, so under
`TraceMode.DECODING_STEP` these functions emit equivalent operations that oneDNN does not rewrite.
"""

import keras
import numpy as np
from keras import ops

from keras_align.backend.trace_mode import TraceMode, is_mode_active
from keras_align.types import Tensor


def softmax(scores: Tensor) -> Tensor:
    """Returns the softmax of `scores` over the last axis."""
    # Keras warns about a softmax over an axis of size 1, which is valid for a one-token sequence.
    if scores.shape[-1] == 1 or _should_bypass_onednn():
        return ops.exp(ops.log_softmax(scores))
    return ops.softmax(scores)


def matmul_transposed(queries: Tensor, keys: Tensor) -> Tensor:
    """Returns `queries · keysᵀ`: (..., T, D) and (..., S, D) -> (..., T, S)."""
    if keras.backend.backend() != "tensorflow":
        return ops.matmul(queries, ops.swapaxes(keys, -1, -2))
    # TensorFlow does not always fold an explicit transpose into the matmul.
    return _tensorflow_matmul(queries, keys, transpose_right=True)


def batched_matmul(left: Tensor, right: Tensor) -> Tensor:
    """Returns `left · right`: (..., T, S) and (..., S, D) -> (..., T, D)."""
    if _should_bypass_onednn():
        return _tensorflow_matmul(left, right, transpose_right=False)
    return ops.matmul(left, right)


def swap_middle_axes(x: Tensor) -> Tensor:
    """Transposes axes 1 and 2 of the rank-4 tensor `x`."""
    _, outer_size, inner_size, width = x.shape
    if not _should_bypass_onednn() or None in (outer_size, inner_size):
        return ops.transpose(x, (0, 2, 1, 3))
    import tensorflow as tf

    merged_size = outer_size * inner_size
    indices = np.arange(merged_size, dtype=np.int32).reshape(outer_size, inner_size).T
    return tf.gather(tf.reshape(x, (-1, merged_size, width)), indices, axis=1)


def _tensorflow_matmul(left: Tensor, right: Tensor, transpose_right: bool) -> Tensor:
    import tensorflow as tf

    if _should_bypass_onednn() and len(left.shape) > 2 and left.dtype == right.dtype == tf.float32:
        return tf.raw_ops.BatchMatMulV3(x=left, y=right, Tout=tf.float32, adj_y=transpose_right)
    return tf.matmul(left, right, transpose_b=transpose_right)


def _should_bypass_onednn() -> bool:
    is_step = is_mode_active(TraceMode.DECODING_STEP) and not is_mode_active(TraceMode.CONVERSION)
    return is_step and keras.backend.backend() == "tensorflow"
