"""Every layer trains in mixed precision and has correct second derivatives."""

import keras
import numpy as np
import pytest

from support.conformance import SOURCE_LENGTH, TARGET_LENGTH, make_padded_ids
from support.conformance.gradients import (
    compute_valid_loss,
    get_differentiable_inputs,
    is_differentiable,
    reset_seed_states,
)
from support.conformance.inputs import TARGET_IDS, create_id_inputs
from support.conformance.layer_case import to_arrays
from support.conformance.parametrize import parametrize_layers, requires_tensorflow

# A large step can cross a ReLU's kink and a small one amplifies rounding, so the closest estimate counts.
FINITE_DIFFERENCE_STEPS = (1e-2, 2e-3, 4e-4, 1e-4)


@parametrize_layers(expensive=True)
@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision_trains_with_a_fully_padded_row(case, policy):
    keras.utils.set_random_seed(0)
    keras.config.set_dtype_policy(policy)
    try:
        id_inputs = create_id_inputs()
        call_options = {"return_attention_scores": True} if case.scores else {}
        model = keras.Model(list(id_inputs), case.call_on_ids(*id_inputs, **call_options))
    finally:
        keras.config.set_dtype_policy("float32")
    inputs = [make_padded_ids([5, 3, 0], TARGET_LENGTH), make_padded_ids([0, 7, 0], SOURCE_LENGTH)]
    outputs = to_arrays(model(inputs))
    assert all(np.isfinite(output).all() for output in outputs)
    if case.scores:
        assert not outputs[1][2].any()
    if not model.trainable_weights:
        return

    # The input embeddings show that gradients pass through a layer that has no weights of its own.
    (layer,) = (layer for layer in model.layers if isinstance(layer, case.layer_class))
    monitored_weights = layer.trainable_weights or model.trainable_weights
    initial_values = [weight.numpy() for weight in monitored_weights]
    training_model = keras.Model(model.inputs, model.outputs[0])
    run_eagerly = keras.backend.backend() == "tensorflow"
    training_model.compile(keras.optimizers.SGD(0.1), "mse", run_eagerly=run_eagerly, auto_scale_loss=False)
    assert np.isfinite(training_model.train_on_batch(inputs, np.ones_like(outputs[0])))
    assert all(np.isfinite(weight).all() for weight in model.get_weights())
    assert any((weight.numpy() != value).any() for weight, value in zip(monitored_weights, initial_values, strict=True))


@requires_tensorflow
@parametrize_layers(lambda case: is_differentiable(case) and not case.scales_gradient, expensive=True)
@pytest.mark.parametrize("training", [pytest.param(False, marks=pytest.mark.slow), True], ids=["inference", "training"])
def test_second_derivative_equals_finite_differences(case, training):
    """Checks the Hessian-vector product that a gradient penalty needs, in a `tf.function` with dynamic shapes."""
    import tensorflow as tf

    layer = case.layer
    rng = np.random.default_rng(0)
    directions = [rng.standard_normal(x.shape, "float32") for x in get_differentiable_inputs(case, case.make_inputs())]
    signature = keras.tree.map_structure(lambda x: tf.TensorSpec(x.shape, x.dtype), case.create_symbolic_inputs())

    @tf.function(input_signature=signature, autograph=False)
    def compute_derivatives(inputs, masks):
        sources = get_differentiable_inputs(case, inputs) + [weight.value for weight in layer.trainable_weights]
        with tf.GradientTape() as outer_tape:
            outer_tape.watch(sources)
            with tf.GradientTape() as inner_tape:
                inner_tape.watch(sources)
                loss = compute_valid_loss(case, case.call(layer, inputs, masks, training=training))
            gradients = inner_tape.gradient(loss, sources, unconnected_gradients="zero")
            gradients = [tf.convert_to_tensor(gradient) for gradient in gradients]
            slope = sum(tf.reduce_sum(x * direction) for x, direction in zip(gradients, directions, strict=False))
        products = outer_tape.gradient(slope, sources, unconnected_gradients="zero")
        return gradients, [tf.convert_to_tensor(product) for product in products]

    def evaluate_at(step):
        inputs = case.make_inputs()
        for array, direction in zip(get_differentiable_inputs(case, inputs), directions, strict=True):
            array += step * direction
        reset_seed_states(layer)
        derivatives = compute_derivatives(inputs, case.make_masks())
        return [np.concatenate([np.ravel(tensor) for tensor in tensors]) for tensors in derivatives]

    gradient, product = evaluate_at(0.0)
    estimates = [(evaluate_at(step)[0] - evaluate_at(-step)[0]) / (2 * step) for step in FINITE_DIFFERENCE_STEPS]
    error = min(np.linalg.norm(estimate - product) for estimate in estimates)
    assert gradient.any()
    assert error <= 0.01 * np.linalg.norm(product) + 1e-4 * np.linalg.norm(gradient)


@requires_tensorflow
@parametrize_layers(expensive=True)
def test_static_batch_size_with_dynamic_lengths(case):
    """This is the signature of `padded_batch(drop_remainder=True)`."""
    import tensorflow as tf

    layer = case.layer
    signature = keras.tree.map_structure(
        lambda x: tf.TensorSpec((len(TARGET_IDS), *x.shape[1:]), x.dtype), case.create_symbolic_inputs()
    )
    call = tf.function(lambda inputs, masks: case.call(layer, inputs, masks), signature, autograph=False)
    case.assert_expected_outputs(call(case.make_inputs(), case.make_masks()))
