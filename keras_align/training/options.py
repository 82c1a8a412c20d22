"""The options that every training task accepts."""

import dataclasses
import math
from typing import Any

import tensorflow as tf

from keras_align.arguments import require_choice, require_range
from keras_align.errors import UserError

_PRECISIONS = ("float32", "mixed_bfloat16", "mixed_float16")
_CHANGEABLE_ON_RESUME = ("strategy", "jit_compile", "checkpoint_seconds")


@dataclasses.dataclass(frozen=True)
class TrainingOptions:
    """The length, batch size, learning rate and devices of a run.

    Adam's learning rate rises linearly over the first `warmup` of the run, then decays linearly to zero at its end.

    Attributes:
        epochs: Length of the run in passes over the data; 10 unless `minutes` is given.
        minutes: Length of the run in wall-clock time, validation included. Excludes `epochs`.
        batch_tokens: Maximum tokens on each side of a batch, padding included, summed over all replicas.
        learning_rate: Peak learning rate. By default `0.512 / width` for a new model. Fine-tuning uses from a tenth
            of that to all of it, as the initial model's loss on the new data rises; for an imported T5, from half.
        warmup: Fraction of the run over which the learning rate rises.
        seed: Seed of the initial weights, the batch order and dropout.
        average: Number of weight snapshots to average, taken 1% of the run apart up to its end.
        precision: "float32", "mixed_bfloat16" or "mixed_float16". Applies to the training step only.
        jit_compile: Whether to compile the step with XLA, padding batches to a few static shapes.
        strategy: "mirrored", "multi-worker" or a `tf.distribute.Strategy`. By default, one device.
        checkpoint_seconds: Interval between checkpoints. By default two minutes, or longer if saving is slow.
    """

    epochs: int | None = None
    minutes: float | None = None
    batch_tokens: int = 2048
    learning_rate: float | None = None
    warmup: float = 0.15
    seed: int = 0
    average: int = 1
    precision: str = "float32"
    jit_compile: bool = False
    strategy: str | tf.distribute.Strategy | None = None
    checkpoint_seconds: float | None = None

    def __post_init__(self) -> None:
        if self.epochs is not None and self.minutes is not None:
            raise UserError(
                f"Pass `epochs` or `minutes`, not both. Received: epochs={self.epochs}, minutes={self.minutes}"
            )
        for name in ("epochs", "minutes", "batch_tokens", "learning_rate", "checkpoint_seconds"):
            value = getattr(self, name)
            if value is not None:
                require_range(name, value, above=0, below=math.inf)
        require_range("warmup", self.warmup, above=0, below=1)
        require_range("seed", self.seed, minimum=0, below=2**32)
        require_range("average", self.average, minimum=1, maximum=100)
        require_choice("precision", self.precision, _PRECISIONS)
        if self.strategy == "tpu":
            raise UserError(
                "The required TensorFlow has no TPU build. On a TPU, set KERAS_BACKEND=jax, call "
                "`keras.distribution.set_distribution(keras.distribution.DataParallel())` before building the model, "
                "and train with `model.fit`. Received: strategy='tpu'"
            )

    def get_fixed_settings(self) -> dict[str, Any]:
        """Returns the options that must not change when a run is resumed, by name."""
        return {name: value for name, value in vars(self).items() if name not in _CHANGEABLE_ON_RESUME}
