"""CPU shards, XLA and mixed precision, each compared with the plain step."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

import keras_align as ka
from keras_align.backend.static_shapes import round_up_to_static_size
from keras_align.training.checkpoint import TrainingState
from support.toy_task import assert_same_weights, make_toy_task, send_signal_at_batch, train_toy

pytestmark = pytest.mark.xdist_group("training_step")


@pytest.fixture(scope="module")
def reference_model(tmp_path_factory):
    return train_toy(tmp_path_factory.mktemp("reference"), make_toy_task(dropout=0.0))


@pytest.mark.integration
def test_cpu_shards_match_one_batch(reference_model, tmp_path, monkeypatch):
    monkeypatch.setattr("keras_align.training.step.get_cpu_shard_count", lambda: 3)
    assert_same_weights(train_toy(tmp_path, make_toy_task(dropout=0.0)), reference_model, atol=1e-5)


@pytest.mark.integration
def test_xla_with_padding_matches_the_plain_step(reference_model, tmp_path):
    assert_same_weights(train_toy(tmp_path, make_toy_task(dropout=0.0), jit_compile=True), reference_model, atol=1e-5)


@pytest.mark.integration
def test_float16_resumes_exactly_and_saves_float32(tmp_path):
    interrupted_task = make_toy_task(on_batch=send_signal_at_batch(7))
    with pytest.raises(KeyboardInterrupt):
        train_toy(tmp_path / "resumed", interrupted_task, precision="mixed_float16")
    assert TrainingState.load(tmp_path / "resumed/checkpoint.keras").model.optimizer.dynamic_scale.numpy() > 1
    resumed_model = train_toy(tmp_path / "resumed", resume=True, precision="mixed_float16")
    assert_same_weights(resumed_model, train_toy(tmp_path / "uninterrupted", precision="mixed_float16"))
    assert resumed_model.decoder.compute_dtype == "float32"
    float32_model = train_toy(tmp_path / "float32")
    with pytest.raises(AssertionError):
        assert_same_weights(resumed_model, float32_model)


@given(st.integers(1, 5000))
def test_static_size_pads_by_less_than_half(size):
    assert size <= round_up_to_static_size(size) < max(9, 1.5 * size)


def test_static_sizes_are_two_per_doubling():
    assert sorted({round_up_to_static_size(size) for size in range(1, 65)}) == [8, 12, 16, 24, 32, 48, 64]


@pytest.mark.integration
def test_xla_differentiates_the_recurrent_loop():
    layer = ka.layers.RecurrentEncoder(3)
    inputs = tf.random.stateless_normal((2, 5, 4), (0, 0))
    layer.build(inputs.shape)

    def compute_gradient(x, training=True):
        with tf.GradientTape() as tape:
            tape.watch(x)
            outputs = layer(x, mask=np.arange(5) < np.array([[5], [2]]), training=training)
        return tape.gradient(outputs, x)

    compiled = tf.function(compute_gradient, [tf.TensorSpec((2, None, 4))], autograph=False, jit_compile=True)
    np.testing.assert_allclose(compiled(inputs), compute_gradient(inputs, training=False), atol=1e-5)
