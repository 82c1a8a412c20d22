"""`SoftAttention` over a grid of image features."""

import keras
import numpy as np
import pytest

from keras_align import layers as L
from support.autodiff import convert_to_numpy
from support.formulas import apply_soft_attention, build_with_random_weights, draw_normal

QUERY = draw_normal(1, 5)
GRID = draw_normal(1, 2, 3, 7)


@pytest.mark.parametrize("score", ["additive", "scaled_dot"])
def test_matches_reference_on_a_grid(score):
    layer = build_with_random_weights(L.SoftAttention(4, score, gate=True), QUERY, GRID)
    context, weights = convert_to_numpy(layer(QUERY, GRID, return_attention_scores=True))
    expected_context, expected_weights = apply_soft_attention(layer, QUERY[0], GRID.reshape(6, 7))
    np.testing.assert_allclose(context[0], expected_context, atol=1e-5)
    np.testing.assert_allclose(weights[0], expected_weights.reshape(2, 3), atol=1e-5)


def test_accepts_a_masked_grid_of_dynamic_size():
    query_input = keras.Input((5,))
    grid_input = keras.Input((None, None, 7))
    layer = L.SoftAttention(4)
    model = keras.Model([query_input, grid_input], layer(query_input, keras.layers.Masking()(grid_input)))
    padded_grid = np.pad(GRID, [(0, 0), (0, 1), (0, 2), (0, 0)])
    expected = convert_to_numpy(layer(QUERY, GRID))
    np.testing.assert_allclose(model.predict_on_batch([QUERY, padded_grid]), expected, atol=1e-5)
