"""Validation of integer inputs, such as edge labels, parent indices and class ids."""

import math

import keras
import numpy as np
from keras import ops

from keras_align.backend.assertions import add_graph_assertion, has_concrete_value
from keras_align.errors import UserError
from keras_align.ops.masking import expand_mask
from keras_align.types import Tensor


def cast_indices(name: str, indices: Tensor) -> Tensor:
    """Casts the integer or boolean argument `name` to int32. Raises `UserError` for floats, which it would truncate."""
    dtype = keras.backend.standardize_dtype(indices.dtype)
    if keras.backend.is_float_dtype(dtype):
        raise UserError(f"`{name}` must have an integer dtype. Received: {name}.dtype={dtype}")
    return ops.cast(indices, "int32")


def is_in_range(values: Tensor, minimum: Tensor, maximum: Tensor) -> Tensor:
    """Returns `minimum <= values <= maximum`, elementwise."""
    return ops.logical_and(ops.greater_equal(values, minimum), ops.less_equal(values, maximum))


def assert_valid(name: str, values: Tensor, is_valid: Tensor, requirement: str) -> None:
    """Raises an error unless `is_valid` is true everywhere.

    Eager execution raises `UserError`, and a `tf.function` raises `InvalidArgumentError`. XLA, ONNX and LiteRT cannot
    raise, so the caller must also pass its output through `fill_invalid_with_nan`.

    Args:
        name: The name of the argument, for the message.
        values: The value of the argument.
        is_valid: Booleans with the shape of `values`.
        requirement: The text that follows "`name` must" in the message.
    """
    message = f"`{name}` must {requirement}. Received: {name}"
    if not has_concrete_value(is_valid):
        add_graph_assertion(ops.all(is_valid), f"{message}=", values)
        return
    invalid_indices = np.argwhere(~ops.convert_to_numpy(is_valid)).tolist()
    if invalid_indices:
        index = invalid_indices[0]
        raise UserError(f"{message}{index}={ops.convert_to_numpy(values)[tuple(index)]}")


def fill_invalid_with_nan(output: Tensor, is_valid: Tensor) -> Tensor:
    """Sets `output` and its gradient to NaN where `is_valid`, which covers its leading axes, is false."""
    factor = ops.where(expand_mask(is_valid, len(output.shape)), 1.0, math.nan)
    return output * ops.cast(factor, output.dtype)
