"""The interface between the training loop and its hooks."""

from typing import NamedTuple


class StepResult(NamedTuple):
    """The outcome of one training step.

    Attributes:
        loss: The loss per target token.
        learning_rate: The learning rate of the step.
        fraction_done: The position in the run after the step; at least 1 after the last.
        epochs_done: The same position, in epochs.
        end_seconds: `Progress.seconds` when the step ended, before any hook ran.
    """

    loss: float
    learning_rate: float
    fraction_done: float
    epochs_done: float
    end_seconds: float


class Hook:
    """Receives the events of a run. Subclasses override the methods that they need."""

    def on_train_begin(self) -> None:
        """Called before this process's first step, in a new or a resumed run."""

    def on_step_end(self, result: StepResult) -> None:
        """Called after each step, with the run's `Progress` already updated."""

    def on_checkpoint_saved(self) -> None:
        """Called on the listeners of a `CheckpointHook` once a checkpoint is on disk."""

    def on_interrupt(self) -> None:
        """Called after `on_step_end` if a signal stops the run before its end."""

    def on_train_end(self) -> None:
        """Called after the last step."""

    def close(self) -> None:
        """Releases resources. Called last, even after an exception."""
