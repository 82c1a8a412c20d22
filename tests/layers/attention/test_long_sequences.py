"""Tests the attention layers on sequences that are too long for the dense weights, traced for any length."""

import keras
import numpy as np
import onnxruntime
import pytest
import tensorflow as tf

from keras_align import layers as L
from keras_align.ops.attention import MAX_DENSE_LENGTH
from support.formulas import draw_normal

LONG_LENGTH = MAX_DENSE_LENGTH + 19
pytestmark = [pytest.mark.integration, pytest.mark.xdist_group("long_sequences")]


def draw_padded_sequences(length):
    x = draw_normal(2, length, 4)
    x[0, -3:] = 0
    return x


@pytest.fixture(scope="module")
def models():
    """Returns a model, and the same one made dense by requesting the weights."""
    keras.utils.set_random_seed(0)
    inputs = keras.Input((None, 4))
    x = keras.layers.Masking()(inputs)
    layer = L.MultiHeadAttention(2)
    dense_output, _ = layer(x, use_causal_mask=True, return_attention_scores=True)
    model = keras.Model(inputs, layer(x, use_causal_mask=True))
    model(draw_padded_sequences(5))  # Keras exports only a called model
    return model, keras.Model(inputs, dense_output)


def compute_input_gradient(function, x):
    x = tf.constant(x)
    with tf.GradientTape() as tape:
        tape.watch(x)
        loss = tf.reduce_sum(function(x) ** 2)
    return tape.gradient(loss, x)


@pytest.mark.parametrize("create_layer", [lambda: L.MultiHeadAttention(2), L.ScaledDotProductAttention])
def test_nan_in_masked_memory_is_harmless(create_layer):
    layer = create_layer()
    query = draw_normal(2, LONG_LENGTH, 4)
    memory = draw_normal(2, LONG_LENGTH + 1, 4)
    memory_mask = np.arange(LONG_LENGTH + 1) < np.array([[100], [0]])
    expected, _ = layer(query, memory, memory_mask=memory_mask, return_attention_scores=True)
    memory[~memory_mask] = np.nan
    np.testing.assert_allclose(layer(query, memory, memory_mask=memory_mask), expected, atol=1e-5)
    gradient = compute_input_gradient(lambda x: layer(query, x, memory_mask=memory_mask), memory)
    assert np.isfinite(gradient).all()


@pytest.mark.slow
def test_saved_model_equals_dense_model_and_is_differentiable(models, tmp_path):
    model, dense_model = models
    model.export(tmp_path, verbose=False)
    loaded = tf.saved_model.load(str(tmp_path))
    for x in map(draw_padded_sequences, (7, LONG_LENGTH)):
        np.testing.assert_allclose(loaded.serve(x), dense_model(x), atol=1e-5)
        expected_gradient = compute_input_gradient(dense_model, x)
        np.testing.assert_allclose(compute_input_gradient(loaded.serve, x), expected_gradient, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_keras_onnx_export_equals_dense_model(models, tmp_path):
    model, dense_model = models
    model.export(tmp_path / "model.onnx", format="onnx", verbose=False)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    for x in map(draw_padded_sequences, (7, LONG_LENGTH)):
        (output,) = session.run(None, {session.get_inputs()[0].name: x})
        np.testing.assert_allclose(output, dense_model(x), atol=1e-5)
