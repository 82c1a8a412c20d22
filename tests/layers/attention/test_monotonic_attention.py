"""Compares `MonotonicAttention` with a sequential NumPy implementation of its recurrence."""

import keras
import numpy as np
import pytest

from keras_align import layers as L
from support.autodiff import compute_gradients, convert_to_numpy
from support.formulas import draw_normal, make_length_mask, sigmoid

QUERY = draw_normal(3, 5, 2)
MEMORY = draw_normal(3, 7, 2)
MASK = make_length_mask(7, 3, 5)
BIAS = -0.5

parametrize_soft_modes = pytest.mark.parametrize("mode", ["parallel", "recursive"])


def run_attention(mode, query=QUERY, memory=MEMORY, mask=MASK, **options):
    layer = L.MonotonicAttention(L.LuongAttention("dot"), mode, initial_bias=BIAS)
    return convert_to_numpy(layer(query, memory, memory_mask=mask, return_attention_scores=True, **options))


def compute_select_probabilities(query=QUERY, memory=MEMORY, mask=MASK):
    return sigmoid(query.astype(float) @ memory.swapaxes(1, 2) + BIAS) * mask[:, None]


def compute_reference_weights(select_probabilities):
    batch_size, query_length, memory_length = select_probabilities.shape
    weights = np.zeros_like(select_probabilities)
    previous = np.tile(np.eye(memory_length)[0], (batch_size, 1))
    for query_index in range(query_length):
        passed_probability = 0
        for memory_index in range(memory_length):
            reach_probability = passed_probability + previous[:, memory_index]
            select_probability = select_probabilities[:, query_index, memory_index]
            weights[:, query_index, memory_index] = reach_probability * select_probability
            passed_probability = reach_probability * (1 - select_probability)
        previous = weights[:, query_index]
    return weights


@parametrize_soft_modes
def test_soft_modes_match_recurrence(mode):
    context, weights = run_attention(mode)
    expected_weights = compute_reference_weights(compute_select_probabilities())
    np.testing.assert_allclose(weights, expected_weights, atol=1e-5)
    np.testing.assert_allclose(context, expected_weights @ MEMORY, atol=1e-5)


@parametrize_soft_modes
@pytest.mark.parametrize("length", [6, 50])
def test_soft_modes_are_exact_after_many_probabilities_near_one(mode, length):
    # The first query selects the last position. The second would select any position.
    query = np.float32([[[0, 1], [1, 0]]])
    memory = np.float32([[[9, -9]] * (length - 1) + [[9, 9]]])
    mask = make_length_mask(length)
    expected = compute_reference_weights(compute_select_probabilities(query, memory, mask))
    assert expected[0, 1, -1] > 0.99
    _, weights = run_attention(mode, query, memory, mask)
    np.testing.assert_allclose(weights, expected, atol=1e-5)


def test_hard_mode_selects_non_decreasing_positions():
    _, weights = run_attention("hard")
    is_selected = compute_select_probabilities() > 0.5
    np.testing.assert_array_equal(weights, compute_reference_weights(is_selected.astype(float)))
    selected_indices = np.where(weights.any(axis=2), weights.argmax(axis=2), MEMORY.shape[1])
    assert (np.diff(selected_indices) >= 0).all()
    assert len(np.unique(selected_indices)) > 2


def test_single_query_continues_from_previous_alignment():
    _, expected = run_attention("parallel")
    _, weights = run_attention("parallel", QUERY[:, 3], previous=expected[:, 2])
    np.testing.assert_allclose(weights, expected[:, 3], atol=1e-6)


def test_left_padding_does_not_change_context():
    padded_memory = np.pad(MEMORY, [(0, 0), (2, 0), (0, 0)], constant_values=3)
    padded_mask = np.pad(MASK, [(0, 0), (2, 0)])
    context, _ = run_attention("parallel", QUERY, padded_memory, padded_mask)
    expected_context, _ = run_attention("parallel")
    np.testing.assert_allclose(context, expected_context, atol=1e-6)


def test_noise_is_added_only_in_training():
    keras.utils.set_random_seed(0)
    attention = L.MonotonicAttention(L.LuongAttention(), noise=1.0)
    decoder = L.AttentionDecoder(L.TokenEmbedding(11, 4), keras.layers.GRUCell(2), attention)
    for layer, first_input in ((decoder, np.array([[1, 4]] * 3)), (attention, QUERY), (attention, QUERY[:, 0])):
        inference_output = convert_to_numpy(layer(first_input, MEMORY))
        np.testing.assert_array_equal(convert_to_numpy(layer(first_input, MEMORY)), inference_output)
        assert not np.allclose(convert_to_numpy(layer(first_input, MEMORY, training=True)), inference_output)


@parametrize_soft_modes
def test_saturated_scores_have_finite_gradients(mode):
    layer = L.MonotonicAttention(L.LuongAttention("dot"), mode)
    layer.build(QUERY.shape, MEMORY.shape)
    (gradient,) = compute_gradients(lambda query: layer(query, MEMORY, training=True), 100 * QUERY)
    assert np.isfinite(convert_to_numpy(gradient)).all()


def test_invalid_arguments_raise():
    with pytest.raises(ValueError, match="mode='soft'"):
        L.MonotonicAttention(L.LuongAttention(), "soft")
    with pytest.raises(ValueError, match="noise=-1"):
        L.MonotonicAttention(L.LuongAttention(), noise=-1)
