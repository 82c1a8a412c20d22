"""The recurrent captioning decoders against NumPy implementations of their papers' equations."""

import keras
import numpy as np
import pytest

from keras_align import layers as L
from support.formulas import apply_dense, apply_soft_attention, build_with_random_weights, draw_normal, sigmoid


def apply_lstm_cell(cell, x, hidden_state, cell_state):
    kernel, recurrent_kernel, bias = cell.get_weights()
    input_gate, forget_gate, candidate, output_gate = np.split(x @ kernel + hidden_state @ recurrent_kernel + bias, 4)
    cell_state = sigmoid(forget_gate) * cell_state + sigmoid(input_gate) * np.tanh(candidate)
    return sigmoid(output_gate) * np.tanh(cell_state), cell_state


def embed_tokens(decoder, tokens):
    return decoder.embedding.table.numpy()[tokens] * decoder.embedding.width**0.5


def test_show_attend_tell_matches_reference_and_penalizes_only_unmasked_steps():
    tokens = np.array([[1, 4, 5, 0]])
    features = draw_normal(1, 6, 7)
    memory = (features, draw_normal(1, 3), draw_normal(1, 3, seed=1))
    attention = L.SoftAttention(4, gate=True, coverage_weight=2.0)
    decoder = L.ShowAttendTellDecoder(L.TokenEmbedding(9, 5), keras.layers.LSTMCell(3), attention, project_output=False)
    actual = build_with_random_weights(decoder, tokens, memory)(tokens, memory)

    hidden_state = memory[1][0]
    cell_state = memory[2][0]
    coverage = 0
    for position, x in enumerate(embed_tokens(decoder, tokens[0, :3])):
        context, weights = apply_soft_attention(attention, hidden_state, features[0])
        hidden_state, cell_state = apply_lstm_cell(decoder.cell, np.concatenate([x, context]), hidden_state, cell_state)
        coverage += weights
        expected = np.tanh(x + apply_dense(decoder.readout, np.concatenate([hidden_state, context])))
        np.testing.assert_allclose(actual[0, position], expected, atol=1e-5)
    np.testing.assert_allclose(decoder.losses, [2 * np.mean((1 - coverage) ** 2)], atol=1e-5)
    assert decoder.losses[0] >= 2 * (1 - 3 / 6) ** 2


@pytest.mark.parametrize("every_step", [False, True])
def test_show_tell_matches_reference(every_step):
    tokens = np.array([[1, 4]])
    features = draw_normal(1, 2, 7)
    decoder = L.ShowTellDecoder(L.TokenEmbedding(9, 5), keras.layers.LSTMCell(3), every_step, project_output=False)
    actual = build_with_random_weights(decoder, tokens, features)(tokens, features)

    image_vector = apply_dense(decoder.image, features[0].mean(0))
    if every_step:
        hidden_state = np.tanh(image_vector)
        cell_state = 0
    else:
        hidden_state, cell_state = apply_lstm_cell(decoder.cell, image_vector, np.zeros(3), 0)
    for position, x in enumerate(embed_tokens(decoder, tokens[0])):
        cell_input = np.concatenate([x, np.tanh(image_vector)]) if every_step else x
        hidden_state, cell_state = apply_lstm_cell(decoder.cell, cell_input, hidden_state, cell_state)
        np.testing.assert_allclose(actual[0, position], hidden_state, atol=1e-5)


def test_up_down_matches_reference_in_any_region_order():
    tokens = np.array([[1, 4, 5]])
    regions = draw_normal(1, 6, 7)
    attention_cell = keras.layers.LSTMCell(3)
    language_cell = keras.layers.LSTMCell(2)
    stacked_cell = keras.layers.StackedRNNCells([attention_cell, language_cell])
    decoder = L.UpDownDecoder(L.TokenEmbedding(9, 5), stacked_cell, L.SoftAttention(4), project_output=False)
    actual = build_with_random_weights(decoder, tokens, regions)(tokens, regions[:, ::-1])

    attention_states = (np.zeros(3), 0)
    language_states = (np.zeros(2), 0)
    for position, x in enumerate(embed_tokens(decoder, tokens[0])):
        attention_input = np.concatenate([language_states[0], regions[0].mean(0), x])
        attention_states = apply_lstm_cell(attention_cell, attention_input, *attention_states)
        query = attention_states[0]
        context, _ = apply_soft_attention(decoder.attention, query, regions[0])
        language_states = apply_lstm_cell(language_cell, np.concatenate([context, query]), *language_states)
        np.testing.assert_allclose(actual[0, position], language_states[0], atol=1e-5)


def test_unusable_memory_tensors_raise():
    tokens = np.array([[1, 4]])
    features = draw_normal(1, 2, 7)
    vector = draw_normal(1, 3)
    show_tell = L.ShowTellDecoder(L.TokenEmbedding(9, 5), keras.layers.GRUCell(3))
    with pytest.raises(ValueError, match=r"`memory` must.*\(1, 3\)"):
        show_tell(tokens, (features, vector))
    stacked_cell = keras.layers.StackedRNNCells([keras.layers.GRUCell(3), keras.layers.GRUCell(3)])
    up_down = L.UpDownDecoder(L.TokenEmbedding(9, 5), stacked_cell, L.SoftAttention(4))
    with pytest.raises(ValueError, match=r"`memory` must.*\(1, 3\)"):
        up_down(tokens, (features, vector, vector))
