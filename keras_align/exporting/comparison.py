"""Measures of the difference between one output of an export and the same output of Keras."""

import contextlib
import contextvars
import dataclasses
import enum
import logging
import math
from collections.abc import Iterator, Sequence

import numpy as np

from keras_align.errors import ExportError
from keras_align.runtime.manifest import MeasuredError

_MASKED_LOGIT = -1e8  # values at or below this mark excluded positions, and would dominate any norm
_MAX_QUANTIZED_MASKED_LOGIT = -1e4
_MAX_CLASS_SCORE_ERROR_FACTOR = 10  # times the tolerance; bounds the error of scores whose decisions agree
_MAX_TIE_MARGIN_FRACTION = 0.25  # of the mean margin between the two most probable classes

_COUNT_MEASURE = "fraction of differing elements"

_measured_errors: contextvars.ContextVar[list[MeasuredError]] = contextvars.ContextVar("measured_errors")
_logger = logging.getLogger(__name__)


class MismatchError(ExportError):
    """An output differs from Keras's by more than the tolerance."""


class ScoreKind(enum.Enum):
    """What is known about whether a float output contains class scores."""

    NOT_SCORES = enum.auto()
    POSSIBLE_LOGITS = enum.auto()  # a linear output of a model that has no loss
    LOGITS = enum.auto()
    PROBABILITIES = enum.auto()


@dataclasses.dataclass(frozen=True)
class QuantizedOutput:
    """The valid positions of one output, pooled over several batches.

    Attributes:
        name: The output's name.
        actual: The export's values for each batch, with shape (positions, size of the last axis).
        expected: Keras's values, with the same shapes.
    """

    name: str
    actual: Sequence[np.ndarray]
    expected: Sequence[np.ndarray]


@contextlib.contextmanager
def collect_errors() -> Iterator[list[MeasuredError]]:
    """Yields a list that receives the error of each comparison that passes inside the `with` block."""
    errors: list[MeasuredError] = []
    token = _measured_errors.set(errors)
    try:
        yield errors
    finally:
        _measured_errors.reset(token)


def record_error(name: str, error: float, measure: str, tolerance: float) -> None:
    """Adds an accepted error to the list of the enclosing `collect_errors`, if there is one."""
    _measured_errors.get([]).append(MeasuredError(name, measure, float(error), tolerance))


def require_same_shape(name: str, actual: np.ndarray, expected: np.ndarray) -> None:
    """Raises `ExportError` if the shapes differ."""
    if actual.shape != expected.shape:
        raise ExportError(f"output '{name}' has shape {actual.shape}, but {expected.shape} in Keras")


def is_discrete(array: np.ndarray) -> bool:
    """Returns whether the array contains integers, booleans or strings."""
    return array.dtype.kind in "biuOS"


def compare_float32(name: str, actual: np.ndarray, expected: np.ndarray, tolerance: float) -> None:
    """Raises `MismatchError` unless every element matches. Elements for which Keras computes NaN are ignored.

    Args:
        name: The output's name.
        actual: The export's output.
        expected: Keras's output.
        tolerance: For floats, the maximum absolute error, relative to the largest magnitude if that is above 1.
            For discrete values, the maximum fraction of elements that differ.
    """
    require_same_shape(name, actual, expected)
    if is_discrete(expected):
        mismatch_count = int(np.count_nonzero(actual != expected))
        if mismatch_count > tolerance * expected.size:
            raise _create_count_error(name, mismatch_count, expected.size, tolerance)
        record_error(name, mismatch_count / max(expected.size, 1), _COUNT_MEASURE, tolerance)
        return
    is_defined = ~np.isnan(expected)
    actual = actual[is_defined].astype(np.float64)
    expected = expected[is_defined].astype(np.float64)
    scale = np.abs(expected[_is_finite_and_unmasked(expected)]).max(initial=1.0)
    differs = actual != expected  # which excludes equal infinities
    with np.errstate(invalid="ignore"):
        errors = np.abs(actual[differs] - expected[differs]) / np.maximum(np.abs(expected[differs]), scale)
    _require_within_tolerance(name, errors.max(initial=0.0), "maximum error", tolerance)


def compare_quantized(
    output: QuantizedOutput, kind: ScoreKind, tolerance: float, use_percentile: bool, min_scale: float = 0.0
) -> None:
    """Raises `MismatchError` unless the output matches by a measure that fits its kind.

    Args:
        output: The values to compare.
        kind: Whether the last axis contains class scores.
        tolerance: The limit of each measure.
        use_percentile: Whether the error is the 99th percentile of the absolute errors, which detects an error in
            a few channels. Otherwise it is their root mean square (RMS).
        min_scale: A lower bound on the RMS magnitude to which the error is relative.
    """
    actual = np.concatenate([array.ravel() for array in output.actual])
    expected = np.concatenate([array.ravel() for array in output.expected])
    if is_discrete(expected):
        mismatch_count = int(np.count_nonzero(actual != expected))
        if mismatch_count > _get_max_mismatch_count(expected.size, tolerance):
            raise _create_count_error(output.name, mismatch_count, expected.size, tolerance)
        record_error(output.name, mismatch_count / max(expected.size, 1), _COUNT_MEASURE, tolerance)
        return
    if not (actual[expected <= _MASKED_LOGIT] <= _MAX_QUANTIZED_MASKED_LOGIT).all():
        raise MismatchError(f"output '{output.name}' has unmasked values at positions that Keras masks")
    is_compared = _is_finite_and_unmasked(expected)
    if not is_compared.any():
        return
    errors = np.abs(actual[is_compared].astype(np.float64) - expected[is_compared])
    absolute_error = np.percentile(errors, 99) if use_percentile and np.isfinite(errors).all() else compute_rms(errors)
    error = float(absolute_error) / max(compute_scale(output), min_scale, 1e-12)
    measure = "relative 99th-percentile error" if use_percentile else "relative RMS error"
    if kind == ScoreKind.NOT_SCORES or not error <= _MAX_CLASS_SCORE_ERROR_FACTOR * tolerance:
        _require_within_tolerance(output.name, error, measure, tolerance)
        return
    is_close = error <= tolerance and (kind == ScoreKind.PROBABILITIES or _compute_centered_error(output) <= tolerance)
    if kind == ScoreKind.POSSIBLE_LOGITS and is_close:
        record_error(output.name, error, measure, tolerance)
        return
    _compare_class_scores(output, kind, tolerance, compare_decisions=not is_close)
    if kind == ScoreKind.POSSIBLE_LOGITS and error > tolerance:
        _logger.warning(
            "The quantized output '%s' was verified as class logits: its probabilities and decisions match "
            "Keras's. Its raw values differ by %.2g (%s), which matters if it is a regression output.",
            output.name,
            error,
            measure,
        )


def compute_scale(output: QuantizedOutput) -> float:
    """Returns the RMS magnitude of Keras's values, or 0 for a discrete output."""
    expected = np.concatenate([array.ravel() for array in output.expected])
    return 0.0 if is_discrete(expected) else compute_rms(expected[_is_finite_and_unmasked(expected)])


def compute_rms(values: np.ndarray) -> float:
    """Returns the root mean square, or 0 for an empty array."""
    return math.sqrt(np.square(values, dtype=np.float64).sum() / max(values.size, 1))


def _compute_centered_error(output: QuantizedOutput) -> float:
    """Returns the relative RMS error without each row's mean, which affects no decision but inflates the magnitude."""
    actual = np.concatenate(output.actual)
    expected = np.concatenate(output.expected)
    is_compared = _is_finite_and_unmasked(expected).all(axis=1)
    if expected.shape[1] == 1 or not is_compared.any():
        return 0.0
    errors = actual[is_compared] - expected[is_compared]
    return compute_rms(errors.std(axis=1)) / max(compute_rms(expected[is_compared].std(axis=1)), 1e-12)


def _compare_class_scores(output: QuantizedOutput, kind: ScoreKind, tolerance: float, compare_decisions: bool) -> None:
    expected_scores = np.concatenate(output.expected)
    is_defined = ~np.isnan(expected_scores).any(axis=1) & _is_finite_and_unmasked(expected_scores).any(axis=1)
    if not is_defined.any():
        return
    actual = _to_probabilities(np.concatenate(output.actual)[is_defined], kind)
    expected = _to_probabilities(expected_scores[is_defined], kind)
    mean_distance = np.abs(actual - expected).sum(axis=1).mean() / 2
    _require_within_tolerance(output.name, mean_distance, "total variation distance of its probabilities", tolerance)
    if not compare_decisions:
        return
    mismatch_count = _count_changed_decisions(actual, expected, tolerance)
    if mismatch_count > _get_max_mismatch_count(len(expected), tolerance):
        raise MismatchError(
            f"output '{output.name}' selects another class than Keras in {mismatch_count} of "
            f"{len(expected)} decisions, not counting near ties; tolerance={tolerance:g}"
        )


def _count_changed_decisions(actual: np.ndarray, expected: np.ndarray, tolerance: float) -> int:
    """Counts the rows of probabilities in which the export selects a class that Keras ranks clearly below its best."""
    second_best, best = np.partition(expected, -2, axis=1)[:, -2:].T
    selected = expected[np.arange(len(expected)), actual.argmax(axis=1)]
    # A total variation distance of `tolerance` can reverse a margin of twice that. The second bound keeps the check
    # effective for an output whose probabilities are all nearly uniform, such as small regression values.
    max_tie_margin = min(2 * tolerance, _MAX_TIE_MARGIN_FRACTION * (best - second_best).mean())
    return int(np.count_nonzero(best - selected > max_tie_margin))


def _to_probabilities(scores: np.ndarray, kind: ScoreKind) -> np.ndarray:
    if kind == ScoreKind.PROBABILITIES:
        return scores
    if scores.shape[1] == 1:  # the logit of a binary classifier
        scores = np.concatenate([np.zeros_like(scores), scores], axis=1)
    exponentials = np.exp(scores - scores.max(axis=1, keepdims=True))
    return np.asarray(exponentials / exponentials.sum(axis=1, keepdims=True))


def _is_finite_and_unmasked(values: np.ndarray) -> np.ndarray:
    return np.asarray(np.isfinite(values) & (values > _MASKED_LOGIT))


def _get_max_mismatch_count(count: int, tolerance: float) -> int:
    """Allows about one standard deviation above the tolerated fraction, because a small batch is a noisy estimate."""
    return round(tolerance * count + math.sqrt(tolerance * count))


def _require_within_tolerance(name: str, error: float, measure: str, tolerance: float) -> None:
    if not error <= tolerance:
        raise MismatchError(f"output '{name}' differs from Keras by {error:.3g} ({measure}); tolerance={tolerance:g}")
    record_error(name, error, measure, tolerance)


def _create_count_error(name: str, mismatch_count: int, count: int, tolerance: float) -> MismatchError:
    return MismatchError(
        f"output '{name}' differs from Keras in {mismatch_count} of {count} elements; tolerance={tolerance:g}"
    )
