"""`RegionPooling` and `RegionEmbedding` against NumPy implementations."""

import numpy as np
import pytest
import tensorflow as tf

from keras_align import layers as L
from support.formulas import apply_dense, build_with_random_weights, draw_normal

GRID = draw_normal(1, 2, 4, 3)
IMAGE_SIZE = np.array([[40, 20]], "float32")
BOXES = np.array([[[5, 2, 32, 14], [15, 15, 15, 15], [-9, -9, 90, 90]]], "float32")
FEATURES = draw_normal(1, 3, 6)
CLASSES = np.array([[2, 0, 7]], "int32")
CONFIDENCES = np.array([[0.5, 0.9, 0.9]], "float32")
MASK = np.array([[True, True, False]])


def fill_last_region(array, value):
    filled = array.copy()
    filled[:, -1] = value
    return filled


def test_pooling_averages_pixels_and_handles_empty_boxes_and_masks():
    pixels = GRID[0].repeat(10, axis=0).repeat(10, axis=1)
    expected = [pixels[2:14, 5:32].mean((0, 1)), GRID[0, 1, 1], pixels.mean((0, 1))]
    np.testing.assert_allclose(L.RegionPooling()(BOXES, IMAGE_SIZE, GRID)[0], expected, atol=1e-2)

    masks = np.zeros((1, 3, 2, 4), "float32")
    masks[0, 0, 0, :2] = [0.75, 0.25]
    expected[0] = 0.75 * GRID[0, 0, 0] + 0.25 * GRID[0, 0, 1]
    np.testing.assert_allclose(L.RegionPooling()(BOXES, IMAGE_SIZE, GRID, masks)[0], expected, atol=1e-2)


def test_pooling_rejects_masks_on_a_transposed_grid():
    with pytest.raises(ValueError, match=r"masks.shape=\(1, 3, 4, 2\)"):
        L.RegionPooling()(BOXES, IMAGE_SIZE, GRID, np.ones((1, 3, 4, 2), "float32"))


@pytest.mark.parametrize("padding_value", [np.nan, np.inf])
def test_pooling_output_and_gradient_ignore_masked_regions(padding_value):
    grid = tf.Variable(GRID)
    masks = np.abs(draw_normal(1, 3, 2, 4))
    padded_boxes = fill_last_region(BOXES, padding_value)
    padded_masks = fill_last_region(masks, padding_value)
    with tf.GradientTape(persistent=True) as tape:
        expected = L.RegionPooling()(BOXES[:, :2], IMAGE_SIZE, grid, masks[:, :2])
        actual = L.RegionPooling()(padded_boxes, IMAGE_SIZE, grid, padded_masks, boxes_mask=MASK)[:, :2]
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    np.testing.assert_allclose(tape.gradient(actual, grid), tape.gradient(expected, grid), atol=1e-5)


def test_embedding_matches_reference_and_ignores_unknown_classes():
    inputs = (FEATURES, BOXES, IMAGE_SIZE, CLASSES, CONFIDENCES)
    layer = build_with_random_weights(L.RegionEmbedding(5, num_classes=3), *inputs)
    normalized_boxes = np.clip(BOXES[0] / [40, 20, 40, 20], 0, 1)
    areas = np.prod(normalized_boxes[:, 2:] - normalized_boxes[:, :2], axis=1, keepdims=True)
    expected = apply_dense(layer.projection, np.concatenate([FEATURES[0], normalized_boxes, areas], axis=1))
    expected[0] += 0.5 * layer.table.numpy()[1]
    np.testing.assert_allclose(layer(*inputs)[0], np.maximum(expected, 0), atol=1e-5)


def test_embedding_output_and_gradients_ignore_masked_regions():
    layer = L.RegionEmbedding(5, num_classes=9)
    features, boxes, confidences = (fill_last_region(array, np.nan) for array in (FEATURES, BOXES, CONFIDENCES))
    with tf.GradientTape(persistent=True) as tape:
        expected = layer(FEATURES[:, :2], BOXES[:, :2], IMAGE_SIZE, CLASSES[:, :2], CONFIDENCES[:, :2])
        actual = layer(features, boxes, IMAGE_SIZE, CLASSES, confidences, features_mask=MASK)[:, :2]
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    for weight in layer.trainable_weights:
        actual_gradient = tf.convert_to_tensor(tape.gradient(actual, weight))
        np.testing.assert_allclose(actual_gradient, tf.convert_to_tensor(tape.gradient(expected, weight)), atol=1e-5)
