"""Verifies that an export, run in its own runtime, computes the same outputs as Keras."""

import abc
import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from keras_align.errors import ExportError
from keras_align.exporting import comparison
from keras_align.exporting.axis_names import name_dynamic_axes
from keras_align.exporting.comparison import MismatchError, QuantizedOutput, ScoreKind
from keras_align.exporting.functions import ForwardFunction, ReferenceBatch
from keras_align.exporting.references import ReferenceBuilder
from keras_align.exporting.samples import Axis
from keras_align.models.traversal import list_loss_names
from keras_align.runtime.manifest import MeasuredError
from keras_align.types import Arrays, RunFunction

FLOAT32_TOLERANCE = 1e-4
MAX_TIE_FRACTION = 0.125  # the fraction of search results that may differ from Keras's, because of near ties
# Rounding errors in position angles and recurrent states grow with the length, and one row is a noisy estimate.
LONG_FLOAT32_TOLERANCE_FACTOR = 10
LONG_QUANTIZED_TOLERANCE_FACTOR = 2

_CompareBatch = Callable[[RunFunction, ReferenceBatch], None]

_logger = logging.getLogger(__name__)


class ExportVerifier(abc.ABC):
    """Holds the verification inputs and Keras's outputs for them, which all formats share.

    Args:
        function: The function that is exported.
        user_batch: The `sample` argument of `ka.export`, as arrays by input name.
        max_length: An upper bound on the size of the inputs' dynamic axes.
        tolerances: Overrides the default tolerance for each value of `quantize`; the key `None` is float32.

    Attributes:
        short_batches: The short batches, with Keras's outputs.
        samples: The inputs of the short batches. They contain the user's data if `user_batch` is given.
    """

    default_tolerances: Mapping[str | None, float]

    def __init__(
        self,
        function: ForwardFunction,
        user_batch: Arrays | None = None,
        max_length: int | None = None,
        tolerances: Mapping[str | None, float] | None = None,
    ) -> None:
        self.function = function
        self._tolerances = {**self.default_tolerances, **(tolerances or {})}
        self._has_user_sample = user_batch is not None
        self._builder = ReferenceBuilder(function, user_batch, max_length)
        self.short_batches = self._builder.build_short_batches()
        self._require_defined_outputs()
        self._random_id_batches = self._builder.build_random_id_batches()
        self._long_batches = self._builder.build_long_batches()
        self.samples = [batch.inputs for batch in self.short_batches]

    def get_synthetic_sample(self) -> Arrays | None:
        """Returns a small batch that contains none of the user's data, or `None` if the model accepts no such batch."""
        if self._has_user_sample:
            return self._builder.build_synthetic_inputs()
        return min(self.samples, key=lambda inputs: sum(array.size for array in inputs.values()))

    def verify(self, run: RunFunction, quantize: str | None = None, padded: bool = False) -> MeasuredError:
        """Raises `ExportError` unless an export matches Keras.

        Args:
            run: The export, loaded in its own runtime.
            quantize: The storage type of its weights, or `None` for float32.
            padded: Whether its outputs have a static shape, which may exceed the shape of Keras's.

        Returns:
            The error that came closest to its tolerance.
        """
        run_checked = functools.partial(self._run_export, run)
        try:
            with comparison.collect_errors() as errors:
                if quantize is None:
                    self._verify_float32(run_checked, self._tolerances[None], padded)
                else:
                    self._verify_quantized(run_checked, self._tolerances[quantize], quantize)
        except MismatchError as error:
            advice = "If this difference is acceptable, pass a larger `tolerance=` (`--tolerance`)."
            if not self._has_user_sample:
                advice += " The inputs were random; pass `sample=` to measure it on real ones."
            elif quantize is not None:
                advice += " It was measured on `sample=`; more rows give a more reliable estimate."
            raise MismatchError(f"{error}. {advice}") from None
        if not errors:
            raise ExportError("its outputs contain no finite value to compare; pass `sample=` with real inputs")
        return max(errors, key=lambda measured: (measured.value / measured.tolerance, -measured.tolerance))

    def name_dynamic_axes(self) -> dict[Axis, str]:
        """Returns a name for each dynamic axis of the inputs and outputs. Axes of equal size share one."""
        return name_dynamic_axes(self.function, [*self.short_batches, *self._long_batches], self._builder.axis_groups)

    @abc.abstractmethod
    def _verify_float32(self, run: RunFunction, tolerance: float, padded: bool) -> None:
        """Raises `MismatchError` unless a float32 export matches."""

    @abc.abstractmethod
    def _verify_quantized(self, run: RunFunction, tolerance: float, quantize: str) -> None:
        """Raises `MismatchError` unless a quantized export matches."""

    def _run_export(self, run: RunFunction, inputs: Mapping[str, np.ndarray]) -> Arrays:
        outputs = {name: np.asarray(output) for name, output in run(inputs).items()}
        expected_names = self.short_batches[0].outputs.keys()
        if outputs.keys() != expected_names:
            raise ExportError(f"its outputs are {sorted(outputs)}, but {sorted(expected_names)} in Keras")
        return outputs

    def _require_defined_outputs(self) -> None:
        for name in self.short_batches[0].outputs:
            outputs = [batch.outputs[name] for batch in self.short_batches if batch.outputs[name].size]
            if outputs and all(x.dtype.kind == "f" and np.isnan(x).all() for x in outputs):
                raise ExportError(
                    f"The Keras model's output '{name}' is NaN for every input that verifies its export; "
                    "pass `sample=` with inputs for which it is defined."
                )


class ForwardVerifier(ExportVerifier):
    """Verifies the export of a forward pass. The arguments are those of `ExportVerifier`."""

    default_tolerances = {None: FLOAT32_TOLERANCE, "float16": 0.01, "int8": 0.05}  # noqa: RUF012

    def _verify_float32(self, run: RunFunction, tolerance: float, padded: bool) -> None:
        for batch in (*self.short_batches, *self._random_id_batches):
            _compare_float32_batch(run, batch, tolerance)
        compare_batch = functools.partial(_compare_float32_batch, tolerance=LONG_FLOAT32_TOLERANCE_FACTOR * tolerance)
        self._verify_long_batches(run, compare_batch, LONG_FLOAT32_TOLERANCE_FACTOR)

    def _verify_quantized(self, run: RunFunction, tolerance: float, quantize: str) -> None:
        use_percentile = quantize == "float16"
        short_outputs = _pool_valid_positions(run, self.short_batches)
        kinds = {output.name: self._get_score_kind(output) for output in short_outputs}
        for output in short_outputs:
            comparison.compare_quantized(output, kinds[output.name], tolerance, use_percentile)
        scales = {output.name: comparison.compute_scale(output) for output in short_outputs}
        long_tolerance = LONG_QUANTIZED_TOLERANCE_FACTOR * tolerance

        def compare_batch(run: RunFunction, batch: ReferenceBatch) -> None:
            for output in _pool_valid_positions(run, [batch]):
                kind = kinds[output.name]
                comparison.compare_quantized(output, kind, long_tolerance, use_percentile, scales[output.name])

        self._verify_long_batches(run, compare_batch, LONG_QUANTIZED_TOLERANCE_FACTOR)

    def _verify_long_batches(self, run: RunFunction, compare_batch: _CompareBatch, tolerance_factor: int) -> None:
        for batch in self._long_batches:
            with long_input_context(batch, tolerance_factor):
                try:
                    compare_batch(run, batch)
                except MismatchError:
                    if not self._is_ill_conditioned(batch, compare_batch):
                        raise
                    _logger.warning(
                        "The export is not verified for inputs of shapes %s: at that length, rounding errors alone "
                        "change the Keras model's outputs by more than the tolerance.",
                        _get_input_shapes(batch),
                    )

    def _is_ill_conditioned(self, batch: ReferenceBatch, compare_batch: _CompareBatch) -> bool:
        """Returns whether no runtime could match Keras on `batch`, as is the case for a chaotic recurrence."""
        try:
            compare_batch(self.function.call_with_rounding_noise, batch)
        except MismatchError:
            return True
        return False

    def _get_score_kind(self, output: QuantizedOutput) -> ScoreKind:
        spec = self.function.output_specs[output.name]
        if not spec.dtype.is_floating or (spec.shape.rank or 0) < 2 or spec.shape[-1] is None:
            return ScoreKind.NOT_SCORES
        class_count = spec.shape[-1]
        scores = np.concatenate(output.expected)
        if class_count > 1 and (scores >= 0).all() and np.allclose(scores.sum(axis=1), 1, atol=1e-3):
            return ScoreKind.PROBABILITIES
        loss_names = list_loss_names(self.function.model)
        is_classification_loss = ["crossentropy" in name.lower() for name in loss_names]
        if not self.function.is_linear_output(output.name) or (loss_names and not any(is_classification_loss)):
            return ScoreKind.NOT_SCORES
        if len(self.function.output_specs) == 1 and any(is_classification_loss):
            return ScoreKind.LOGITS
        return ScoreKind.POSSIBLE_LOGITS if class_count > 1 else ScoreKind.NOT_SCORES


@contextlib.contextmanager
def long_input_context(batch: ReferenceBatch, tolerance_factor: int) -> Iterator[None]:
    """Adds the shapes of a long batch to the message of a `MismatchError`."""
    try:
        yield
    except MismatchError as error:
        shapes = _get_input_shapes(batch)
        raise MismatchError(
            f"{error} ({tolerance_factor} times that of short inputs) for long inputs of shapes {shapes}"
        ) from None


def _get_input_shapes(batch: ReferenceBatch) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in batch.inputs.items()}


def _compare_float32_batch(run: RunFunction, batch: ReferenceBatch, tolerance: float) -> None:
    outputs = run(batch.inputs)
    for name, expected in batch.outputs.items():
        comparison.compare_float32(name, outputs[name], expected, tolerance)


def _pool_valid_positions(run: RunFunction, batches: Sequence[ReferenceBatch]) -> list[QuantizedOutput]:
    """Runs the export, and collects each output's values at the positions that its Keras mask marks as valid."""
    batch_outputs = [run(batch.inputs) for batch in batches]
    pooled_outputs = []
    for name in batches[0].outputs:
        actual = []
        expected = []
        for outputs, batch in zip(batch_outputs, batches, strict=True):
            comparison.require_same_shape(name, outputs[name], batch.outputs[name])
            actual.append(select_valid_positions(outputs[name], batch.masks.get(name)))
            expected.append(select_valid_positions(batch.outputs[name], batch.masks.get(name)))
        pooled_outputs.append(QuantizedOutput(name, actual, expected))
    return pooled_outputs


def select_valid_positions(output: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
    """Returns the values that `mask` keeps, with shape (positions, size of the last axis)."""
    has_mask = mask is not None and mask.shape == output.shape[: mask.ndim]
    valid_values = output[np.asarray(mask, bool)] if has_mask else output
    last_axis_size = valid_values.shape[-1] if valid_values.ndim > 1 else 1
    return valid_values.reshape(-1, max(last_axis_size, 1))
