"""Writing checkpoints, and replacing the last one with the run's result."""

import dataclasses
import time
from collections.abc import Sequence

from keras_align.training.checkpoint import TrainingState
from keras_align.training.divergence import require_finite_weights
from keras_align.training.hooks.base import Hook, StepResult
from keras_align.training.run_directory import RunDirectory
from keras_align.training.schedule import Schedule


class CheckpointHook(Hook):
    """Writes a checkpoint at intervals, after each validation, after the last step and on an interrupt.

    Args:
        state: What to save.
        schedule: Determines the interval.
        run: The directory to write to.
        has_validation: Whether the run validates. If not, each checkpoint sets `Progress.validation_seconds`.
        listeners: Hooks whose `on_checkpoint_saved` follows each checkpoint, and counts toward its duration.
    """

    def __init__(
        self,
        state: TrainingState,
        schedule: Schedule,
        run: RunDirectory,
        has_validation: bool,
        listeners: Sequence[Hook],
    ) -> None:
        self.state = state
        self.schedule = schedule
        self.run = run
        self.has_validation = has_validation
        self.listeners = listeners
        self._next_checkpoint_seconds = state.progress.seconds + schedule.get_checkpoint_interval(0.0)

    def on_step_end(self, result: StepResult) -> None:
        progress = self.state.progress
        if not (progress.is_validated or progress.is_complete or progress.seconds >= self._next_checkpoint_seconds):
            return
        start_time = time.monotonic()
        self._save_checkpoint()
        duration = time.monotonic() - start_time
        end_seconds = progress.seconds + duration
        self._next_checkpoint_seconds = end_seconds + self.schedule.get_checkpoint_interval(duration)
        if progress.is_validated or not self.has_validation:
            progress.validation_seconds = end_seconds - result.end_seconds

    def on_interrupt(self) -> None:
        self._save_checkpoint()

    def on_train_end(self) -> None:
        self.run.write_manifest(dataclasses.replace(self.run.read_manifest(), result=self.state.progress))
        self.run.checkpoint_path.unlink(missing_ok=True)

    def _save_checkpoint(self) -> None:
        require_finite_weights(self.state.model, self.state.progress.steps)
        self.state.save(self.run.checkpoint_path)
        for listener in self.listeners:
            listener.on_checkpoint_saved()
