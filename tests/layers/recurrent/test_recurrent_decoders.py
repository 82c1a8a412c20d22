"""The recurrent translation decoders against NumPy implementations of their papers' equations."""

import keras
import numpy as np
import pytest

from keras_align import layers as L
from support.formulas import apply_dense, draw_normal, layer_norm, make_length_mask, randomize_weights, softmax

TOKENS = np.array([[1, 4, 7], [1, 9, 3]])
MEMORY = draw_normal(2, 6, 7)
MEMORY_LENGTHS = (6, 2)
INITIAL_STATE = draw_normal(2, 5)


def make_decoder(decoder_class, *args, **kwargs):
    return decoder_class(L.TokenEmbedding(11, 4), keras.layers.SimpleRNNCell(5), *args, **kwargs)


def assert_matches_reference(decoder, run_reference_step):
    """Compares teacher forcing with a loop over `run_reference_step(embedded_token, state, feedback, memory)`.

    That function receives the unmasked memory of one batch item. It returns the next state, the next feedback vector,
    the output before projection and the attention weights.
    """
    decoder.build(TOKENS.shape, [MEMORY.shape, INITIAL_STATE.shape])
    randomize_weights(decoder)
    features, alignment = decoder(
        TOKENS, (MEMORY, INITIAL_STATE), memory_mask=make_length_mask(*MEMORY_LENGTHS), return_attention_scores=True
    )
    for row, length in enumerate(MEMORY_LENGTHS):
        state = INITIAL_STATE[row]
        feedback = np.zeros(3)
        for position, token in enumerate(TOKENS[row]):
            embedded_token = 4**0.5 * decoder.embedding.table.numpy()[token]
            state, feedback, output, weights = run_reference_step(embedded_token, state, feedback, MEMORY[row, :length])
            expected = layer_norm(apply_dense(decoder.projection, output), decoder.norm)
            np.testing.assert_allclose(features[row, position], expected, atol=1e-5)
            np.testing.assert_allclose(alignment[row, position], np.pad(weights, (0, 6 - length)), atol=1e-5)


def apply_simple_rnn_cell(cell, inputs, state):
    kernel, recurrent_kernel, bias = cell.get_weights()
    return np.tanh(np.concatenate(inputs) @ kernel + state @ recurrent_kernel + bias)


def test_decoder_without_attention_reads_only_the_initial_state():
    decoder = make_decoder(L.RecurrentDecoder)

    def run_reference_step(embedded_token, state, feedback, memory):
        state = apply_simple_rnn_cell(decoder.cell, [embedded_token], state)
        return state, feedback, state, np.zeros(len(memory))

    assert_matches_reference(decoder, run_reference_step)


def test_bahdanau_decoder_attends_before_the_cell_update():
    attention = L.BahdanauAttention(3)
    decoder = make_decoder(L.BahdanauDecoder, attention, 8)

    def run_reference_step(embedded_token, state, feedback, memory):
        hidden = np.tanh(apply_dense(attention.query, state) + apply_dense(attention.key, memory))
        weights = softmax(hidden @ attention.get_weights()[0][:, 0])
        state = apply_simple_rnn_cell(decoder.cell, [embedded_token, weights @ memory], state)
        maxout_inputs = apply_dense(decoder.readout, np.concatenate([state, embedded_token, weights @ memory]))
        return state, feedback, maxout_inputs.reshape(2, 8).max(axis=0), weights

    assert_matches_reference(decoder, run_reference_step)


def test_attention_decoder_attends_after_the_cell_update_with_input_feeding():
    attention = L.LuongAttention(scale=True, temperature=2.0)
    decoder = make_decoder(L.AttentionDecoder, attention, 3)

    def run_reference_step(embedded_token, state, feedback, memory):
        state = apply_simple_rnn_cell(decoder.cell, [embedded_token, feedback], state)
        weights = softmax(apply_dense(attention.key, memory) @ state * attention.gain.numpy() / 2)
        feedback = np.tanh(apply_dense(decoder.combine, np.concatenate([state, weights @ memory])))
        return state, feedback, feedback, weights

    assert_matches_reference(decoder, run_reference_step)


def test_cell_dropout_mask_is_resampled_for_each_batch():
    keras.utils.set_random_seed(0)
    decoder = L.RecurrentDecoder(L.TokenEmbedding(11, 4), keras.layers.GRUCell(5, dropout=0.5))
    first_output = decoder(TOKENS, MEMORY, training=True)
    second_output = decoder(TOKENS, MEMORY, training=True)
    assert not np.allclose(first_output, second_output)
    assert decoder(TOKENS[:1], MEMORY[:1], training=True).shape == (1, 3, 4)


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda: L.RecurrentDecoder(L.TokenEmbedding(11, 4), keras.layers.GRU(5)), "recurrent cell.*<GRU "),
        (lambda: make_decoder(L.RecurrentDecoder)(TOKENS, (MEMORY, draw_normal(2, 9))), r"widths \[5\].*\(2, 9\)"),
        (lambda: make_decoder(L.AttentionDecoder, L.MultiHeadAttention(2)), "`attention` must.*MultiHeadAttention"),
        (lambda: make_decoder(L.AttentionDecoder, L.LuongAttention(), 0), "attention_units=0"),
        (lambda: make_decoder(L.BahdanauDecoder, L.LuongAttention(), 0), "readout_units=0"),
    ],
)
def test_invalid_arguments_raise(invalid_call, message):
    with pytest.raises(ValueError, match=message):
        invalid_call()
