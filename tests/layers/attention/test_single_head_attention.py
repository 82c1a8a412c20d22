"""Compares the single-head attention layers with NumPy implementations of their equations."""

import keras
import numpy as np
import pytest

from keras_align import layers as L
from keras_align.errors import UserError
from support.autodiff import compute_gradients, convert_to_numpy
from support.formulas import build_with_random_weights, draw_normal, make_length_mask, softmax

MEMORY_MASK = make_length_mask(7, 4)


def compute_context(scores, memory):
    """Returns the context (B, T, Dm) for `scores` (B, T, S) under `MEMORY_MASK`."""
    return softmax(np.where(MEMORY_MASK[:, None], scores, -np.inf)) @ memory


def test_scaled_dot_product_matches_formula():
    query = draw_normal(2, 3, 4)
    keys = draw_normal(2, 7, 4)
    values = draw_normal(2, 7, 5)
    actual = L.ScaledDotProductAttention()(query, keys, values, memory_mask=MEMORY_MASK)
    expected = compute_context(query @ keys.swapaxes(1, 2) / 2, values)
    np.testing.assert_allclose(convert_to_numpy(actual), expected, atol=1e-5)


@pytest.mark.parametrize("normalize", [False, True])
def test_bahdanau_matches_formula(normalize):
    query = draw_normal(2, 2, 5)
    memory = draw_normal(2, 7, 7)
    layer = build_with_random_weights(L.BahdanauAttention(3, normalize), query, memory)
    v = layer.v.numpy()[:, 0]
    projected_query = query @ layer.query.kernel.numpy()
    if normalize:
        v = layer.gain.numpy() * v / np.linalg.norm(v)
        projected_query += layer.query.bias.numpy()
    keys = memory @ layer.key.kernel.numpy()
    expected = compute_context(np.tanh(projected_query[:, :, None] + keys[:, None]) @ v, memory)

    np.testing.assert_allclose(convert_to_numpy(layer(query, memory, memory_mask=MEMORY_MASK)), expected, atol=1e-5)
    for index in range(2):
        context = layer(query[:, index], memory, memory_mask=MEMORY_MASK)
        np.testing.assert_allclose(convert_to_numpy(context), expected[:, index], atol=1e-5)


@pytest.mark.parametrize("score", ["general", "dot"])
def test_luong_matches_formula(score):
    query = draw_normal(2, 3, 4)
    memory = draw_normal(2, 7, 4)
    layer = build_with_random_weights(L.LuongAttention(score, scale=True, temperature=2.0), query, memory)
    keys = memory @ layer.key.kernel.numpy() if score == "general" else memory
    expected = compute_context(layer.gain.numpy() * query @ keys.swapaxes(1, 2) / 2, memory)
    np.testing.assert_allclose(convert_to_numpy(layer(query, memory, memory_mask=MEMORY_MASK)), expected, atol=1e-5)


def test_bahdanau_is_invariant_to_memory_order():
    query = draw_normal(2, 5)
    memory = draw_normal(2, 7, 8)
    permutation = np.random.default_rng(0).permutation(7)
    layer = L.BahdanauAttention(3)
    actual = convert_to_numpy(layer(query, memory[:, permutation]))
    np.testing.assert_allclose(actual, convert_to_numpy(layer(query, memory)), atol=1e-5)


def test_keras_mask_of_values_excludes_positions():
    values = keras.layers.Embedding(9, 8, mask_zero=True)(MEMORY_MASK * 5)
    layer = L.ScaledDotProductAttention()
    _, weights = layer(draw_normal(2, 3, 4), draw_normal(2, 7, 4), values, return_attention_scores=True)
    np.testing.assert_array_equal(convert_to_numpy(weights)[:, 0] > 0, MEMORY_MASK)


LAYER_FACTORIES = {
    "dot_product": L.ScaledDotProductAttention,
    "bahdanau": lambda: L.BahdanauAttention(3),
    "luong": L.LuongAttention,
    "soft": lambda: L.SoftAttention(3),
}
parametrize_layers = pytest.mark.parametrize("create_layer", LAYER_FACTORIES.values(), ids=LAYER_FACTORIES)


@parametrize_layers
def test_attention_mask_hides_non_finite_memory(create_layer):
    layer = create_layer()
    query = draw_normal(2, 3, 4)
    memory = draw_normal(2, 7, 4)
    expected = convert_to_numpy(layer(query[1:], memory[1:, :4]))
    memory[1, 4:] = [[-1e10], [np.inf], [np.nan]]

    def attend(query, memory):
        return layer(query, memory, attention_mask=MEMORY_MASK[:, None])

    np.testing.assert_allclose(convert_to_numpy(attend(query, memory))[1:], expected, atol=1e-5)
    assert all(np.isfinite(gradient).all() for gradient in convert_to_numpy(compute_gradients(attend, query, memory)))


@parametrize_layers
def test_attention_mask_with_head_axis_raises(create_layer):
    with pytest.raises(UserError, match=r"attention_mask.shape=\(2, 1, 1, 7\)"):
        create_layer()(draw_normal(2, 3, 4), draw_normal(2, 7, 4), attention_mask=MEMORY_MASK[:, None, None])


def test_inputs_with_head_axis_raise():
    x = draw_normal(2, 2, 7, 4)
    with pytest.raises(UserError, match=r"query.shape=\(2, 2, 7, 4\)"):
        L.ScaledDotProductAttention()(x, x, memory_mask=MEMORY_MASK)


@pytest.mark.parametrize("create_layer", [L.ScaledDotProductAttention, lambda: L.LuongAttention("dot")])
def test_unequal_widths_raise(create_layer):
    with pytest.raises(UserError, match=r"query.shape=\(1, 2, 8\), memory.shape=\(1, 2, 6\)"):
        create_layer()(draw_normal(1, 2, 8), draw_normal(1, 2, 6))
