"""The constraint and initializer of weights on the probability simplex: non-negative, with a sum of 1."""

import math
import warnings

import keras
from keras import ops

from keras_align.arguments import require_range
from keras_align.errors import UserError
from keras_align.layers.base import register
from keras_align.types import Shape, Tensor


def project_onto_simplex(vectors: Tensor) -> Tensor:
    """Returns the Euclidean projection of `vectors` onto the simplex, along the last axis."""
    vectors = ops.convert_to_tensor(vectors)
    size = vectors.shape[-1]
    # The projection is shift-invariant, and subtracting the maximum keeps the sum accurate after a very large update.
    shifted = vectors - ops.max(vectors, axis=-1, keepdims=True)
    descending, _ = ops.top_k(shifted, size)
    thresholds = (ops.cumsum(descending, axis=-1) - 1.0) / ops.arange(1, size + 1, dtype=shifted.dtype)
    return ops.maximum(shifted - ops.max(thresholds, axis=-1, keepdims=True), 0.0)


def initialize_on_simplex(shape: Shape, dtype: str | None = None) -> Tensor:
    """Returns a random point of the simplex, away from zero, where a branch would get no gradient."""
    samples = keras.initializers.RandomUniform(0.5, 1.5)(shape, dtype)
    return samples / ops.sum(samples, axis=-1, keepdims=True)


@register
class Simplex(keras.constraints.Constraint):
    """Projects a weight onto the simplex after every update, and holds the options that `SimplexSchedule` applies.

    A constraint sees neither the previous value nor the length of the run, so it cannot apply the options itself.
    It reports an update that would ignore them.

    Args:
        relative_rate: The weight's learning rate, as a multiple of the optimizer's.
        freeze_last: The final fraction of the run during which the weight is frozen.

    Attributes:
        is_scheduled: Whether a `SimplexSchedule` is attached to the weight's model.
        is_strict: Whether an ignored option raises `UserError`. Otherwise it warns.
    """

    def __init__(self, relative_rate: float = 1.0, freeze_last: float = 0.0) -> None:
        require_range("relative_rate", relative_rate, minimum=0, below=math.inf)
        require_range("freeze_last", freeze_last, minimum=0, maximum=1)
        self.relative_rate = relative_rate
        self.freeze_last = freeze_last
        self.is_scheduled = False
        self.is_strict = True

    @property
    def needs_schedule(self) -> bool:
        return self.relative_rate != 1 or self.freeze_last > 0

    def __call__(self, weight: Tensor) -> Tensor:
        if self.needs_schedule and not self.is_scheduled:
            self.report_ignored_option(
                "`relative_rate` and `freeze_last` of `MultiBranchAttention` need a `ka.callbacks.SimplexSchedule`. "
                "Pass `callbacks=[ka.callbacks.SimplexSchedule()]` to `fit`, or call its `set_model`, `before_update` "
                "and `after_update` in a custom training loop. "
                f"Received: relative_rate={self.relative_rate}, freeze_last={self.freeze_last}"
            )
        return project_onto_simplex(weight)

    def report_ignored_option(self, message: str) -> None:
        """Raises `UserError` with `message` if `is_strict`, and warns otherwise."""
        if self.is_strict:
            raise UserError(message)
        warnings.warn(message, stacklevel=2)

    def get_config(self) -> dict[str, float]:
        return {"relative_rate": self.relative_rate, "freeze_last": self.freeze_last}


def get_simplex_weights(model: keras.Layer) -> list[keras.Variable]:
    """Returns the weights of `model` that have a `Simplex` constraint."""
    return [weight for weight in model.weights if isinstance(weight.constraint, Simplex)]
