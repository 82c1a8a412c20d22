"""Decides whether TF Serving may batch a version's requests, by running them merged as the server merges them."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf

from keras_align.errors import UserError
from keras_align.exporting.saved_model.requests import build_request
from keras_align.exporting.saved_model.session import SavedModelSession
from keras_align.exporting.saved_model.signatures import DEFAULT_SIGNATURE, Signature
from keras_align.runtime.batching import pad_to_shape
from keras_align.runtime.tokenizer import Tokenizer
from keras_align.types import Arrays

_TOLERANCE = 1e-4  # times the output's largest magnitude, where that is above 1
_MAX_SAMPLE_COUNT = 3
_MAX_TOKEN_COUNT = 32


def find_reason_not_to_batch(
    session: SavedModelSession,
    signatures: Mapping[str, Signature],
    samples: Sequence[Arrays],
    tokenizer: Tokenizer | None,
) -> str | None:
    """Checks that batching changes no response and fails no request, in any signature.

    Args:
        session: The loaded version.
        signatures: Its signatures by name.
        samples: Batches of the model's inputs.
        tokenizer: The model's tokenizer, if any.

    Returns:
        The reason why batching must stay disabled, or `None` if it is safe.
    """
    for name, spec in signatures[DEFAULT_SIGNATURE].input_specs.items():
        if not spec.shape.rank or spec.shape[0] is not None:
            return f"the input {name!r} has no dynamic batch axis"
        if not spec.shape[1:].is_fully_defined():
            return (
                f"the input {name!r} varies in size, and the server pads it with its first element, "
                "or fails the batch if it is empty"
            )
    is_forward_pass = session.manifest.search is None
    if is_forward_pass:
        for name, info in session.manifest.outputs.items():
            if not info.shape or None in info.shape[1:]:
                return f"the output {name!r} has no batch axis, or a size that depends on the batch"

    small_samples = _split_samples(samples, has_dynamic_width=_has_dynamic_width(signatures))
    if len(small_samples) < 2:
        return "the export was checked on only one distinct row; pass a larger `sample`"
    for signature_name, signature in signatures.items():
        requests = [build_request(signature, sample, tokenizer) for sample in small_samples]
        if reason := _compare_batched_responses(session, signature_name, requests):
            return reason
    return None


def _has_dynamic_width(signatures: Mapping[str, Signature]) -> bool:
    return "ids" in signatures and signatures["ids"].input_specs["source"].shape[1] is None


def _split_samples(samples: Sequence[Arrays], has_dynamic_width: bool) -> list[Arrays]:
    """Returns distinct batches of one or two rows. With `has_dynamic_width`, their token ids differ in width."""
    batches = [
        {name: array[rows] for name, array in sample.items()}
        for sample, rows in itertools.product(samples[:_MAX_SAMPLE_COUNT], (slice(0, 1), slice(1, 3)))
    ]
    if has_dynamic_width:
        widths = itertools.cycle((2, _MAX_TOKEN_COUNT))
        batches = [
            {name: array[:, :width] if array.ndim > 1 else array for name, array in batch.items()}
            for batch, width in zip(batches, widths, strict=False)
        ]
    distinct_batches: list[Arrays] = []
    for batch in batches:
        is_new = not any(all(np.array_equal(batch[name], seen[name]) for name in batch) for seen in distinct_batches)
        if is_new and _count_rows(batch):
            distinct_batches.append(batch)
    return distinct_batches


def _compare_batched_responses(session: SavedModelSession, signature_name: str, requests: list[Arrays]) -> str | None:
    # An invalid request must not fail or change the others. Its NaNs also expose any mixing of rows.
    invalid_request = {name: _fill_with_invalid_values(array) for name, array in requests[0].items()}
    batch = _merge_requests([*requests, invalid_request])
    try:
        batch_outputs = session.run_signature(signature_name, batch)
        expected_responses = [session.run_signature(signature_name, request) for request in requests]
    except (UserError, tf.errors.OpError):
        return "one invalid request, such as an id outside the vocabulary, would fail its whole batch"
    for name, output in batch_outputs.items():
        if output.shape[:1] != (_count_rows(batch),):
            return f"the output {name!r} does not have one row per input row"
        row_ends = np.cumsum([_count_rows(request) for request in requests])
        for actual, response in zip(np.split(output, row_ends)[:-1], expected_responses, strict=True):
            if not _is_equal_except_padding(actual, response[name]):
                return f"the output {name!r} of a request depends on the other requests in its batch"
    return None


def _merge_requests(requests: Sequence[Arrays]) -> Arrays:
    """Applies `pad_variable_length_inputs`: each tensor is padded with its own first element."""
    batch = {}
    for name in requests[0]:
        arrays = [request[name] for request in requests]
        row_shape = np.max([array.shape for array in arrays], axis=0)[1:]
        batch[name] = np.concatenate([pad_to_shape(array, (len(array), *row_shape), array.flat[0]) for array in arrays])
    return batch


def _fill_with_invalid_values(array: np.ndarray) -> np.ndarray:
    dtype = tf.as_dtype(array.dtype)
    if dtype == tf.string:
        return np.full(array.shape, b"\xff", object)
    if dtype.is_integer:
        return np.full_like(array, min(dtype.max, tf.int32.max))
    return np.full_like(array, np.nan) if dtype.is_floating else array


def _is_equal_except_padding(actual: np.ndarray, expected: np.ndarray) -> bool:
    """Generation's outputs are padded to the longest in their batch, and come with their lengths."""
    actual = actual[tuple(map(slice, expected.shape))]
    if actual.shape != expected.shape or not tf.as_dtype(expected.dtype).is_floating:
        return np.array_equal(actual, expected)
    actual = actual.astype(np.float64)
    expected = expected.astype(np.float64)
    tolerance = _TOLERANCE * np.abs(expected[np.isfinite(expected)]).max(initial=1.0)
    return np.allclose(actual, expected, rtol=0, atol=tolerance, equal_nan=True)


def _count_rows(batch: Arrays) -> int:
    return len(next(iter(batch.values())))
