"""`AttentionRNN` against NumPy, and its rollout against teacher forcing."""

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import ops

import keras_align as ka
from keras_align import layers as L
from support.autodiff import compute_gradients, convert_to_numpy
from support.conformance.parametrize import requires_tensorflow
from support.formulas import build_with_random_weights, draw_normal, make_length_mask, softmax

INPUTS = draw_normal(2, 4, 3)
MEMORY = draw_normal(2, 6, 7)
MEMORY_MASK = make_length_mask(6, 2)

ATTENTION_FACTORIES = {
    "bahdanau": lambda: L.BahdanauAttention(2),
    "luong": L.LuongAttention,
    "soft": lambda: L.SoftAttention(2, gate=True),
    "monotonic": lambda: L.MonotonicAttention(L.LuongAttention()),
}


def create_stacked_cell():
    return keras.layers.StackedRNNCells([keras.layers.GRUCell(2), keras.layers.LSTMCell(5)])


def build_rnn(cell=None, attention=None, **options):
    rnn = L.AttentionRNN(cell or keras.layers.GRUCell(5), attention or L.LuongAttention(), **options)
    return build_with_random_weights(rnn, INPUTS[:, :1], MEMORY)


def assert_close(actual, expected):
    for actual_tensor, expected_tensor in zip(keras.tree.flatten(actual), keras.tree.flatten(expected), strict=True):
        np.testing.assert_allclose(*convert_to_numpy([actual_tensor, expected_tensor]), atol=1e-5, equal_nan=False)


def build_forecaster(steps_shape=(None,), **call_options):
    """Returns a model from `[history, steps]` to a forecast, its alignment and its masked mean."""
    keras.utils.set_random_seed(0)
    history = keras.Input((None, 3), name="history")
    steps = keras.Input(batch_shape=steps_shape, dtype="int32", name="steps")
    memory = L.RecurrentEncoder(2, return_state=True)(history)
    rnn = L.AttentionRNN(keras.layers.GRUCell(4), L.LuongAttention(), project_output=True, name="rnn")
    forecast, alignment = rnn(history, memory, steps=steps, return_attention_scores=True, **call_options)
    mean = keras.layers.GlobalAveragePooling1D()(forecast)
    return keras.Model([history, steps], {"forecast": forecast, "alignment": alignment, "mean": mean})


@pytest.mark.parametrize("project_output", [False, True])
def test_matches_numpy_and_skips_masked_steps(project_output):
    rnn = build_rnn(keras.layers.SimpleRNNCell(5), project_output=project_output)
    kernel, recurrent_kernel, bias = rnn.cell.get_weights()
    inputs_mask = np.array([[1, 1, 1, 1], [0, 1, 0, 1]], bool)
    initial_state = draw_normal(2, 5)
    expected_output = np.zeros((2, 4, 3 if project_output else 5))
    expected_alignment = np.zeros((2, 4, 6))
    for row, state in enumerate(initial_state):
        memory = MEMORY[row, MEMORY_MASK[row]]
        feedback = np.zeros(5)
        for index in np.flatnonzero(inputs_mask[row]):
            state = np.tanh(np.concatenate([INPUTS[row, index], feedback]) @ kernel + state @ recurrent_kernel + bias)
            weights = softmax(memory @ rnn.attention.get_weights()[0] @ state)
            feedback = np.tanh(np.concatenate([state, weights @ memory]) @ rnn.combine.get_weights()[0])
            expected_alignment[row, index, : len(memory)] = weights
            if project_output:
                projection_kernel, projection_bias = rnn.projection.get_weights()
                expected_output[row, index] = feedback @ projection_kernel + projection_bias
            else:
                expected_output[row, index] = feedback

    actual = rnn(INPUTS, MEMORY, initial_state, inputs_mask, MEMORY_MASK, return_attention_scores=True)
    assert_close(actual, (expected_output, expected_alignment))


@pytest.mark.integration
@pytest.mark.parametrize("attention_name", ATTENTION_FACTORIES)
@settings(max_examples=4)
@given(prefix_mask=st.lists(st.booleans(), min_size=1, max_size=4).filter(any), steps=st.integers(1, 3))
def test_rollout_equals_teacher_forcing_on_its_own_outputs(attention_name, prefix_mask, steps):
    rnn = build_rnn(
        create_stacked_cell(), ATTENTION_FACTORIES[attention_name](), project_output=True, return_state=True
    )
    options = {"memory_mask": MEMORY_MASK, "return_attention_scores": True}
    prefix = INPUTS[:, : len(prefix_mask)]
    rollout = convert_to_numpy(rnn(prefix, MEMORY, inputs_mask=np.tile(prefix_mask, (2, 1)), steps=steps, **options))
    forced_inputs = np.concatenate([prefix[:, prefix_mask], rollout[0][:, :-1]], axis=1)
    output, alignment, *state = rnn(forced_inputs, MEMORY, **options)
    assert_close(rollout, (output[:, -steps:], alignment[:, -steps:], *state))


def test_rollout_gradient_flows_through_the_fed_back_outputs():
    rnn = build_rnn(project_output=True)

    def feed_back_output(x):
        return rnn(ops.concatenate([x, rnn(x, MEMORY)[:, -1:]], axis=1), MEMORY)[:, -2:]

    actual = compute_gradients(lambda x: rnn(x, MEMORY, steps=2, training=True), INPUTS[:, :2])
    assert_close(actual, compute_gradients(feed_back_output, INPUTS[:, :2]))


def test_returned_state_continues_the_sequence():
    rnn = build_rnn(create_stacked_cell(), ATTENTION_FACTORIES["monotonic"](), return_state=True)
    expected_output, *expected_state = rnn(INPUTS, MEMORY)
    first_output, *state = rnn(INPUTS[:, :2], MEMORY)
    second_output, *state = rnn(INPUTS[:, 2:], MEMORY, initial_state=state)
    assert_close([ops.concatenate([first_output, second_output], axis=1), state], [expected_output, expected_state])


def test_memory_tuple_holds_the_initial_state():
    rnn = build_rnn()
    state = draw_normal(2, 5)
    assert_close(rnn(INPUTS, (MEMORY, state)), rnn(INPUTS, MEMORY, initial_state=[state]))


@pytest.mark.parametrize("steps", [np.int64(2), np.array(2), np.array([2]), np.array([3, 1]), np.array([[1], [2]])])
def test_each_batch_item_stops_at_its_own_horizon(steps):
    rnn = build_rnn(project_output=True)
    prefix_mask = make_length_mask(2, 1)
    mask = make_length_mask(*np.broadcast_to(np.ravel(steps), 2))[..., None]
    expected = convert_to_numpy(rnn(INPUTS[:, :2], MEMORY, mask=prefix_mask, steps=mask.shape[1])) * mask
    output = rnn(INPUTS[:, :2], MEMORY, mask=prefix_mask, steps=steps)
    assert_close(output, expected)
    assert_close(keras.layers.GlobalAveragePooling1D()(output), expected.sum(axis=1) / mask.sum(axis=1))


def test_coverage_loss_counts_the_steps_of_a_rollout():
    rnn = build_rnn(attention=L.SoftAttention(2, coverage_weight=0.5), project_output=True)
    _, alignment = convert_to_numpy(rnn(INPUTS, MEMORY, steps=np.array([2, 1]), return_attention_scores=True))
    assert_close(rnn.losses, [np.array(0.5 * np.mean((1 - alignment.sum(axis=1)) ** 2))])


def test_layer_dtype_may_differ_from_the_cell_dtype():
    expected = convert_to_numpy(build_rnn(project_output=True)(INPUTS, MEMORY, steps=2))
    actual = convert_to_numpy(build_rnn(project_output=True, dtype="mixed_float16")(INPUTS, MEMORY, steps=2))
    assert actual.dtype == np.float16
    np.testing.assert_allclose(actual, expected, atol=0.02)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"steps": 0}, "steps=0"),
        ({"steps": 2.0}, "`steps` must be an integer.*steps=2.0"),
        ({"steps": np.array([2.0, 2.0])}, "`steps` must have an integer dtype"),
        ({"steps": np.array([2, 2, 2])}, r"steps.shape=\(3,\)"),
        ({"steps": np.array([2, 0])}, r"at least 1.*steps\[1\]=0"),
        ({"steps": np.array([2, 4]), "max_steps": 3}, r"max_steps=3.*steps\[1\]=4"),
        ({"max_steps": 3}, "`max_steps` requires a tensor"),
        ({"initial_state": draw_normal(2, 4)}, r"initial_state\[0\].shape=\(2, 4\)"),
        ({"initial_state": [draw_normal(2, 5)] * 2}, r"widths \[5\].*\[\(2, 5\), \(2, 5\)\]"),
        ({"memory": (MEMORY, draw_normal(2, 5)), "initial_state": draw_normal(2, 5)}, "`initial_state` must be None"),
    ],
)
def test_invalid_call_arguments_raise(arguments, message):
    rnn = L.AttentionRNN(keras.layers.GRUCell(5), L.LuongAttention(), project_output=True)
    with pytest.raises(ValueError, match=message):
        rnn(INPUTS, **{"memory": MEMORY, **arguments})


def test_rollout_without_a_projection_raises():
    with pytest.raises(ValueError, match="`steps` requires `project_output=True`"):
        L.AttentionRNN(keras.layers.GRUCell(5), L.LuongAttention())(INPUTS, MEMORY, steps=2)


@pytest.mark.skipif(keras.backend.backend() != "jax", reason="Only JAX requires static shapes.")
def test_traced_horizon_requires_max_steps_on_jax():
    with pytest.raises(ValueError, match="`max_steps` is required"):
        build_forecaster().predict_on_batch([INPUTS, np.array([2, 3])])


@pytest.mark.parametrize("max_steps", [pytest.param(None, marks=pytest.mark.slow), 3])
@pytest.mark.integration
def test_model_with_a_horizon_input_reloads_and_trains_compiled(max_steps, tmp_path):
    if max_steps is None and keras.backend.backend() == "jax":
        pytest.skip("JAX requires `max_steps`.")
    model = build_forecaster(max_steps=max_steps)
    assert model.output["forecast"].shape == (None, max_steps, 3)
    inputs = [INPUTS, np.array([3, 1], "int32")]
    expected = convert_to_numpy(model(inputs))
    assert_close(expected["mean"], expected["forecast"].sum(axis=1) / inputs[1][:, None])

    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_close(loaded(inputs), expected)
    training_model = keras.Model(loaded.inputs, loaded.output["forecast"])
    training_model.compile(keras.optimizers.SGD(0.1), "mse", jit_compile=keras.backend.backend() != "torch")
    loss = training_model.train_on_batch(inputs, expected["forecast"] + 1)
    assert loss == pytest.approx(1.0, abs=1e-4)
    for trained_weight, initial_weight in zip(loaded.get_weights(), model.get_weights(), strict=True):
        assert not np.array_equal(trained_weight, initial_weight)


@requires_tensorflow
@pytest.mark.parametrize(
    "steps_shape",
    [
        pytest.param((None, 1), marks=pytest.mark.integration),
        pytest.param((None,), marks=pytest.mark.slow),
        pytest.param((), marks=pytest.mark.slow),
    ],
    ids=["column", "vector", "scalar"],
)
def test_one_export_forecasts_any_horizon(steps_shape, tmp_path):
    from support.runtimes import FORMATS, load_export

    model = build_forecaster(steps_shape)
    ka.export(model, tmp_path)
    run_functions = {format_name: load_export(tmp_path, format_name) for format_name in FORMATS}
    for step_counts in ([1, 1], [17, 5]):
        steps = np.array(step_counts if steps_shape else step_counts[0], "int32")
        inputs = {"history": INPUTS, "steps": steps[:, None] if len(steps_shape) == 2 else steps}
        expected = model(list(inputs.values()))
        assert expected["forecast"].shape == (2, step_counts[0], 3)
        for run in run_functions.values():
            assert_close(run(inputs), expected)
    for format_name in ("onnx", "litert"):
        assert np.isnan(
            run_functions[format_name]({**inputs, "steps": np.zeros_like(inputs["steps"])})["forecast"]
        ).all()
