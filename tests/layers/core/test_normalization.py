import numpy as np
from keras import ops

from keras_align import layers as L
from support.autodiff import compute_gradients, convert_to_numpy
from support.formulas import build_with_random_weights, draw_normal, layer_norm


def test_layer_norm_matches_formula():
    x = draw_normal(2, 3, 8)
    layer = build_with_random_weights(L.LayerNorm(), x)
    np.testing.assert_allclose(convert_to_numpy(layer(x)), layer_norm(x, layer), atol=1e-5)


def test_closed_form_gradient_matches_autodiff():
    x = draw_normal(2, 3, 8)
    upstream = draw_normal(2, 3, 8, seed=1)
    layer = build_with_random_weights(L.LayerNorm(), x)

    def compute_layer_gradients(training):
        def compute_loss(x, gamma, beta):
            output, _ = layer.stateless_call([gamma, beta], [], x, training=training)
            return ops.multiply(output, upstream)

        return convert_to_numpy(compute_gradients(compute_loss, x, *layer.get_weights()))

    for actual, expected in zip(compute_layer_gradients(True), compute_layer_gradients(False), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)
