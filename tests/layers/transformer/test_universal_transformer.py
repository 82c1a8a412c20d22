import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_align as ka
from keras_align.errors import UserError
from keras_align.layers import UniversalTransformerBlock
from support import block_formulas as formulas
from support.block_formulas import to_float64
from support.runtimes import FORMATS, run_export

X = np.random.default_rng(0).normal(size=(2, 7, 8)).astype("float32")
MEMORY = np.random.default_rng(0).normal(size=(2, 5, 6)).astype("float32")
LENGTHS = (7, 4)
X_MASK = np.arange(7) < np.array(LENGTHS)[:, None]
HALTING_OPTIONS = {
    "ponder_penalty": 0.01,
    "threshold": 0.99,
    "halting_bias": -1.0,
    "halting_scale": 0.5,
    "exit_early": True,
}


def build_block(*inputs, max_steps=5, **options):
    keras.utils.set_random_seed(0)
    block = UniversalTransformerBlock(2, 12, max_steps, dropout=0.0, **options)
    block(*inputs)
    formulas.perturb_weights(block)
    return block


def set_halting_probability(block, probability):
    block.halting.set_weights([np.zeros((8, 1)), np.log([probability / (1 - probability)])])


def encode_positions(positions):
    angles = np.multiply.outer(positions, 10000.0 ** (-np.arange(0, 8, 2) / 8))
    return np.stack([np.sin(angles), np.cos(angles)], -1).reshape(*np.shape(positions), 8)


def convolve_depthwise(x, filters, causal):
    filters = to_float64(filters)
    left_padding = len(filters) - 1 if causal else len(filters) // 2
    channels = [np.convolve(channel, taps[::-1]) for channel, taps in zip(x.T, filters.T, strict=True)]
    return np.stack(channels, -1)[len(filters) - 1 - left_padding :][: len(x)]


def apply_reference_step(block, x, memory, is_running, last_inputs):
    """Applies the block once. `last_inputs` keeps each position's convolution inputs from its last running step."""
    transition = block.transition_layer
    causal = memory is not None

    def apply_transition(x):
        if block.transition == "feed_forward":
            return formulas.apply_feed_forward(transition, x)
        last_x, last_hidden = last_inputs
        last_x[is_running] = x[is_running]
        hidden = formulas.apply_dense(transition.expand, convolve_depthwise(last_x, transition.filters[0], causal))
        last_hidden[is_running] = np.maximum(hidden, 0)[is_running]
        return formulas.apply_dense(transition.contract, convolve_depthwise(last_hidden, transition.filters[1], causal))

    x = formulas.apply_residual(
        block.self_residual, x, lambda x: formulas.apply_attention(block.self_attention, x, causal=causal)
    )
    if memory is not None:
        x = formulas.apply_residual(
            block.cross_residual, x, lambda x: formulas.apply_attention(block.cross_attention, x, memory)
        )
    return formulas.apply_residual(block.transition_residual, x, apply_transition)


def compute_reference(block, sequence, memory=None):
    """Returns the output for one unpadded sequence, and the weights (steps, positions) of its states."""
    length = len(sequence)
    state = sequence.astype(np.float64)
    states = []
    weights = np.zeros((block.max_steps, length))
    is_running = np.ones(length, bool)
    step_numbers = np.ones(length)
    last_inputs = [np.zeros((length, 8)), np.zeros((length, 12))]
    for step in range(block.max_steps):
        x = state + block.signal_scale * (encode_positions(np.arange(length) + 1) + encode_positions(step_numbers))
        logits = formulas.apply_dense(block.halting, block.halting_scale * x)[:, 0] if block.adaptive else -np.inf
        probabilities = np.ones(length) / (1 + np.exp(-logits))
        state = np.where(is_running[:, None], apply_reference_step(block, x, memory, is_running, last_inputs), state)
        states.append(state)
        for position in np.flatnonzero(is_running):
            total_weight = weights[:, position].sum()
            is_running[position] = total_weight + probabilities[position] <= 0.99 and step + 1 < block.max_steps
            weights[step, position] = probabilities[position] if is_running[position] else 1 - total_weight
            step_numbers[position] += 1
    output = np.einsum("sp,spd->pd", weights, states)
    if block.adaptive or block.norm_first:
        output = formulas.apply_layer_norm(block.norm, output)
    return output, weights


@pytest.mark.parametrize(
    ("transition", "memory"),
    [
        pytest.param("feed_forward", None, id="feed-forward-encoder"),
        pytest.param("convolution", MEMORY, id="convolution-decoder"),
        pytest.param("feed_forward", MEMORY, id="feed-forward-decoder", marks=pytest.mark.slow),
        pytest.param("convolution", None, id="convolution-encoder", marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize(
    "options",
    [
        {"signal_scale": 0.5, "halting_scale": 0.7, "halting_bias": 0.0},
        {"norm_first": False, "halting_bias": 0.0},
        {"adaptive": False, "norm_first": False, "max_steps": 2},
    ],
    ids=["adaptive", "post-norm", "fixed-depth"],
)
def test_output_equals_formula_in_training_and_inference(transition, memory, options):
    block = build_block(X, memory, transition=transition, **options)
    for training in (True, False):
        output, step_counts = map(to_float64, block(X, memory, x_mask=X_MASK, return_steps=True, training=training))
        ponder_costs = []
        for row, length in enumerate(LENGTHS):
            expected, weights = compute_reference(block, X[row, :length], None if memory is None else memory[row])
            depths = 1 + np.array([np.flatnonzero(column)[-1] for column in weights.T])
            np.testing.assert_allclose(output[row, :length], expected, atol=5e-5)
            np.testing.assert_array_equal(step_counts[row], np.pad(depths, (0, 7 - length)))
            ponder_costs.extend(depths + weights[depths - 1, np.arange(length)])
        np.testing.assert_allclose(block.losses, [0.01 * np.mean(ponder_costs)] if block.adaptive else [], rtol=1e-5)
    if block.adaptive:
        assert len(np.unique(step_counts[X_MASK])) > 1


@pytest.mark.parametrize(("max_steps", "expected_weights"), [(6, [0.3, 0.3, 0.3, 0.1, 0, 0]), (2, [0.3, 0.7])])
def test_constant_halting_probability_gives_known_weights(max_steps, expected_weights):
    block = build_block(X, max_steps=max_steps, ponder_penalty=1.0)
    set_halting_probability(block, 0.3)
    output, step_counts = block(X, return_steps=True)
    expected_output, weights = compute_reference(block, X[0])
    depth = np.count_nonzero(expected_weights)
    np.testing.assert_allclose(weights[:, 0], expected_weights, atol=1e-6)
    np.testing.assert_allclose(output[0], expected_output, atol=5e-5)
    np.testing.assert_array_equal(step_counts, depth)
    np.testing.assert_allclose(block.losses, [depth + expected_weights[depth - 1]], rtol=1e-5)


def test_parameter_count_is_independent_of_depth():
    assert build_block(X, MEMORY, max_steps=1).count_params() == build_block(X, MEMORY, max_steps=9).count_params()


@pytest.mark.integration
@pytest.mark.parametrize(("exit_early", "expected_count"), [(True, 2), pytest.param(False, 5, marks=pytest.mark.slow)])
def test_compiled_inference_stops_when_every_position_has_halted(exit_early, expected_count, monkeypatch):
    block = build_block(X, MEMORY, exit_early=exit_early)
    set_halting_probability(block, 0.6)
    iteration_count = tf.Variable(0)
    transform = block.transition_layer.transform

    def count_and_transform(*args):
        iteration_count.assign_add(1)
        return transform(*args)

    monkeypatch.setattr(block.transition_layer, "transform", count_and_transform)
    tf.function(lambda: block(X, MEMORY, x_mask=X_MASK), autograph=False)()
    assert iteration_count.numpy() == expected_count
    context, state = block.start(tf.constant(MEMORY), None)
    tf.function(block.step, autograph=False)(tf.constant(X[:, 0]), tf.constant(0), context, state)
    assert iteration_count.numpy() == 2 * expected_count


@pytest.mark.integration
@pytest.mark.parametrize(
    ("transition", "max_length"),
    [
        ("convolution", None),
        ("feed_forward", 8),
        pytest.param("convolution", 8, marks=pytest.mark.slow),
        pytest.param("feed_forward", None, marks=pytest.mark.slow),
    ],
)
def test_deep_token_reads_the_cache_of_a_token_that_halted_early(transition, max_length):
    block = build_block(X, MEMORY, transition=transition, max_steps=4)
    block.halting.set_weights([np.eye(8, 1), np.zeros(1)])  # The first feature is the halting logit.
    x = X.copy()
    x[..., 0] = [[20, -20, 20, 20, -20, 20, -20], [20, 20, -20, 20, -20, -20, 20]]
    expected_output, expected_step_counts = map(to_float64, block(x, MEMORY, return_steps=True))
    np.testing.assert_array_equal(expected_step_counts, np.where(x[..., 0] > 0, 1, 4))
    context, state = block.start(tf.constant(MEMORY), None, max_length)
    for index in range(x.shape[1]):
        output, state, _ = block.step(tf.constant(x[:, index]), tf.constant(index), context, state)
        np.testing.assert_allclose(output, expected_output[:, index], atol=1e-5)
        np.testing.assert_array_equal(block.report(state)["steps"], expected_step_counts[:, index])


@pytest.mark.slow
def test_copy_task_is_learned_and_a_large_penalty_lowers_the_depth():
    tokens = np.random.default_rng(0).integers(1, 9, (96, 6))
    mean_depths = {}
    for penalty in (0.0, 1.0):
        keras.utils.set_random_seed(0)
        ids = keras.Input((6,), dtype="int32")
        block = UniversalTransformerBlock(2, 16, 3, 0.0, ponder_penalty=penalty, halting_bias=-2.0, halting_scale=0.1)
        states, step_counts = block(ka.layers.TokenEmbedding(9, 16)(ids), return_steps=True)
        model = keras.Model(ids, keras.layers.Dense(9)(states))
        initial_weights = block.halting.get_weights()
        model.compile(keras.optimizers.Adam(0.02), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        model.fit(tokens[:80], tokens[:80], batch_size=8, epochs=8, verbose=0)
        np.testing.assert_array_equal(np.argmax(model(tokens[80:]), -1), tokens[80:])
        for initial_weight, weight in zip(initial_weights, block.halting.get_weights(), strict=True):
            assert (weight != initial_weight).all()
        mean_depths[penalty] = np.mean(keras.Model(ids, step_counts)(tokens[80:]))
    assert mean_depths[1.0] < mean_depths[0.0] - 0.5


SOURCE_IDS = np.array([[3, 4, 5, 6, 7], [8, 9, 0, 0, 0]], "int32")
SEARCH_OPTIONS = {"beam_size": 2, "max_length": 5}


def build_adaptive_translator():
    keras.utils.set_random_seed(0)
    options = {"adaptive": True, "halting_bias": 0.0, "halting_scale": 1.0, "transition": "convolution"}
    return ka.models.build("universal", 13, width=8, intermediate_dim=4, num_heads=2, **options)


@pytest.mark.slow
def test_generation_reports_the_steps_of_each_token():
    model = build_adaptive_translator()
    results = model.generate(SOURCE_IDS, **SEARCH_OPTIONS)

    ids = results["ids"][:, 0]
    target_ids = np.where(ids > 0, np.insert(ids[:, :-1], 0, 1, axis=1), 0).astype("int32")
    memory, memory_mask, _ = model.encode([tf.constant(SOURCE_IDS)])
    embedded = model.decoder.embedding(target_ids)
    _, expected_step_counts = model.decoder.blocks[0](embedded, memory, memory_mask=memory_mask, return_steps=True)
    np.testing.assert_array_equal(results["steps"][:, 0], expected_step_counts)
    np.testing.assert_array_equal(results["source_steps"][:, 0] > 0, SOURCE_IDS > 0)
    assert len(np.unique(results["steps"][:, 0][ids > 0])) > 1

    unpadded_results = model.generate(SOURCE_IDS[1:, :2], **SEARCH_OPTIONS)
    np.testing.assert_allclose(unpadded_results["scores"], results["scores"][1:], atol=1e-5)


@pytest.mark.slow
def test_every_export_reports_the_steps_of_each_token(tmp_path):
    model = build_adaptive_translator()
    expected = model.generate(SOURCE_IDS, **SEARCH_OPTIONS)
    ka.export(model, tmp_path, **SEARCH_OPTIONS)
    for format_name in FORMATS:
        if format_name == "saved_model":
            actual = run_export(tmp_path, format_name, {"source": SOURCE_IDS, "source_length": np.int32([5, 2])}, "ids")
        else:
            actual = run_export(tmp_path, format_name, {"source": SOURCE_IDS})
        for name in ("steps", "source_steps"):
            np.testing.assert_array_equal(actual[name], expected[name])


@pytest.mark.parametrize(("name", "value"), HALTING_OPTIONS.items())
def test_halting_option_without_act_raises(name, value):
    with pytest.raises(UserError, match=f"adaptive=False, {name}={value}"):
        UniversalTransformerBlock(2, 12, 3, adaptive=False, **{name: value})


def test_fixed_depth_config_with_halting_options_loads():
    config = UniversalTransformerBlock(2, 12, 3, adaptive=False).get_config()
    assert UniversalTransformerBlock(**config).get_config() == config
    assert UniversalTransformerBlock.from_config({**config, **HALTING_OPTIONS}).get_config() == config


@pytest.mark.parametrize(
    ("create", "message"),
    [
        (lambda: UniversalTransformerBlock(2, 8, 0), "max_steps=0"),
        (lambda: UniversalTransformerBlock(3, 8, 2)(X), "=8, num_heads=3"),
        (lambda: UniversalTransformerBlock(2, 8, 2, transition="lstm"), "transition='lstm'"),
        (lambda: UniversalTransformerBlock(2, 8, 2, threshold=1.0), "threshold=1.0"),
        (lambda: UniversalTransformerBlock(2, 8, 2, ponder_penalty=-1), "ponder_penalty=-1"),
        (lambda: build_block(X)(X, MEMORY), "built without a `memory`"),
        (lambda: ka.models.build("universal", 20, max_steps=0), "max_steps=0"),
    ],
)
def test_invalid_arguments_raise(create, message):
    with pytest.raises(UserError, match=message):
        create()
