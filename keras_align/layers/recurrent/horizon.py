"""The `steps` and `max_steps` arguments of a rollout."""

from typing import Any, NamedTuple

import keras
from keras import ops

from keras_align.arguments import require_positive
from keras_align.backend.shapes import can_be_axis_size
from keras_align.errors import UserError
from keras_align.ops.validation import assert_valid, cast_indices
from keras_align.types import Tensor


class Horizon(NamedTuple):
    """The time steps of a rollout."""

    mask: Tensor  # (B, T), true at the steps that each batch item runs
    is_valid: Tensor  # (B,), false if the batch item's `steps` is out of range


def validate_steps(steps: Any, max_steps: Any) -> None:
    """Raises `UserError` for the errors in `steps` and `max_steps` that do not depend on a tensor's value."""
    is_tensor = hasattr(steps, "shape")
    if max_steps is not None and not is_tensor:
        raise UserError(f"`max_steps` requires a tensor for `steps`. Received: steps={steps}, max_steps={max_steps}")
    for name, value in {"steps": None if is_tensor else steps, "max_steps": max_steps}.items():
        if value is not None and type(value) is not int:
            raise UserError(f"`{name}` must be an integer. Received: {name}={value!r}")
        require_positive(**{name: value})


def compute_horizon(steps: int | Tensor, max_steps: int | None, x: Tensor) -> Horizon:
    """Returns the horizon of each batch item of `x` (B, ...). The arguments are those of `AttentionRNN`."""
    batch_size = ops.shape(x)[0]
    if isinstance(steps, int):
        return Horizon(ops.ones((batch_size, steps), "bool"), ops.ones((batch_size,), "bool"))

    step_counts = ops.broadcast_to(ops.reshape(cast_indices("steps", steps), (-1,)), (batch_size,))
    is_valid = step_counts > 0
    if max_steps is not None:
        is_valid = ops.logical_and(is_valid, step_counts <= max_steps)
        length = max_steps
    elif can_be_axis_size(steps):
        length = ops.maximum(ops.max(cast_indices("steps", steps)), 1)
    else:
        raise UserError(
            f"`max_steps` is required if `steps` is a traced tensor, because a compiled {keras.backend.backend()} "
            "function has static output shapes. Alternatively, pass a Python integer. Received: max_steps=None"
        )
    requirement = "be at least 1" if max_steps is None else f"be from 1 to max_steps={max_steps}"
    assert_valid("steps", step_counts, is_valid, requirement)
    time_indices = ops.expand_dims(ops.arange(length, dtype="int32"), 0)
    return Horizon(time_indices < ops.expand_dims(step_counts, 1), is_valid)
