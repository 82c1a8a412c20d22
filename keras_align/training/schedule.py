"""The schedule of a run: its learning rate, and when to validate, write checkpoints and take snapshots."""

import dataclasses
import math

import numpy as np

from keras_align.training.options import TrainingOptions

_DEFAULT_EPOCHS = 10
_LEARNING_RATE_SCALE = 0.512  # divided by the model's width, since wider models need smaller steps
# Fine-tuning scales that rate by a factor that rises geometrically to 1 between these relative losses.
_MIN_FINE_TUNING_FACTOR = 0.1
# T5's weights are several times larger than those of a model trained here, so they need larger steps.
_MIN_FINE_TUNING_FACTOR_BY_MODEL = {"t5": 0.5, "mt5": 0.5}
_IN_DOMAIN_RELATIVE_LOSS = 0.3
_OUT_OF_DOMAIN_RELATIVE_LOSS = 0.7

_DEFAULT_INTERVAL_SECONDS = 120.0
_MIN_INTERVAL_TO_DURATION = 25  # slow validation or saving runs less often, to take at most 4% of the time
_SHORT_RUN_INTERVAL_TO_DURATION = 9  # a short run spends up to 10%, to have several models to select from


def get_default_learning_rate(width: int, relative_loss: float | None = None, model_name: str = "") -> float:
    """Returns the default peak learning rate.

    Args:
        width: The width of the model's embedding.
        relative_loss: For fine-tuning, the result of `compute_relative_loss`; `None` for a new model. A high rate
            degrades a model on data that it already fits, and a low rate cannot learn a new domain.
        model_name: The name of the model, which for an imported one is its `model_type`.
    """
    if relative_loss is None:
        return _LEARNING_RATE_SCALE / width
    exponent = np.interp(relative_loss, [_IN_DOMAIN_RELATIVE_LOSS, _OUT_OF_DOMAIN_RELATIVE_LOSS], [1, 0])
    min_factor = _MIN_FINE_TUNING_FACTOR_BY_MODEL.get(model_name, _MIN_FINE_TUNING_FACTOR)
    return float(min_factor**exponent) * _LEARNING_RATE_SCALE / width


@dataclasses.dataclass(frozen=True)
class Schedule:
    """Functions of `fraction_done`, the position in the run from 0 to 1, and of the last measured durations.

    Attributes:
        options: The run's options.
        peak_learning_rate: `options.learning_rate`, or the default that applies to the task.
    """

    options: TrainingOptions
    peak_learning_rate: float

    def get_fraction_done(self, epochs_done: float, elapsed_seconds: float) -> float:
        """Returns the position in the run, by time if `options.minutes` is set and otherwise by epochs."""
        if self.options.minutes is not None:
            return elapsed_seconds / (60 * self.options.minutes)
        return epochs_done / (self.options.epochs or _DEFAULT_EPOCHS)

    def get_learning_rate(self, fraction_done: float) -> float:
        """Returns the learning rate at `fraction_done`: a linear warmup, then a linear decay to zero."""
        warmup_factor = fraction_done / self.options.warmup
        decay_factor = (1 - fraction_done) / (1 - self.options.warmup)
        return self.peak_learning_rate * max(0.0, min(warmup_factor, decay_factor))

    def get_snapshot_count(self, fraction_done: float) -> int:
        """Returns the number of snapshots that the weight average should hold at `fraction_done`."""
        if self.options.average == 1:
            return 0
        percent_remaining = math.ceil(round(100 * (1 - fraction_done), 9))
        return self.options.average - max(0, percent_remaining)

    def get_checkpoint_interval(self, last_duration: float) -> float:
        """Returns the seconds until the next checkpoint, given the seconds that the last one took."""
        return self.options.checkpoint_seconds or _get_default_interval(last_duration)

    def get_validation_interval(self, last_duration: float) -> float:
        """Returns the seconds until the next validation, given the seconds that the last one took, or 0."""
        run_seconds = 60 * (self.options.minutes or math.inf)
        if not last_duration:  # an earlier model would be slow to validate, and never the best
            return min(_DEFAULT_INTERVAL_SECONDS, run_seconds / 3)
        short_run_interval = max(run_seconds / 10, _SHORT_RUN_INTERVAL_TO_DURATION * last_duration)
        return min(_get_default_interval(last_duration), short_run_interval)


def _get_default_interval(last_duration: float) -> float:
    return max(_DEFAULT_INTERVAL_SECONDS, _MIN_INTERVAL_TO_DURATION * last_duration)
