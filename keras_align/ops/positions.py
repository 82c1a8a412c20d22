"""Position encodings that act inside attention. A distance is a key's position minus its query's."""

import numpy as np
from keras import ops

from keras_align.backend.trace_mode import TraceMode, is_mode_active
from keras_align.types import Tensor

_ALIBI_MAX_EXPONENT = 8
_BUCKET_TOLERANCE = 1e-9  # keeps a distance on a bucket boundary from being rounded down


def apply_rotary_encoding(tensors: list[Tensor], positions: Tensor, max_wavelength: float) -> list[Tensor]:
    """Rotates each channel pair (i, i + d/2) by the angle `position·max_wavelength^(−2i/d)`.

    (Su et al., 2021, "RoFormer".)

    Args:
        tensors: The queries and the keys, each (..., T, d) with an even d.
        positions: Shape (T,), or a scalar that applies to every row.
        max_wavelength: The base of the frequencies.

    Returns:
        The rotated `tensors`.
    """
    width = tensors[0].shape[-1]
    frequencies = float(max_wavelength) ** -(np.arange(0, width, 2) / width)
    # In float32, because half precision merges adjacent positions.
    position_column = ops.reshape(ops.cast(positions, "float32"), (-1, 1))
    angles = position_column * ops.convert_to_tensor(np.tile(frequencies, 2).astype("float32"))
    signs = ops.convert_to_tensor(np.repeat([-1, 1], width // 2).astype("float32"))
    cosines = ops.cast(ops.cos(angles), tensors[0].dtype)
    signed_sines = ops.cast(ops.sin(angles) * signs, tensors[0].dtype)
    return [x * cosines + _swap_halves(x) * signed_sines for x in tensors]


def compute_alibi_bias(distances: Tensor, head_count: int) -> Tensor:
    """Returns the float32 bias (H, N) `−slope_h·|distance|` of `distances` (N,). (Press et al., 2022.)"""
    negative_slopes = ops.convert_to_tensor(-compute_alibi_slopes(head_count).astype("float32")[:, None])
    return negative_slopes * ops.abs(ops.cast(distances, "float32"))


def compute_alibi_slopes(head_count: int) -> np.ndarray:
    """Returns the slopes `2^(−8h/n)` of the first n heads, n a power of two, and then those at h − ½."""
    power_of_two = 1 << (int(head_count).bit_length() - 1)
    steps = np.concatenate([np.arange(power_of_two) + 1.0, np.arange(head_count - power_of_two) + 0.5])
    return np.exp2(-_ALIBI_MAX_EXPONENT * steps / power_of_two)


def compute_relative_buckets(distances: Tensor, bucket_count: int, max_distance: int, bidirectional: bool) -> Tensor:
    """Returns T5's bucket of each of the int32 `distances`. (Raffel et al., 2020, section 2.1.)

    Args:
        distances: Any shape.
        bucket_count: The number of buckets. Half hold one distance each, and the others grow logarithmically.
        max_distance: All larger distances share the last bucket.
        bidirectional: Whether positive distances get half of the buckets. Otherwise they count as 0.

    Returns:
        The int32 bucket indices, with the shape of `distances`.
    """
    # A lookup table, because runtimes round the logarithm differently at bucket boundaries.
    table_distances = np.arange(-max_distance, max_distance + 1)
    side_count = bucket_count // 2 if bidirectional else bucket_count
    magnitudes = np.abs(table_distances) if bidirectional else np.maximum(-table_distances, 0)
    exact_count = side_count // 2
    log_fractions = np.log(np.maximum(magnitudes, 1) / exact_count) / np.log(max_distance / exact_count)
    log_buckets = exact_count + np.floor(log_fractions * (side_count - exact_count) + _BUCKET_TOLERANCE)
    buckets = np.where(magnitudes < exact_count, magnitudes, np.minimum(log_buckets, side_count - 1))
    if bidirectional:
        buckets = buckets + side_count * (table_distances > 0)
    table_indices = ops.minimum(ops.maximum(distances + max_distance, 0), 2 * max_distance)
    return ops.take(ops.convert_to_tensor(buckets.astype("int32")), table_indices, axis=0)


def _swap_halves(x: Tensor) -> Tensor:
    if is_mode_active(TraceMode.DELEGATE):  # LiteRT's GPU delegate computes the split below incorrectly
        return ops.matmul(x, np.roll(np.eye(x.shape[-1], dtype="float32"), x.shape[-1] // 2, axis=1))
    first_half, second_half = ops.split(x, 2, axis=len(x.shape) - 1)
    return ops.concatenate([second_half, first_half], axis=-1)
