"""Region captioners ignore the values of the regions beyond `region_count`."""

import numpy as np
import pytest
import tensorflow as tf

from support.conformance import collect_model_cases

REGION_INPUT_NAMES = {"region_features", "boxes", "confidences", "masks"}
CASES = [case for case in collect_model_cases() if case.builder in ("up-down", "gcn-lstm", "hip")]


@pytest.mark.integration
@pytest.mark.parametrize("case", CASES, ids=str)
def test_nan_in_padded_regions_changes_no_gradient(case):
    model = case.build_model()
    source = case.make_source(model, lengths=[2], padded_length=4)

    def compute_gradients():
        inputs = [tf.constant(source[spec.name]) for spec in model.encoder.inputs]
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(model([*inputs, tf.constant([[1, 4, 5]])])[..., 3])
        return [tf.convert_to_tensor(gradient) for gradient in tape.gradient(loss, model.trainable_weights)]

    expected_gradients = compute_gradients()
    for name in REGION_INPUT_NAMES & source.keys():
        source[name][:, 2:] = np.nan
    for actual, expected in zip(compute_gradients(), expected_gradients, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5, equal_nan=False)
