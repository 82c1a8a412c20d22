"""Stopping a run whose loss or weights are no longer finite."""

import math

import keras
import numpy as np

from keras_align.errors import UserError

_ADVICE = "Try a lower `learning_rate`, in a new run directory. This run's last checkpoint, if any, is unchanged."


def require_finite_loss(loss: float, step: int) -> None:
    """Raises `UserError` if `loss` is NaN or infinite."""
    if not math.isfinite(loss):
        raise UserError(f"The loss became {loss} at step {step}. {_ADVICE}")


def require_finite_weights(model: keras.Model, step: int) -> None:
    """Raises `UserError` if a weight is NaN or infinite. The loss precedes the update, so it does not show that."""
    if not all(np.isfinite(weight.numpy()).all() for weight in model.trainable_weights):
        raise UserError(f"The weights became non-finite at step {step}. {_ADVICE}")
