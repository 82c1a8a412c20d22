"""Compares every layer and model on JAX's GPU with the same weights on its CPU. Run it with KERAS_BACKEND=jax."""

import jax
import keras
import numpy as np
import pytest

import keras_align as ka
from support.conformance import collect_layer_cases, collect_model_cases, make_padded_ids
from support.conformance.inputs import SOURCE_IDS, TARGET_IDS

pytestmark = pytest.mark.slow

if keras.backend.backend() != "jax" or jax.default_backend() != "gpu":
    pytest.skip("Needs KERAS_BACKEND=jax and a GPU.", allow_module_level=True)
CPU = jax.devices("cpu")[0]
GPU = jax.devices("gpu")[0]
# At the default precision, recent GPUs use TF32, which rounds the operands of a float32 matmul to a 10-bit mantissa.
TOLERANCE_BY_PRECISION = {"highest": 1e-4, "default": 1e-2}

parametrize_models = pytest.mark.parametrize("case", [case for case in collect_model_cases() if case.exported], ids=str)


def assert_gpu_equals_cpu(model, inputs):
    """Compares the outputs, and a training pass's gradient for a random cotangent, by their relative error."""
    weights = [np.array(variable) for variable in model.trainable_variables]
    state = [np.array(variable) for variable in model.non_trainable_variables]

    @jax.jit
    def compute_output_and_gradients(weights, state, inputs):
        def call_model(weights, training=True):
            outputs, _ = model.stateless_call(weights, state, inputs, training=training)
            return jax.numpy.concatenate([x.ravel().astype("float32") for x in keras.tree.flatten(outputs)])

        output, compute_vjp = jax.vjp(call_model, weights)
        (gradients,) = compute_vjp(np.random.default_rng(0).standard_normal(output.shape, "float32"))
        return call_model(weights, training=False), gradients

    def run_on_device(device):
        output, gradients = compute_output_and_gradients(*jax.device_put((weights, state, inputs), device))
        assert output.devices() == {device}
        results = {"output": np.array(output)}
        if gradients:
            results["gradient"] = np.concatenate([np.ravel(gradient) for gradient in gradients])
        return results

    expected_results = run_on_device(CPU)
    for precision, tolerance in TOLERANCE_BY_PRECISION.items():
        with jax.default_matmul_precision(precision):
            actual_results = run_on_device(GPU)
        for name, expected in expected_results.items():
            error = np.linalg.norm(actual_results[name] - expected)
            assert error <= tolerance * np.linalg.norm(expected), f"{name} at precision={precision}"


@pytest.mark.parametrize("case", collect_layer_cases(), ids=str)
def test_layer_output_and_gradient_equal_cpu(case):
    assert_gpu_equals_cpu(case.build_id_model(), [TARGET_IDS, SOURCE_IDS])


@parametrize_models
def test_model_logits_and_gradient_equal_cpu(case):
    model = case.build_model(width=128, intermediate_dim=256, num_layers=1)
    source = case.make_source(model, [24, 2, 11, 17], 24)
    assert_gpu_equals_cpu(model, [*source.values(), make_padded_ids([16, 16, 9, 3], 16, seed=1)])


def test_sliced_additive_attention_equals_cpu():
    keras.utils.set_random_seed(0)
    inputs = [np.random.default_rng(length).standard_normal((4, length, 32), "float32") for length in (300, 200)]
    symbolic_inputs = [keras.Input(array.shape[1:]) for array in inputs]
    model = keras.Model(symbolic_inputs, ka.layers.BahdanauAttention(100)(*symbolic_inputs))
    assert_gpu_equals_cpu(model, inputs)


def test_soft_dtw_of_similar_signals_equals_cpu():
    rng = np.random.default_rng(0)
    x = np.cumsum(rng.standard_normal((4, 128, 16), "float32"), axis=1)
    y = x + 0.1 * rng.standard_normal(x.shape, "float32")
    compute_cost = jax.jit(ka.layers.SoftDTW(0.1))
    expected = compute_cost(*jax.device_put((x, y), CPU))
    np.testing.assert_allclose(compute_cost(*jax.device_put((x, y), GPU)), expected, rtol=1e-3)


class TokenLossModel(keras.Model):
    """Returns the head's own token losses. With a stock loss, one member of a late fusion may never learn a token."""

    def __init__(self, model):
        super().__init__()
        self.model = model
        self.built = True

    def call(self, inputs, training=False):
        *model_inputs, labels = inputs
        features = self.model.features(model_inputs, training)
        return self.model.head.compute_token_losses(features, labels, 0.1) * (labels > 0)


@parametrize_models
def test_fit_learns_eight_pairs_in_bfloat16(case):
    source_lengths = np.array([1, 2, 3, 4, 5, 6, 3, 2])
    labels = make_padded_ids(source_lengths[::-1], 7, seed=4)
    is_token = labels > 0
    target_ids = np.where(is_token, np.insert(labels[:, :-1], 0, 1, axis=1), 0).astype(np.int32)
    keras.config.set_dtype_policy("mixed_bfloat16")
    try:
        model = case.build_model(dropout=0.0, width=32, num_layers=1)
    finally:
        keras.config.set_dtype_policy("float32")
    inputs = [*case.make_source(model, source_lengths, 6, seed=3).values(), target_ids]
    optimizer = keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.02, 200), global_clipnorm=1.0)
    loss_model = TokenLossModel(model)
    loss_model.compile(optimizer, "mae")
    loss_model.fit([*inputs, labels], np.zeros(labels.shape, "float32"), epochs=200, shuffle=False, verbose=0)
    predicted_ids = model.predict_on_batch(inputs).astype("float32").argmax(-1)
    np.testing.assert_array_equal(predicted_ids[is_token], labels[is_token])
