"""Callbacks for `fit`, on any backend."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_align.arguments import require_range
from keras_align.layers.transformer.simplex import Simplex, get_simplex_weights, project_onto_simplex

__all__ = ["SimplexSchedule"]


class SimplexSchedule(keras.callbacks.Callback):
    """Applies `relative_rate` and `freeze_last` to the weights κ and α of every `MultiBranchAttention` in a model.

    It rescales the update that the optimizer made, so it works with any optimizer: Adam would normalize a scaled
    gradient away, and its momentum would keep moving a weight whose gradient is zero. `ka.Seq2Seq.fit` adds one unless
    `callbacks` has one. A custom training loop calls `set_model` once, and `before_update` and `after_update` around
    each optimizer step.

    An optimizer with `use_ema=True` needs it too, because Keras averages weights before it projects them. If the
    dataset's length is unknown, freezing within the first epoch needs `steps_per_epoch`.

    Args:
        learning_rate: An absolute learning rate for these weights, or a function of the step such as a
            `LearningRateSchedule`. It replaces the layers' `relative_rate`.
    """

    def __init__(self, learning_rate: float | Callable[[Any], Any] | None = None) -> None:
        super().__init__()
        if isinstance(learning_rate, int | float):
            require_range("learning_rate", learning_rate, minimum=0)
        self.learning_rate = learning_rate

    def set_model(self, model: keras.Model) -> None:
        """Attaches the schedule to the trainable κ and α of `model`."""
        super().set_model(model)
        self._find_weights()

    def before_update(self, fraction_done: float) -> None:
        """Records the weights before an optimizer step.

        Args:
            fraction_done: The progress of the training run, from 0 to 1.
        """
        self._pending_updates = [
            (weight, weight.numpy(), self._compute_update_scale(weight.constraint, fraction_done))
            for weight in self._get_current_weights()
        ]

    def after_update(self) -> None:
        """Rescales the change in each weight since `before_update`."""
        self._get_current_weights()
        for weight, previous_value, scale in self._pending_updates:
            if scale != 1:
                value = previous_value + np.float32(scale) * (weight.numpy() - previous_value)
                # The simplex is convex, so a shortened update needs no projection.
                weight.assign(project_onto_simplex(value) if scale > 1 else value)

    def on_train_begin(self, logs: Any = None) -> None:
        self._steps_per_epoch = self.params["steps"]
        self._completed_steps = 0

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch = epoch
        if self._steps_per_epoch is not None:
            return
        for weight in self._weights:
            first_frozen_epoch = (1 - weight.constraint.freeze_last) * self.params["epochs"]
            if epoch < first_frozen_epoch < epoch + 1:
                weight.constraint.report_ignored_option(
                    "`freeze_last` takes effect within the first epoch, whose length is unknown. "
                    "Pass `steps_per_epoch` to `fit`. "
                    f"Received: freeze_last={weight.constraint.freeze_last}, epochs={self.params['epochs']}"
                )

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if not self._weights:  # `fit` builds a subclassed model on its first batch.
            self._find_weights()
        epoch_fraction = min((batch + 0.5) / self._steps_per_epoch, 1.0) if self._steps_per_epoch else 0.0
        self.before_update((self._epoch + epoch_fraction) / self.params["epochs"])

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._completed_steps = batch + 1
        self.after_update()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self._steps_per_epoch is None:
            self._steps_per_epoch = self._completed_steps

    def on_train_end(self, logs: Any = None) -> None:
        optimizer = getattr(self.model.optimizer, "inner_optimizer", self.model.optimizer)
        if optimizer.use_ema:  # `fit` has just assigned moving averages that Keras computes before the projection.
            for weight, previous_value, scale in self._pending_updates:
                weight.assign(project_onto_simplex(weight) if scale else previous_value)
        for weight in self._weights:
            weight.constraint.is_scheduled = False
            if weight.constraint.needs_schedule and weight.constraint.is_strict:
                # The constraint checks for a schedule while it is traced, so the next `fit` must trace it again.
                self.model.train_function = None

    def _find_weights(self) -> None:
        self._weights = [weight for weight in get_simplex_weights(self.model) if weight.trainable]
        self._pending_updates = []
        for weight in self._weights:
            weight.constraint.is_scheduled = True

    def _get_current_weights(self) -> list[keras.Variable]:
        _ = self.model  # On JAX, this property writes the training state back to the variables.
        return self._weights

    def _compute_update_scale(self, simplex: Simplex, fraction_done: float) -> float:
        if simplex.freeze_last and fraction_done >= 1 - simplex.freeze_last:
            return 0.0
        if self.learning_rate is None:
            return simplex.relative_rate
        optimizer = self.model.optimizer
        rate = self.learning_rate(optimizer.iterations) if callable(self.learning_rate) else self.learning_rate
        optimizer_rate = float(ops.convert_to_numpy(optimizer.learning_rate))
        return float(rate) / optimizer_rate if optimizer_rate else 0.0


def add_simplex_schedule(model: keras.Model, callbacks: Any) -> Any:
    """Returns the `callbacks` argument of `fit` with a `SimplexSchedule`, if `model` needs one and there is none.

    The schedule comes first, so that the other callbacks see the rescaled weights. A `CallbackList` is left unchanged.
    """
    if not get_simplex_weights(model) or isinstance(callbacks, keras.callbacks.CallbackList):
        return callbacks
    callback_list = keras.tree.flatten(callbacks or [])
    if any(isinstance(callback, SimplexSchedule) for callback in callback_list):
        return callbacks
    return [SimplexSchedule(), *callback_list]
