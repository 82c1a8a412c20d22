"""Validating the model, and selecting the weights that `model.keras` holds."""

import math
from collections.abc import Callable

import numpy as np

from keras_align.training.checkpoint import TrainingState
from keras_align.training.divergence import require_finite_weights
from keras_align.training.hooks.base import Hook, StepResult
from keras_align.training.schedule import Schedule


class ValidationHook(Hook):
    """Appends scores to `Progress.validations`, and saves the model with the highest, or without scores the latest.

    A step's model is saved only after its checkpoint, so that a resumed run knows the saved model's score.

    Args:
        state: The model and its progress.
        schedule: Determines the interval between validations.
        compute_score: Scores the current weights, higher being better; `None` without validation data.
        metric: The name of the score.
        save_model: Writes the current weights to `model.keras`.
        validate_initial_weights: Whether the weights before the first step are a candidate too.
    """

    def __init__(
        self,
        state: TrainingState,
        schedule: Schedule,
        compute_score: Callable[[], float] | None,
        metric: str,
        save_model: Callable[[], None],
        validate_initial_weights: bool,
    ) -> None:
        self.model = state.model
        self.progress = state.progress
        self.schedule = schedule
        self.compute_score = compute_score
        self.score_key = metric.lower()
        self.save_model = save_model
        self.validate_initial_weights = validate_initial_weights
        self._last_validation_start = state.progress.seconds - state.progress.validation_seconds

    def on_train_begin(self) -> None:
        if self.progress.steps:
            self._save_model_if_best()  # the previous process may have been killed between a checkpoint and this
        elif self.validate_initial_weights and self.compute_score is not None:
            self._validate()
            self._save_model_if_best()

    def on_step_end(self, result: StepResult) -> None:
        last_duration = self.progress.validation_seconds
        # The interval starts when the previous validation and its checkpoint have ended.
        due_seconds = self._last_validation_start + last_duration + self.schedule.get_validation_interval(last_duration)
        if self.progress.is_complete or self.progress.seconds >= due_seconds:
            self._last_validation_start = result.end_seconds
            self._validate()

    def on_checkpoint_saved(self) -> None:
        self._save_model_if_best()

    def on_train_end(self) -> None:
        if self.progress.snapshot_count > 1:  # `AveragingHook` has assigned the average, which is the last candidate
            self._validate(averaged=self.progress.snapshot_count)
            self._save_model_if_best()

    def _validate(self, **details: int) -> None:
        if self.compute_score is None:
            return
        require_finite_weights(self.model, self.progress.steps)
        score = float(self.compute_score())
        self.progress.validations.append({"steps": self.progress.steps, self.score_key: score, **details})

    def _save_model_if_best(self) -> None:
        scores = np.nan_to_num([entry[self.score_key] for entry in self.progress.validations], nan=-math.inf)
        if len(scores) == 0 or (self.progress.is_validated and scores[-1] == scores.max()):
            self.save_model()
