"""Compares the gradient of a gradient penalty with finite differences, for layers with a custom or stopped gradient."""

import numpy as np
import pytest
from keras import ops

from keras_align import layers as L
from keras_align.ops import additive_scores
from support.autodiff import compile_function, compute_gradients, convert_to_numpy, differentiate_numerically
from support.formulas import build_with_random_weights, draw_normal

LAYER_FACTORIES = {
    "layer_norm": L.LayerNorm,
    "bahdanau": lambda: L.BahdanauAttention(6),
    "soft_attention": lambda: L.SoftAttention(6),
    "soft_dtw": L.SoftDTW,
}


@pytest.mark.parametrize(
    "name", ["layer_norm", "bahdanau", "soft_attention", pytest.param("soft_dtw", marks=pytest.mark.slow)]
)
def test_second_derivative_matches_finite_differences(name, monkeypatch):
    monkeypatch.setattr(additive_scores, "_MAX_HIDDEN_ELEMENTS", 1)  # forces slicing for static shapes too
    x = draw_normal(2, 3, 4)
    other_inputs = [] if name == "layer_norm" else [draw_normal(2, 5, 4)]
    layer = build_with_random_weights(LAYER_FACTORIES[name](), x, *other_inputs)

    def compute_penalty(x):
        (gradient,) = compute_gradients(lambda x: ops.square(layer(x, *other_inputs, training=True)), x)
        return ops.sum(ops.square(gradient))

    def compute_penalty_and_gradient(x):
        return compute_penalty(x), compute_gradients(compute_penalty, x)[0]

    compiled = compile_function(compute_penalty_and_gradient, [(None, None, 4)])
    _, gradient = convert_to_numpy(compiled(x))
    direction = gradient / np.linalg.norm(gradient) + 0.2 * draw_normal(2, 3, 4, seed=1)
    expected = differentiate_numerically(lambda x: convert_to_numpy(compiled(x)[0]), x, direction)
    assert np.sum(gradient * direction) == pytest.approx(expected, rel=2e-3)
