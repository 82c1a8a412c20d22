"""The TensorBoard log, the progress messages and the progress bar."""

import logging
from collections import deque
from pathlib import Path

import numpy as np
from tqdm import tqdm

from keras_align.training.hooks.base import Hook, StepResult
from keras_align.training.hooks.event_file import EventFileWriter
from keras_align.training.progress import Progress

_logger = logging.getLogger(__name__)

_STEPS_PER_SUMMARY = 20
_LOSS_WINDOW_STEPS = 100
_BAR_FORMAT = "{percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"


class LoggingHook(Hook):
    """Reports the loss, the throughput and each new entry of `Progress.validations`.

    Args:
        progress: The run's progress.
        log_directory: The directory of the TensorBoard event files.
        metric: The name of the validation score; `None` without validation, when each checkpoint is logged instead.
        show_progress_bar: Whether to draw a progress bar if stderr is a terminal.
    """

    def __init__(self, progress: Progress, log_directory: Path, metric: str | None, show_progress_bar: bool) -> None:
        self.progress = progress
        self.metric = metric
        self.show_progress_bar = show_progress_bar
        self._event_file = EventFileWriter(log_directory, progress.steps)
        self._progress_bar: tqdm | None = None
        self._losses_since_summary: list[float] = []
        self._recent_losses: deque[float] = deque(maxlen=_LOSS_WINDOW_STEPS)
        self._logged_validation_count = len(progress.validations)
        self._status = "initial weights"

    def on_train_begin(self) -> None:
        self._log_new_validations()

    def on_step_end(self, result: StepResult) -> None:
        self._recent_losses.append(result.loss)
        self._losses_since_summary.append(result.loss)
        tokens_per_second = self.progress.tokens_per_second
        mean_loss = np.mean(self._recent_losses)
        self._status = f"epoch {result.epochs_done:.1f}, loss {mean_loss:.3f}, {tokens_per_second:,.0f} tokens/s"
        self._update_progress_bar(min(result.fraction_done, 1))
        if self.progress.steps % _STEPS_PER_SUMMARY == 0 or self.progress.is_complete:
            scalars = {
                "training/loss": float(np.mean(self._losses_since_summary)),
                "training/learning_rate": result.learning_rate,
                "training/tokens_per_second": tokens_per_second,
            }
            self._event_file.write_scalars(self.progress.steps, scalars)
            self._losses_since_summary.clear()
        self._log_new_validations()

    def on_checkpoint_saved(self) -> None:
        if self.metric is None:
            self._log_message(self._status)

    def on_train_end(self) -> None:
        if self.progress.snapshot_count > 1:
            self._status = f"average of {self.progress.snapshot_count} snapshots"
            if self.metric is None:
                self._log_message(self._status)
        self._log_new_validations()
        if self.metric is not None:
            self._warn_if_initial_weights_are_best(self.metric)

    def close(self) -> None:
        if self._progress_bar is not None:
            self._progress_bar.close()

    def _update_progress_bar(self, fraction_done: float) -> None:
        if self._progress_bar is None:  # created after the first step, so that tracing does not distort the estimate
            disable = None if self.show_progress_bar else True
            self._progress_bar = tqdm(total=1, initial=fraction_done, bar_format=_BAR_FORMAT, disable=disable)
        self._progress_bar.set_postfix_str(self._status, refresh=False)
        self._progress_bar.update(fraction_done - self._progress_bar.n)

    def _log_new_validations(self) -> None:
        if self.metric is None:
            return
        for entry in self.progress.validations[self._logged_validation_count :]:
            score = entry[self.metric.lower()]
            tag_suffix = " of the average" if "averaged" in entry else ""
            self._event_file.write_scalars(self.progress.steps, {f"validation/{self.metric}{tag_suffix}": score})
            self._log_message(f"{self._status}, validation {self.metric} {score:.2f}")
        self._logged_validation_count = len(self.progress.validations)

    def _warn_if_initial_weights_are_best(self, metric: str) -> None:
        key = metric.lower()
        entries = self.progress.validations
        if entries and entries[0]["steps"] == 0 and all(entry[key] < entries[0][key] for entry in entries[1:]):
            _logger.warning("Fine-tuning lowered the validation %s, so model.keras holds the initial weights.", metric)

    def _log_message(self, message: str) -> None:
        _logger.info("%s %s", tqdm.format_interval(self.progress.seconds), message)
