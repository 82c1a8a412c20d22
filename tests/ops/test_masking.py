import numpy as np
import pytest
from keras import ops

from keras_align.ops.masking import masked_mean, masked_softmax, sanitize_padding, zero_padding
from support.autodiff import compute_gradients, convert_to_numpy

PADDED_SEQUENCE = np.array([[[1e6], [3.0], [-1e10], [np.inf], [np.nan]]], "float32")
MASK = np.array([[True, False, False, False, False]])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_softmax_handles_low_scores_and_empty_rows(dtype):
    scores = np.array([[-100, -101, 50], [-100, -100, -100]], "float32")
    mask = np.array([[True, True, False], [False, False, False]])

    def compute_weights(scores):
        return ops.cast(masked_softmax(ops.cast(scores, dtype), mask), "float32")

    np.testing.assert_allclose(convert_to_numpy(compute_weights(scores)), [[0.731, 0.269, 0], [0, 0, 0]], atol=3e-3)
    (gradient,) = compute_gradients(lambda scores: compute_weights(scores)[:, 0], scores)
    assert np.isfinite(convert_to_numpy(gradient)).all()


@pytest.mark.parametrize(
    ("function", "expected"),
    [(zero_padding, [1e6, 0, 0, 0, 0]), (sanitize_padding, [1e6, 3, 0, 0, 0]), (masked_mean, [1e6])],
)
def test_non_finite_padding_is_removed(function, expected):
    output = function(ops.convert_to_tensor(PADDED_SEQUENCE), MASK)
    np.testing.assert_array_equal(convert_to_numpy(output).ravel(), expected)


def test_sanitize_padding_keeps_nan_at_valid_positions():
    output = sanitize_padding(ops.convert_to_tensor(PADDED_SEQUENCE), np.ones_like(MASK))
    np.testing.assert_array_equal(convert_to_numpy(output), PADDED_SEQUENCE)
