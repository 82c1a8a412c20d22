"""Compares the position encodings of `MultiHeadAttention` with KerasHub's layers."""

import numpy as np
import pytest

from keras_align import layers as L
from support.autodiff import convert_to_numpy
from support.formulas import apply_dense, build_with_random_weights, draw_normal, softmax

pytestmark = pytest.mark.vision

LENGTH = 40
KEY_DIM = 8


@pytest.fixture(scope="module")
def hub_layers():
    import keras_hub

    return keras_hub.layers


def run_layer(head_count, causal, **options):
    """Returns the layer's attention weights, and its queries and keys (B, T, H, d) without any position encoding."""
    x = 0.5 * draw_normal(2, LENGTH, 6)
    layer = build_with_random_weights(L.MultiHeadAttention(head_count, KEY_DIM, **options), x)
    _, weights = layer(x, use_causal_mask=causal, return_attention_scores=True)
    queries, keys, _ = np.split(apply_dense(layer.query_key_value, x).reshape(2, LENGTH, head_count, -1), 3, -1)
    return convert_to_numpy(weights), queries, keys


def compute_scores(queries, keys):
    return np.einsum("bthd,bshd->bhts", queries, keys) * KEY_DIM**-0.5


@pytest.mark.parametrize("max_wavelength", [10000, 500000])
def test_rotary_matches_rotary_embedding(hub_layers, max_wavelength):
    weights, queries, keys = run_layer(3, False, position_encoding="rotary", rotary_max_wavelength=max_wavelength)
    rotate = hub_layers.RotaryEmbedding(max_wavelength)
    expected = softmax(compute_scores(*convert_to_numpy([rotate(queries), rotate(keys)])))
    np.testing.assert_allclose(weights, expected, atol=1e-5)


@pytest.mark.parametrize("head_count", [1, 3, 8, 12])
def test_causal_alibi_matches_alibi_bias(hub_layers, head_count):
    weights, queries, keys = run_layer(head_count, True, position_encoding="alibi")
    scores = convert_to_numpy(hub_layers.AlibiBias()(compute_scores(queries, keys)))
    np.testing.assert_allclose(weights, softmax(np.where(np.tri(LENGTH), scores, -np.inf)), atol=1e-5)
