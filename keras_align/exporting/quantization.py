"""The rules of weight quantization that ONNX and LiteRT share."""

import numpy as np

MIN_QUANTIZED_SIZE = 1024  # elements; smaller tensors save too little space for their error
INT8_MAX = 127
_MIN_TABLE_SIZE = 65_536  # elements
_MIN_TABLE_ROWS_PER_COLUMN = 4


def should_quantize(values: np.ndarray, mode: str) -> bool:
    """Returns whether a weight is stored in `mode`. Vectors, small tensors and values out of range stay in float32."""
    if values.dtype != np.float32 or values.ndim < 2 or values.size < MIN_QUANTIZED_SIZE:
        return False
    limit = np.finfo(np.float16 if mode == "float16" else np.float32).max
    return bool(np.abs(values).max() <= limit)


def compute_int8_scales(values: np.ndarray, channel_axis: int) -> np.ndarray:
    """Returns one symmetric scale per index of `channel_axis`, with the rank of `values`."""
    reduced_axes = tuple(axis for axis in range(values.ndim) if axis != channel_axis % values.ndim)
    return np.maximum(np.abs(values).max(axis=reduced_axes, keepdims=True), 1e-12) / INT8_MAX


def compute_column_scales(table: np.ndarray) -> np.ndarray | None:
    """Returns a factor per column to take out of a vocabulary table (V, D) before quantizing; `None` for other shapes.

    A pretrained decoder's features have a few very large channels, and the table has small values in those columns.
    Moving the factors to the features makes T5's int8 output distribution over ten times closer in KL divergence.
    """
    if table.ndim != 2 or table.size < _MIN_TABLE_SIZE or len(table) < _MIN_TABLE_ROWS_PER_COLUMN * table.shape[1]:
        return None
    return np.maximum(np.abs(table).max(axis=0), np.float32(1e-12))


def round_convolution_kernel(scaled_values: np.ndarray, input_axis: int, output_axis: int) -> np.ndarray:
    """Rounds to int8 so that the errors cancel within each window, and within each output channel.

    Adjacent activations are similar, and positive after a ReLU, so the errors of nearest rounding add up. This is
    SQuant (Guo et al., 2022), which needs no data. It makes the error of ResNet-18's logits a third as large.

    Args:
        scaled_values: The kernel divided by its scales.
        input_axis: The axis of the input channels.
        output_axis: The axis of the output channels. All the other axes form the window.

    Returns:
        The integers, each of which is a neighbor of its value.
    """
    transposed = np.moveaxis(scaled_values, (output_axis, input_axis), (0, 1))
    values = transposed.reshape(*transposed.shape[:2], -1)
    integers = np.round(values)
    integers += _compute_balancing_steps(values - integers)
    errors = values - integers
    window_steps = _compute_balancing_steps(errors.sum(axis=2))[..., None]
    closest_indices = (window_steps * errors).argmax(axis=2, keepdims=True)
    integers += window_steps * (np.arange(values.shape[2]) == closest_indices)
    integers = np.clip(integers, -INT8_MAX, INT8_MAX).astype(np.int8).reshape(transposed.shape)
    return np.ascontiguousarray(np.moveaxis(integers, (0, 1), (output_axis, input_axis)))


def _compute_balancing_steps(errors: np.ndarray) -> np.ndarray:
    """Returns steps of ±1 for the largest errors along the last axis, which bring its sum within ±0.5."""
    excess = np.round(errors.sum(axis=-1, keepdims=True))
    direction = np.sign(excess)
    ranks = np.argsort(np.argsort(-direction * errors, axis=-1), axis=-1)
    return np.asarray(direction * (ranks < np.abs(excess)))
