"""`RecurrentEncoder` against Keras's own GRU and LSTM."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from keras_align import layers as L
from support.formulas import draw_normal, randomize_weights

X = draw_normal(3, 5, 4)
MASK = np.array([[1, 1, 1, 0, 0], [0, 0, 1, 0, 1], [1, 1, 1, 1, 1]], bool)


@pytest.mark.filterwarnings("ignore:Layer .*of type (GRU|LSTM|Bidirectional).* a mask")  # from Keras's layers
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(("cell", "bidirectional"), [("gru", True), ("lstm", True), ("lstm", False)])
def test_matches_keras_layer_with_the_same_weights(cell, bidirectional, training):
    reference = getattr(keras.layers, cell.upper())(6, return_sequences=True, return_state=True)
    if bidirectional:
        reference = keras.layers.Bidirectional(reference)
    reference.build(X.shape)
    randomize_weights(reference)
    encoder = L.RecurrentEncoder(6, cell, bidirectional, return_state=True)
    encoder.build(X.shape)
    encoder.set_weights(reference.get_weights())

    expected_sequence, *expected_states = reference(X, mask=tf.constant(MASK))
    sequence, *states = encoder(np.where(MASK[..., None], X, np.nan), mask=MASK, training=training)
    np.testing.assert_allclose(sequence, expected_sequence.numpy() * MASK[..., None], atol=1e-5)
    for index, state in enumerate(states):
        np.testing.assert_allclose(state, np.concatenate(expected_states[index :: len(states)], axis=1), atol=1e-5)


@pytest.mark.integration
def test_training_and_inference_gradients_match_at_dynamic_length():
    encoder = L.RecurrentEncoder(3)
    encoder.build(X.shape)
    input_signature = [tf.TensorSpec((None, None, 4)), tf.TensorSpec((None, None), tf.bool)]

    @tf.function(input_signature=input_signature, autograph=False)
    def compute_gradients(x, mask):
        with tf.GradientTape(persistent=True) as tape:
            losses = [tf.reduce_sum(encoder(x, mask=mask, training=training) ** 2) for training in (True, False)]
        return [tape.gradient(loss, encoder.trainable_weights) for loss in losses]

    for training_gradient, inference_gradient in zip(*compute_gradients(X, MASK), strict=True):
        assert np.abs(training_gradient).max() > 0
        np.testing.assert_allclose(training_gradient, inference_gradient, atol=1e-5)


@pytest.mark.parametrize("cell", ["gru", "lstm"])
def test_dropout_scales_the_same_features_at_every_time_step_in_training_only(cell):
    x = np.repeat(draw_normal(1, 5, 1), 32, axis=0)
    encoder = L.RecurrentEncoder(3, cell, bidirectional=False, dropout=0.5, seed=0)
    output = encoder(x, training=True)
    is_dropped = np.isclose(output, encoder(0 * x), atol=1e-6).all(axis=(1, 2))
    is_scaled = np.isclose(output, encoder(2 * x), atol=1e-6).all(axis=(1, 2))
    np.testing.assert_array_equal(is_scaled, ~is_dropped)
    assert 0 < is_dropped.sum() < len(x)
    assert not np.allclose(output, encoder(x, training=True))


@pytest.mark.parametrize("cell", ["gru", "lstm"])
def test_recurrent_dropout_equals_scaling_the_recurrent_kernel(cell):
    x = np.repeat(X[:1], 32, axis=0)
    encoder = L.RecurrentEncoder(1, cell, bidirectional=False, recurrent_dropout=0.5, seed=0)
    output = encoder(x, training=True)
    kernel, recurrent_kernel, bias = encoder.get_weights()
    matches = []
    for scale in (0, 2):
        encoder.set_weights([kernel, scale * recurrent_kernel, bias])
        matches.append(np.isclose(output, encoder(x), atol=1e-6).all(axis=(1, 2)))
    np.testing.assert_array_equal(matches[0], ~matches[1])
    assert 0 < matches[0].sum() < len(x)


def test_invalid_arguments_raise():
    with pytest.raises(ValueError, match="recurrent_dropout=1.0"):
        L.RecurrentEncoder(3, recurrent_dropout=1.0)
    with pytest.raises(ValueError, match="units=0"):
        L.RecurrentEncoder(0)
    with pytest.raises(ValueError, match="gru, lstm. Received: cell='rnn'"):
        L.RecurrentEncoder(3, "rnn")
    with pytest.raises(ValueError, match=r"x.shape=\(3, 4\)"):
        L.RecurrentEncoder(3)(X[:, 0])
