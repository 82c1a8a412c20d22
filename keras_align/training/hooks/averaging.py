"""Averaging snapshots of the weights from the end of a run."""

from keras_align.training.checkpoint import TrainingState
from keras_align.training.hooks.base import Hook, StepResult
from keras_align.training.schedule import Schedule


class AveragingHook(Hook):
    """Maintains `state.average_weights`, and assigns them to the model when training ends.

    Args:
        state: The model, its progress and the running mean.
        schedule: Determines when a snapshot is due.
    """

    def __init__(self, state: TrainingState, schedule: Schedule) -> None:
        self.state = state
        self.schedule = schedule

    def on_step_end(self, result: StepResult) -> None:
        progress = self.state.progress
        if progress.snapshot_count >= self.schedule.get_snapshot_count(result.fraction_done):
            return
        progress.snapshot_count += 1
        snapshot = [weight.numpy() for weight in self.state.model.trainable_weights]
        means = self.state.average_weights or snapshot
        self.state.average_weights = [
            mean + (weight - mean) / progress.snapshot_count for mean, weight in zip(means, snapshot, strict=True)
        ]

    def on_train_end(self) -> None:
        if self.state.progress.snapshot_count > 1:
            for weight, mean in zip(self.state.model.trainable_weights, self.state.average_weights, strict=True):
                weight.assign(mean)
