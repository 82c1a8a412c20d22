"""Losses for `model.compile`."""

from typing import Any

import keras
from keras import ops

from keras_align.layers import SoftDTW
from keras_align.layers.base import register
from keras_align.types import Tensor


@register
class SoftDTWDivergence(keras.losses.Loss):
    """The loss `ka.layers.SoftDTW(gamma, divergence=True)` between predicted and target sequences.

    Args:
        gamma: The temperature of the soft minimum, in units of squared distance.
        padding_value: A target frame with this value in every channel is padding. `None` disables this.
        **kwargs: Arguments of `keras.losses.Loss`, such as `name` and `reduction`.

    Call arguments:
        y_true: The targets (B, M, D).
        y_pred: The predictions (B, N, D). Frames that their Keras mask excludes are skipped.
        sample_weight: Shape (B,), one weight per sequence.

    Returns:
        The divergence, by default averaged over the batch.
    """

    def __init__(self, gamma: float = 1.0, padding_value: float | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.gamma = gamma
        self.padding_value = padding_value
        self.divergence = SoftDTW(gamma, divergence=True, dtype=self.dtype)

    def __call__(self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor | None = None) -> Tensor:
        # Not in `call`: Keras would apply the per-frame mask to the per-sequence losses.
        y_true = ops.convert_to_tensor(y_true)
        target_mask = None if self.padding_value is None else ops.any(y_true != self.padding_value, axis=-1)
        losses = self.divergence(y_pred, y_true, y_mask=target_mask, training=True)
        return super().__call__(losses, losses, sample_weight)

    def call(self, _: Tensor, losses: Tensor) -> Tensor:
        return losses

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "gamma": self.gamma, "padding_value": self.padding_value}
