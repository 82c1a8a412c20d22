"""Verifies the export of a search, in which a near tie may legitimately change the result."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from keras_align.data.examples import shift_labels_right
from keras_align.exporting.comparison import MismatchError, compare_float32, record_error
from keras_align.exporting.functions import ReferenceBatch
from keras_align.exporting.verification import (
    FLOAT32_TOLERANCE,
    LONG_FLOAT32_TOLERANCE_FACTOR,
    LONG_QUANTIZED_TOLERANCE_FACTOR,
    MAX_TIE_FRACTION,
    ExportVerifier,
    long_input_context,
)
from keras_align.layers import ShortlistHead
from keras_align.types import Arrays, RunFunction

_MIN_TOKEN_COUNT = 4  # the error of fewer tokens is too noisy an estimate of the mean


class GenerationVerifier(ExportVerifier):
    """Confirms the log-probability of each best result by teacher forcing. In float32, the results must match too.

    The arguments are those of `ExportVerifier`. The tolerance of a quantized export is in nats per token.
    """

    default_tolerances = {None: FLOAT32_TOLERANCE, "float16": 0.02, "int8": 0.1}  # noqa: RUF012

    def _verify_float32(self, run: RunFunction, tolerance: float, padded: bool) -> None:
        row_matches = []
        for batch in (*self.short_batches, *self._random_id_batches):
            outputs = run(batch.inputs)
            compare_float32("log_probs", outputs["log_probs"][:, 0], self._rescore(batch, outputs), tolerance)
            row_matches.append(_compare_matching_rows(outputs, batch.outputs, tolerance, padded))
        long_tolerance = LONG_FLOAT32_TOLERANCE_FACTOR * tolerance
        for batch in self._long_batches:
            outputs = run(batch.inputs)
            with long_input_context(batch, LONG_FLOAT32_TOLERANCE_FACTOR):
                row_matches.append(_compare_matching_rows(outputs, batch.outputs, long_tolerance, padded))
                # Teacher forcing runs eagerly, which is slow on a long source, so it only confirms a near tie.
                if not row_matches[-1].all():
                    rescored = self._rescore(batch, outputs)
                    compare_float32("log_probs", outputs["log_probs"][:, 0], rescored, long_tolerance)
        is_match = np.concatenate(row_matches)
        mismatch_count = np.count_nonzero(~is_match)
        if mismatch_count > max(MAX_TIE_FRACTION, tolerance) * is_match.size:
            raise MismatchError(f"output 'ids' differs from Keras for {mismatch_count} of {is_match.size} inputs")

    def _verify_quantized(self, run: RunFunction, tolerance: float, quantize: str) -> None:
        self._compare_log_probs(run, self.short_batches, tolerance)
        # Pooled with the short batches, an error at the late positions of one long row would be diluted.
        for batch in self._long_batches:
            with long_input_context(batch, LONG_QUANTIZED_TOLERANCE_FACTOR):
                self._compare_log_probs(run, [batch], LONG_QUANTIZED_TOLERANCE_FACTOR * tolerance)

    def _compare_log_probs(self, run: RunFunction, batches: Sequence[ReferenceBatch], tolerance: float) -> None:
        total_error = 0.0
        token_count = 0
        for batch in batches:
            outputs = run(batch.inputs)
            has_same_ids = np.array_equal(outputs["ids"], batch.outputs["ids"])
            expected = batch.outputs["log_probs"][:, 0] if has_same_ids else self._rescore(batch, outputs)
            is_defined = ~np.isnan(expected)
            total_error += np.abs(outputs["log_probs"][:, 0] - expected)[is_defined].sum()
            token_count += outputs["lengths"][is_defined, 0].sum()
        error = total_error / max(token_count, _MIN_TOKEN_COUNT)
        if not error <= tolerance:
            raise MismatchError(
                f"output 'log_probs' differs from Keras by {error:.3f} nats per token; tolerance={tolerance:g}"
            )
        record_error("log_probs", error, "nats per token", tolerance)

    def _rescore(self, batch: ReferenceBatch, outputs: Arrays) -> np.ndarray:
        """Returns Keras's teacher-forced log-probability of each row's best result."""
        model = self.function.model
        sources = [batch.inputs[name] for name in self.function.source_specs]
        ids = outputs["ids"][:, 0]
        is_valid = np.arange(ids.shape[1]) < outputs["lengths"][:, :1]
        target = shift_labels_right(np.where(is_valid, ids, model.special_ids.pad), model.special_ids)
        features = model.features([tf.constant(array) for array in (*sources, target)])
        logits = np.array(model.head(features), np.float32)
        if isinstance(model.head, ShortlistHead):
            for row_logits, source in zip(logits, sources[0], strict=True):
                is_excluded = np.isin(np.arange(row_logits.shape[1]), model.head.allowed(source), invert=True)
                row_logits[:, is_excluded] = -np.inf
            logits = np.concatenate([logits, model.head.compute_tail_logit(features)], axis=2)
        log_probs = tf.gather(tf.nn.log_softmax(logits), ids, batch_dims=2).numpy()
        return np.asarray(np.where(is_valid, log_probs, 0).sum(axis=1))


def _compare_matching_rows(actual: Arrays, expected: Arrays, tolerance: float, padded: bool) -> np.ndarray:
    """Compares every output in the rows whose ids equal Keras's, and returns a boolean index of those rows."""
    step_count = min(actual["ids"].shape[2], expected["ids"].shape[2])
    is_match = np.asarray((actual["ids"][..., :step_count] == expected["ids"][..., :step_count]).all(axis=(1, 2)))
    if padded:
        actual = {name: output[tuple(map(slice, expected[name].shape))] for name, output in actual.items()}
    if actual["ids"].shape == expected["ids"].shape or is_match.all():
        for name in expected:
            compare_float32(name, actual[name][is_match], expected[name][is_match], tolerance)
    return is_match
