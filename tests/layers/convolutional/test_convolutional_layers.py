"""The ConvS2S layers against NumPy implementations of the paper's equations."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from keras_align import layers as L
from support.formulas import draw_normal, layer_norm, make_length_mask, randomize_weights, sigmoid, softmax

RESIDUAL_SCALE = 0.5**0.5
X = draw_normal(2, 7, 4)
LENGTHS = (7, 2)
TOKENS = np.array([[1, 4, 7, 5, 8], [1, 9, 3, 6, 4]])


def apply_normalized_dense(layer, x):
    direction, gain, bias = layer.get_weights()
    return x @ (gain * direction / np.linalg.norm(direction, axis=0)) + bias


def apply_gated_convolution(block, x, left_padding):
    """Applies the convolution and the GLU to one unmasked sequence (T, D)."""
    padded = np.pad(x, [(left_padding, block.kernel_size), (0, 0)])
    windows = np.stack([padded[start : start + block.kernel_size].ravel() for start in range(len(x))])
    values, gates = np.split(apply_normalized_dense(block.convolution, windows), 2, axis=1)
    return values * sigmoid(gates)


def apply_shortcut(block, x):
    return x if x.shape[1] == block.channels else apply_normalized_dense(block.shortcut, x)


def test_encoder_matches_reference():
    encoder = L.ConvolutionalEncoder([(5, 3), (6, 5), (6, 1)], return_values=True)
    encoder.build(X.shape)
    randomize_weights(encoder)
    keys, values = encoder(X, mask=make_length_mask(*LENGTHS))
    for row, length in enumerate(LENGTHS):
        x = apply_normalized_dense(encoder.stack.enter, X[row, :length])
        for block in encoder.stack.blocks:
            x = RESIDUAL_SCALE * (apply_gated_convolution(block, x, block.kernel_size // 2) + apply_shortcut(block, x))
        expected_keys = apply_normalized_dense(encoder.stack.leave, x)
        np.testing.assert_allclose(keys[row, :length], expected_keys, atol=1e-5)
        np.testing.assert_allclose(values[row, :length], RESIDUAL_SCALE * (expected_keys + X[row, :length]), atol=1e-5)


def test_decoder_matches_reference_with_teacher_forcing_and_incremental_decoding():
    decoder = L.ConvolutionalDecoder(L.TokenEmbedding(11, 4), [(5, 3), (6, 4), (6, 1)], max_length=9)
    keys = X
    values = draw_normal(*X.shape, seed=1)
    mask = make_length_mask(*LENGTHS)
    memory = tuple(np.where(mask[..., None], tensor, np.nan) for tensor in (keys, values))
    decoder.build(TOKENS.shape, [X.shape, X.shape])
    randomize_weights(decoder)
    features, alignment = decoder(TOKENS, memory, memory_mask=mask, return_attention_scores=True)
    for row, length in enumerate(LENGTHS):
        embedded = decoder.embedding.table.numpy()[TOKENS[row]] + decoder.positions.table.numpy()[:5]
        x = apply_normalized_dense(decoder.stack.enter, embedded)
        block_weights = []
        for index, block in enumerate(decoder.stack.blocks):
            hidden = apply_gated_convolution(block, x, block.kernel_size - 1)
            query = RESIDUAL_SCALE * (apply_normalized_dense(decoder.queries[index], hidden) + embedded)
            weights = softmax(query @ keys[row, :length].T)
            context = length**0.5 * weights @ values[row, :length]
            hidden = RESIDUAL_SCALE * (apply_normalized_dense(decoder.answers[index], context) + hidden)
            x = RESIDUAL_SCALE * (hidden + apply_shortcut(block, x))
            block_weights.append(weights)
        expected_features = layer_norm(apply_normalized_dense(decoder.stack.leave, x), decoder.norm)
        np.testing.assert_allclose(features[row], expected_features, atol=1e-5)
        np.testing.assert_allclose(alignment[row, :, :length], np.mean(block_weights, axis=0), atol=1e-5)

    context, state = decoder.start(memory, mask)
    for index in range(5):
        step_features, state, _ = decoder.step(TOKENS[:, index], index, context, state)
        np.testing.assert_allclose(step_features, features[:, index], atol=1e-5, equal_nan=False)


def test_receptive_field_grows_by_kernel_size_minus_one_per_block():
    keras.utils.set_random_seed(0)
    decoder = L.ConvolutionalDecoder(L.TokenEmbedding(11, 4), [(5, 3)] * 2, max_length=9)
    tokens = np.array([[3] * 8, [4] + [3] * 7])
    features = decoder(tokens, X[[0, 0]]).numpy()
    is_changed = np.abs(features[0] - features[1]).max(axis=1) > 1e-5
    assert is_changed.tolist() == [True] * 5 + [False] * 3


def test_gradient_scale_changes_the_gradient_but_not_the_output():
    encoder = L.ConvolutionalEncoder([(5, 3)], gradient_scale=0.25)
    x = tf.constant(X)
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(x)
        training_output = encoder(x, training=True)
        inference_output = encoder(x)
    np.testing.assert_array_equal(training_output, inference_output)
    np.testing.assert_allclose(tape.gradient(training_output, x), 0.25 * tape.gradient(inference_output, x), atol=1e-6)


def test_initialization_preserves_variance_through_a_deep_stack():
    keras.utils.set_random_seed(0)
    output = L.ConvolutionalEncoder([(64, 3)] * 10, dropout=0.2)(0.1 * draw_normal(4, 40, 64), training=True)
    assert 0.07 < np.std(output) < 0.14


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda: L.GatedConvolution(4, 2), "odd.*kernel_size=2"),
        (lambda: L.GatedConvolution(0), "channels=0"),
        (lambda: L.ConvolutionalEncoder([]), r"pairs. Received: convolutions=\[\]"),
        (lambda: L.ConvolutionalEncoder([4, 3]), r"pairs. Received: convolutions=\[4, 3\]"),
        (lambda: L.ConvolutionalEncoder([(4, 3)], gradient_scale=0), "gradient_scale=0"),
        (lambda: L.ConvolutionalDecoder(L.TokenEmbedding(11, 6), [(4, 3)], 9)(TOKENS, X), r"6.*\(2, 7, 4\)"),
        (lambda: L.ConvolutionalDecoder(L.TokenEmbedding(11, 4), [(4, 3)], 3)(TOKENS, X), "max_length=3"),
    ],
)
def test_invalid_arguments_raise(invalid_call, message):
    with pytest.raises(ValueError, match=message):
        invalid_call()
