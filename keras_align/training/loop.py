"""The training loop, which all workers run synchronously."""

import contextlib
import itertools
import signal
import threading
import time
from collections.abc import Iterator, Sequence

import numpy as np

from keras_align.callbacks import SimplexSchedule
from keras_align.training.divergence import require_finite_loss
from keras_align.training.hooks import Hook, StepResult
from keras_align.training.progress import Progress
from keras_align.training.schedule import Schedule
from keras_align.training.step import DistributedStep


class TrainingLoop:
    """Takes steps from `progress` to the end of `schedule`.

    Args:
        step: Updates the model from one batch.
        schedule: The length of the run and its learning rate.
        progress: The position to start from, which is updated in place.
        hooks: Called in order at each event. Only the chief has any.
    """

    def __init__(self, step: DistributedStep, schedule: Schedule, progress: Progress, hooks: Sequence[Hook]) -> None:
        self.step = step
        self.schedule = schedule
        self.progress = progress
        self.hooks = hooks
        self.steps_per_epoch = len(step.examples.batch_rows(step.options.batch_tokens, step.options.seed))
        self._simplex_schedule = SimplexSchedule()  # branch weights, if the model has any, have their own schedule
        self._simplex_schedule.set_model(step.model)
        # The chief's training time, plus the time reserved for its final validation. It drives every worker's schedule.
        self._schedule_seconds = progress.seconds + progress.validation_seconds

    def run(self) -> None:
        """Trains to the end of the schedule. After SIGINT or SIGTERM, saves and raises `KeyboardInterrupt`."""
        with _defer_interrupts() as interrupted, contextlib.ExitStack() as cleanup:
            for hook in self.hooks:
                cleanup.callback(hook.close)
                hook.on_train_begin()
            if not self.progress.is_complete:
                self._run_steps(interrupted)
            for hook in self.hooks:
                hook.on_train_end()

    def _run_steps(self, interrupted: threading.Event) -> None:
        progress = self.progress
        start_time = time.monotonic() - progress.seconds
        for rows in self._iterate_remaining_batches():
            loss, learning_rate = self._run_step(rows)
            progress.seconds = time.monotonic() - start_time
            local_seconds = progress.seconds + progress.validation_seconds
            worker_states = self.step.workers.all_gather(local_seconds, interrupted.is_set())
            self._schedule_seconds = float(worker_states[0, 0])
            is_any_worker_interrupted = worker_states[:, 1].any()

            fraction_done = self._get_fraction_done(progress.steps)
            progress.is_complete = fraction_done >= 1
            epochs_done = progress.steps / self.steps_per_epoch
            result = StepResult(loss, learning_rate, fraction_done, epochs_done, progress.seconds)
            for hook in self.hooks:
                hook.on_step_end(result)
                progress.seconds = time.monotonic() - start_time
            if progress.is_complete:
                return
            if is_any_worker_interrupted:
                for hook in self.hooks:
                    hook.on_interrupt()
                self.step.workers.wait_for_all()  # no worker exits before the checkpoint is written
                raise KeyboardInterrupt

    def _run_step(self, rows: np.ndarray) -> tuple[float, float]:
        """Returns the step's loss and learning rate."""
        midpoint_fraction = self._get_fraction_done(self.progress.steps + 0.5)
        learning_rate = self.schedule.get_learning_rate(midpoint_fraction)
        self.step.model.optimizer.learning_rate = learning_rate
        self._simplex_schedule.before_update(midpoint_fraction)
        loss, token_count = self.step(rows, self.progress.steps)
        self._simplex_schedule.after_update()
        require_finite_loss(loss, self.progress.steps + 1)
        self.progress.steps += 1
        self.progress.target_tokens += token_count
        return loss, learning_rate

    def _iterate_remaining_batches(self) -> Iterator[np.ndarray]:
        options = self.step.options
        first_epoch, completed_batch_count = divmod(self.progress.steps, self.steps_per_epoch)
        epochs = (
            self.step.examples.batch_rows(options.batch_tokens, (options.seed, epoch))
            for epoch in itertools.count(first_epoch)
        )
        return itertools.islice(itertools.chain.from_iterable(epochs), completed_batch_count, None)

    def _get_fraction_done(self, steps: float) -> float:
        return self.schedule.get_fraction_done(steps / self.steps_per_epoch, self._schedule_seconds)


@contextlib.contextmanager
def _defer_interrupts() -> Iterator[threading.Event]:
    """Turns Ctrl-C, or a job scheduler's SIGTERM, into an event, so that the loop can save before it stops."""
    interrupted = threading.Event()
    with contextlib.ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():
            for signal_number in (signal.SIGINT, signal.SIGTERM):
                previous_handler = signal.signal(signal_number, lambda *_: interrupted.set())
                if previous_handler is None:  # installed from C, so Python cannot restore it
                    previous_handler = signal.SIG_DFL
                restore.callback(signal.signal, signal_number, previous_handler)
        yield interrupted
