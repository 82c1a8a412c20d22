"""The options that all Transformer blocks share."""

import inspect
import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from keras_align import layers as L
from keras_align.errors import UserError
from keras_align.generation.beam_state import BeamState
from keras_align.layers.attention import multi_head_attention
from keras_align.layers.core.options import BlockOptions, PositionOptions
from support.block_formulas import apply_attention, perturb_weights
from support.formulas import apply_dense, build_with_random_weights, draw_normal, make_length_mask, sigmoid

WIDTH = 8
X = draw_normal(2, 5, WIDTH)
MEMORY = draw_normal(2, 4, 6)
MEMORY_MASK = make_length_mask(4, 2)


def create_weighted_block(shared_feed_forward=True, **options):
    position_options = {name: options.pop(name) for name in PositionOptions.get_names() if name in options}
    branches = L.MultiBranchAttention(4, 12, shared_feed_forward=shared_feed_forward, **options)
    return L.WeightedDecoderBlock(branches, **position_options)


DECODER_BLOCKS = {
    "transformer": lambda **options: L.TransformerDecoderBlock(4, 12, attention_dropout=0.1, **options),
    "weighted": create_weighted_block,
    "weighted-separate": lambda **options: create_weighted_block(False, **options),
    "universal": lambda **options: L.UniversalTransformerBlock(4, 12, 3, halting_bias=0.0, exit_early=False, **options),
}
parametrize_blocks = pytest.mark.parametrize("create_block", DECODER_BLOCKS.values(), ids=DECODER_BLOCKS)


def build_block(create_block, **options):
    block = create_block(**options)
    block.build(X.shape, MEMORY.shape)
    return block


def select_weights(block, suffix):
    return [weight.numpy() for weight in block.weights if weight.name.endswith(suffix) and "halting" not in weight.path]


def apply_rms_norm(norm, x, epsilon):
    (gamma,) = norm.get_weights()
    return gamma * x / np.sqrt(np.mean(x**2, -1, keepdims=True) + epsilon)


@pytest.mark.integration
@pytest.mark.parametrize("position_encoding", [None, "rotary", "relative", "alibi"])
@pytest.mark.parametrize(
    "name", ["transformer", *(pytest.param(name, marks=pytest.mark.slow) for name in ("universal", "weighted"))]
)
@settings(max_examples=4)
@given(
    beam_size=st.sampled_from([3, 1]),
    static_steps=st.sampled_from([None, 6]),
    num_key_value_heads=st.sampled_from([2, None, 1]),
    sliding_window=st.sampled_from([2, None, 1]),
    key_dim=st.sampled_from([6, None]),
    value_dim=st.sampled_from([None, 3]),
    attention_scale=st.sampled_from([None, 0.3]),
    normalization=st.sampled_from(["rms", "layer"]),
    gated_feed_forward=st.booleans(),
    use_bias=st.booleans(),
)
def test_cached_beams_equal_teacher_forcing(name, position_encoding, beam_size, static_steps, **options):
    """Gives each beam a random parent after every step, and compares each final beam with its whole history."""
    keras.utils.set_random_seed(0)
    block = build_block(DECODER_BLOCKS[name], position_encoding=position_encoding, **options)
    perturb_weights(block)
    rng = np.random.default_rng(0)
    batch_indices = np.repeat([0, 1], beam_size)
    context, initial_state = block.start(tf.constant(MEMORY), tf.constant(MEMORY_MASK), static_steps)
    state = BeamState.create(initial_state, batch_indices, beam_size, static_steps)
    history = []
    for index in range(4):
        x = tf.constant(draw_normal(len(batch_indices), WIDTH, seed=index))
        output, state, alignment = state.run_step(
            lambda block_state, x=x, index=index: block.step(x, tf.constant(index), context, block_state),
            index,
            batch_size=2,
            beam_size=beam_size,
            is_static=bool(static_steps),
        )
        parent_indices = batch_indices * beam_size + rng.integers(beam_size, size=len(batch_indices))
        state = state.reorder_beams(parent_indices)
        history = [
            [np.asarray(tensor)[parent_indices] for tensor in step] for step in [*history, (x, output, alignment)]
        ]

    inputs, outputs, alignments = (np.stack(steps, axis=1) for steps in zip(*history, strict=True))
    expected_outputs, weights = block(
        inputs, MEMORY[batch_indices], memory_mask=MEMORY_MASK[batch_indices], return_attention_scores=True
    )
    np.testing.assert_allclose(outputs, expected_outputs, atol=1e-5, rtol=1e-5)
    np.testing.assert_allclose(alignments, np.mean(weights, axis=1), atol=1e-5)


@pytest.mark.parametrize(
    ("activation", "formula"),
    [
        ("silu", lambda x: x * sigmoid(x)),
        ("gelu_tanh", lambda x: 0.5 * x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))),
    ],
)
def test_rms_norm_and_gated_feed_forward_match_numpy(activation, formula):
    options = {"normalization": "rms", "norm_epsilon": 0.1, "gated_feed_forward": True}
    block = L.TransformerEncoderBlock(2, 12, activation=activation, **options)
    block.build(X.shape)
    perturb_weights(block)
    output = block(X)
    x = X[0] + apply_attention(block.self_attention, apply_rms_norm(block.self_residual.norm, X[0], 0.1))
    normalized = apply_rms_norm(block.feed_forward_residual.norm, x, 0.1)
    network = block.feed_forward
    hidden = formula(apply_dense(network.expand, normalized)) * apply_dense(network.expand_linear, normalized)
    np.testing.assert_allclose(output[0], x + apply_dense(network.contract, hidden), atol=1e-5)


@pytest.mark.parametrize("shared_feed_forward", [True, False])
def test_one_gated_branch_equals_an_encoder_block(shared_feed_forward):
    options = {"gated_feed_forward": True, "use_bias": False, "position_encoding": "rotary", "normalization": "rms"}
    block = L.TransformerEncoderBlock(1, 12, **options)
    branches = L.MultiBranchAttention(1, 12, shared_feed_forward=shared_feed_forward, **options)
    expected = block(X)
    branches.build(X.shape)
    branches.attention.set_weights(block.self_attention.get_weights())
    expand, linear, contract = block.feed_forward.get_weights()
    kernels = [expand, linear, contract] if shared_feed_forward else [expand[None], contract[None], linear[None]]
    branches.feed_forward.set_weights(kernels)
    np.testing.assert_allclose(branches(X), expected, atol=1e-5)


def test_closed_form_gradient_of_rms_norm_equals_autodiff():
    norm = build_with_random_weights(L.RMSNorm(0.1), X)
    x = tf.constant(X)
    gradients = []
    for training in (True, False):
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = tf.reduce_sum(tf.sin(norm(x, training=training)))
        gradients.append(tape.gradient(loss, x))
    np.testing.assert_allclose(*gradients, atol=1e-5)


@parametrize_blocks
def test_final_norm_follows_the_blocks(create_block):
    decoder = L.TransformerDecoder(
        L.TokenEmbedding(5, WIDTH), [create_block(normalization="rms", norm_epsilon=0.1)], None
    )
    assert isinstance(decoder.norm, L.RMSNorm)
    assert decoder.norm.epsilon == 0.1


@parametrize_blocks
def test_block_without_bias_has_no_projection_bias(create_block):
    assert not select_weights(build_block(create_block, use_bias=False), "bias")


@parametrize_blocks
def test_each_weight_gets_its_own_clone_of_an_initializer(create_block):
    initializers = {
        "kernel_initializer": keras.initializers.RandomUniform(2, 3),
        "bias_initializer": keras.initializers.RandomUniform(4, 5),
    }
    block = build_block(create_block, gated_feed_forward=True, **initializers)
    for suffix, minimum in (("kernel", 2), ("bias", 4)):
        weights = select_weights(block, suffix)
        assert all(minimum <= weight.min() and weight.max() <= minimum + 1 for weight in weights)
        assert len({weight.flat[0] for weight in weights}) == len(weights) > 5


@parametrize_blocks
def test_regularizers_cover_every_projection_and_survive_the_config(create_block):
    options = {"kernel_regularizer": keras.regularizers.L2(0.5), "bias_regularizer": "l1", "bias_initializer": "ones"}
    original = create_block(gated_feed_forward=True, **options)
    block = build_block(lambda: type(original).from_config(original.get_config()))
    kernel_loss = 0.5 * sum(np.sum(kernel**2) for kernel in select_weights(block, "kernel"))
    bias_loss = 0.01 * sum(bias.size for bias in select_weights(block, "bias"))
    assert float(sum(block.losses)) == pytest.approx(kernel_loss + bias_loss, rel=1e-5)


@parametrize_blocks
def test_seed_determines_every_dropout_mask(create_block):
    blocks = [build_block(create_block, seed=seed) for seed in (0, 0, 1)]
    for block in blocks[1:]:
        block.set_weights(blocks[0].get_weights())
    seed_states = [variable.numpy().tolist() for variable in blocks[0].variables if "seed" in variable.name]
    assert len(seed_states) > 1
    assert all(first != second for first, second in itertools.combinations(seed_states, 2))
    first_output, same_seed_output, other_seed_output = (block(X, MEMORY, training=True) for block in blocks)
    np.testing.assert_array_equal(first_output, same_seed_output)
    assert not np.allclose(first_output, other_seed_output)


@parametrize_blocks
def test_only_requested_attention_weights_are_computed(create_block, monkeypatch):
    compute_attention = multi_head_attention.compute_attention
    weight_shapes = []

    def record_weights(*args, **kwargs):
        output, weights = compute_attention(*args, **kwargs)
        if weights is not None:
            weight_shapes.append(tuple(weights.shape))
        return output, weights

    monkeypatch.setattr(multi_head_attention, "compute_attention", record_weights)
    decoder = L.TransformerDecoder(L.TokenEmbedding(5, WIDTH), [create_block(), create_block()], None)
    tokens = np.ones((2, 5), "int32")
    decoder(tokens, MEMORY)
    assert not weight_shapes
    decoder(tokens, MEMORY, return_attention_scores=True)
    assert weight_shapes == [(2, 4, 5, 4)] * getattr(decoder.blocks[-1], "max_steps", 1)


def test_universal_block_with_a_position_encoding_ignores_absolute_positions():
    block = L.UniversalTransformerBlock(2, 12, 2, adaptive=False, position_encoding="rotary")
    shifted = np.pad(X, [(0, 0), (3, 0), (0, 0)])
    shifted_output = block(shifted, x_mask=np.tile(np.arange(8) >= 3, (2, 1)))
    np.testing.assert_allclose(shifted_output[:, 3:], block(X), atol=1e-5)


def test_options_that_cannot_apply_raise():
    with pytest.raises(UserError, match="`gated_feed_forward` needs"):
        L.UniversalTransformerBlock(2, 12, 2, transition="convolution", gated_feed_forward=True)
    with pytest.raises(UserError, match="`sliding_window` applies only to self-attention"):
        L.WeightedDecoderBlock(L.MultiBranchAttention(2, 12, sliding_window=2))(X, MEMORY)
    with pytest.raises(UserError, match="normalization='batch'"):
        L.TransformerEncoderBlock(2, 12, normalization="batch")


def test_every_option_is_in_the_signature_and_the_docstring():
    for name in BlockOptions.get_names():
        assert name in inspect.signature(L.TransformerEncoderBlock.__init__).parameters
        assert name in L.TransformerEncoderBlock.__doc__
