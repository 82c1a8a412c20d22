"""`RelationClassifier` against its formula, its invariances and its input validation."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

import keras_align as ka
from support.execution_modes import assert_second_batch_item_is_rejected

BOXES = np.array([[[10, 20, 60, 90], [30, 5, 200, 40], [70, 70, 70, 70], [0, 0, 0, 0]]], np.float32)
CLASSES = np.array([[1, 2, 0, 1]], np.int32)


@pytest.fixture(scope="module")
def layer():
    keras.utils.set_random_seed(0)
    return ka.layers.RelationClassifier(["person", "horse"], ["ride", "near"], width=8, embedding_width=3)


def test_logits_match_the_formula_with_the_subject_first(layer):
    logits = layer(BOXES, CLASSES)
    # The union of boxes 0 and 1 is 190 by 85, with its origin at (10, 5).
    union_size = np.array([190, 85])
    corners = (BOXES[0, :2].reshape(4, 2) - (10, 5)) / union_size
    intersection = 30 * 20
    subject_area = 50 * 70
    object_area = 170 * 35
    overlaps = intersection / np.array([subject_area, object_area, subject_area + object_area - intersection])
    log_sizes = np.log([(50, 70) / union_size, (170, 35) / union_size, union_size / 190])
    geometry = [*(2 * corners - 1).ravel(), *((30, 20) / union_size), *overlaps, *log_sizes.ravel()]
    subject_embedding = layer.subjects.numpy()[1]
    object_embedding = layer.objects.numpy()[2]
    features = np.concatenate([subject_embedding, object_embedding, subject_embedding * object_embedding, geometry])
    projections = (layer.from_subject, layer.from_object, layer.from_pair)
    input_kernel = np.concatenate([projection.kernel.numpy() for projection in projections])
    hidden = np.maximum(np.maximum(features @ input_kernel, 0) @ layer.hidden.kernel.numpy(), 0)
    np.testing.assert_allclose(logits[0, 0, 1], hidden @ layer.to_logits.kernel.numpy(), atol=1e-5)


@given(scale=st.sampled_from([2**-7, 0.5, 3, 64]), shift=st.integers(-50, 50), order=st.permutations(range(4)))
def test_logits_are_finite_and_invariant_to_scale_translation_and_order(layer, scale, shift, order):
    expected = layer(BOXES, CLASSES).numpy()[:, order][:, :, order]
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(layer((BOXES[:, order] + shift) * scale, CLASSES[:, order]), expected, atol=1e-4)


@pytest.mark.integration
def test_out_of_range_classes_are_rejected(layer):
    classes = np.array([[1, 2], [-1, 3]], "int32")
    assert_second_batch_item_is_rejected(layer, (BOXES.reshape(2, 2, 4), classes), "`classes` must")


def test_output_and_gradients_ignore_masked_regions(layer):
    classes = np.array([[1, 2, 99]])
    boxes = BOXES[:, :3].copy()
    boxes[:, 2] = np.nan
    with tf.GradientTape(persistent=True) as tape:
        expected = layer(boxes[:, :2], classes[:, :2])
        actual = layer(boxes, classes, boxes_mask=np.array([[True, True, False]]))[:, :2, :2]
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    for weight in layer.trainable_weights:
        actual_gradient = tf.convert_to_tensor(tape.gradient(actual, weight))
        np.testing.assert_allclose(actual_gradient, tf.convert_to_tensor(tape.gradient(expected, weight)), atol=1e-5)
