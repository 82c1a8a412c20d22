import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import keras_align as ka
from keras_align import layers
from keras_align.errors import UserError
from keras_align.layers.transformer.simplex import project_onto_simplex
from support import block_formulas as formulas
from support.block_formulas import to_float64

X = np.random.default_rng(0).normal(size=(2, 5, 12)).astype("float32")
MEMORY = np.random.default_rng(0).normal(size=(2, 7, 6)).astype("float32")


def build_layer(layer, *inputs):
    keras.utils.set_random_seed(0)
    layer(*inputs)
    formulas.perturb_weights(layer)
    return layer


def apply_branch_feed_forward(layer, branch_index, x):
    network = layer.feed_forward
    if layer.shared_feed_forward:
        return formulas.apply_feed_forward(network, x)
    hidden = x @ to_float64(network.expand_kernel)[branch_index] + to_float64(network.expand_bias)[branch_index]
    output = np.maximum(hidden, 0) @ to_float64(network.contract_kernel)[branch_index]
    return output + to_float64(network.contract_bias)[branch_index]


def compute_reference_output(layer, x, memory):
    """Evaluates the layer's equation for one sequence, one branch at a time."""

    def normalize(residual, x, is_applied):
        return formulas.apply_layer_norm(residual.norm, x) if is_applied else x

    is_pre_norm = layer.norm_first
    heads = formulas.compute_heads(layer.attention, normalize(layer.attention_residual, x, is_pre_norm), memory)
    kernels = np.split(to_float64(layer.attention.combine.kernel), len(heads))
    bias = to_float64(layer.attention.combine.bias)
    output = 0
    for index, (head, kernel) in enumerate(zip(heads, kernels, strict=True)):
        branch = x + layer.branch_gain * to_float64(layer.kappa)[index] * head @ kernel + bias
        branch = normalize(layer.attention_residual, branch, not is_pre_norm)
        network_input = normalize(layer.feed_forward_residual, branch, is_pre_norm)
        output += to_float64(layer.alpha)[index] * (branch + apply_branch_feed_forward(layer, index, network_input))
    return normalize(layer.feed_forward_residual, output, not is_pre_norm)


@pytest.mark.parametrize("norm_first", [True, False])
@pytest.mark.parametrize("shared_feed_forward", [True, False])
@pytest.mark.parametrize("memory", [None, MEMORY], ids=["self", "cross"])
def test_output_equals_formula(norm_first, shared_feed_forward, memory):
    options = {"norm_first": norm_first, "shared_feed_forward": shared_feed_forward, "branch_gain": 2.0}
    layer = build_layer(layers.MultiBranchAttention(3, 15, **options), X, memory)
    output = to_float64(layer(X, memory))
    for row in range(len(X)):
        expected = compute_reference_output(layer, X[row], None if memory is None else memory[row])
        np.testing.assert_allclose(output[row], expected, atol=2e-5)


def copy_block_weights(branches, attention, attention_residual, block):
    branches.attention.set_weights(attention.get_weights())
    branches.attention_residual.set_weights(attention_residual.get_weights())
    branches.feed_forward.set_weights(block.feed_forward.get_weights())
    branches.feed_forward_residual.set_weights(block.feed_forward_residual.get_weights())


@pytest.mark.parametrize("norm_first", [True, False])
def test_one_branch_equals_transformer_encoder_block(norm_first):
    block = build_layer(layers.TransformerEncoderBlock(1, 15, 0.0, norm_first=norm_first), X)
    layer = build_layer(layers.MultiBranchAttention(1, 15, 0.0, norm_first=norm_first), X)
    copy_block_weights(layer, block.self_attention, block.self_residual, block)
    np.testing.assert_allclose(to_float64(layer(X)), to_float64(block(X)), atol=1e-5)


def test_one_branch_equals_transformer_decoder_block():
    block = build_layer(layers.TransformerDecoderBlock(1, 15, 0.0), X, MEMORY)
    layer = build_layer(layers.WeightedDecoderBlock(layers.MultiBranchAttention(1, 15, 0.0)), X, MEMORY)
    layer.self_attention.set_weights(block.self_attention.get_weights())
    layer.self_residual.set_weights(block.self_residual.get_weights())
    copy_block_weights(layer.branches, block.cross_attention, block.cross_residual, block)
    np.testing.assert_allclose(to_float64(layer(X, MEMORY)), to_float64(block(X, MEMORY)), atol=1e-5)


def test_unit_branch_weights_equal_multi_head_attention_only_without_feed_forward():
    layer = build_layer(layers.MultiBranchAttention(3, 15), X)
    layer.kappa.assign(np.ones(3))
    layer.alpha.assign(np.ones(3))
    layer.attention.combine.bias.assign(np.zeros(12))
    attended = formulas.apply_residual(
        layer.attention_residual, X[0], lambda x: formulas.apply_attention(layer.attention, x)
    )
    block_output = formulas.apply_residual(
        layer.feed_forward_residual, attended, lambda x: formulas.apply_feed_forward(layer.feed_forward, x)
    )
    extra_residuals = 2 * X[0]  # Each of the three branches adds `x`.
    assert np.abs(to_float64(layer(X))[0] - extra_residuals - block_output).max() > 0.1
    layer.feed_forward.set_weights([np.zeros_like(weight) for weight in layer.feed_forward.get_weights()])
    np.testing.assert_allclose(to_float64(layer(X))[0] - extra_residuals, attended, atol=1e-5)


def test_parameter_count_matches_transformer():
    def count_parameters(name, **options):
        return ka.models.build(name, 50, width=8, num_layers=1, intermediate_dim=12, **options).count_params()

    weighted_count = count_parameters("weighted")
    assert weighted_count == count_parameters("transformer") + 2 * (2 * 4)
    assert count_parameters("weighted", shared_feed_forward=False) == weighted_count + 2 * (4 - 1) * 8


def project_vector(vector):
    return to_float64(project_onto_simplex(keras.ops.convert_to_tensor(vector, "float32")))


def test_projection_differs_from_clipping_and_renormalizing():
    np.testing.assert_allclose(project_vector([0.8, 0.6, -0.2]), [0.6, 0.4, 0], atol=1e-6)


@given(st.lists(st.floats(-3, 3, width=32), min_size=1, max_size=8), st.sampled_from([1.0, 1e7]))
def test_projection_is_the_nearest_point_and_idempotent(values, scale):
    vector = np.float32(values) * np.float32(scale)
    projected = project_vector(vector)
    assert projected.min() >= 0
    assert projected.sum() == pytest.approx(1, abs=1e-5)
    np.testing.assert_allclose(project_vector(projected), projected, atol=1e-6)
    # Optimality condition: from the projection, no vertex of the simplex forms an acute angle with `vector`.
    assert ((np.eye(len(vector)) - projected) @ (vector - projected)).max() < 1e-5 * scale


@pytest.mark.parametrize(
    ("create", "message"),
    [
        (lambda: layers.MultiBranchAttention(0, 8), "num_branches=0"),
        (lambda: layers.MultiBranchAttention(5, 8)(X), "=12, num_heads=5"),
        (lambda: layers.MultiBranchAttention(3, 8, shared_feed_forward=False), "intermediate_dim=8, num_branches=3"),
        (lambda: layers.MultiBranchAttention(3, 8, branch_gain=0), "branch_gain=0"),
        (lambda: layers.MultiBranchAttention(3, 8, relative_rate=-1), "relative_rate=-1"),
        (lambda: layers.MultiBranchAttention(3, 8, freeze_last=100), "freeze_last=100"),
        (lambda: ka.callbacks.SimplexSchedule(-1), "learning_rate=-1"),
    ],
)
def test_invalid_arguments_raise(create, message):
    with pytest.raises(UserError, match=message):
        create()
