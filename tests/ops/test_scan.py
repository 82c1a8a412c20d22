"""`scan_sequence` against a Python loop, and through Keras's own ONNX export."""

import keras
import numpy as np
import pytest
from keras import ops

import keras_align as ka
from keras_align import layers as L
from keras_align.backend.trace_mode import TraceMode, trace_mode_scope
from keras_align.ops.scan import scan_sequence
from support.formulas import draw_normal
from support.runtimes import run_export

MASK = np.array([[1, 1, 1, 0], [0, 1, 0, 1]], bool)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("mode", [TraceMode(0), TraceMode.CONVERSION], ids=["scan", "counted_loop"])
def test_matches_python_loop_and_skips_masked_steps(mode, reverse):
    x = draw_normal(2, 4, 3)

    def step(state, step_input, time_index):
        return {"total": 0.5 * state["total"] + step_input * ops.cast(time_index + 1, "float32")}

    with trace_mode_scope(mode):
        final_state, outputs = scan_sequence(step, {"total": ops.ones((2, 3))}, ops.array(x), MASK, ["total"], reverse)

    total = np.ones((2, 3))
    expected = np.empty_like(x)
    for index in reversed(range(4)) if reverse else range(4):
        total = np.where(MASK[:, index, None], 0.5 * total + x[:, index] * (index + 1), total)
        expected[:, index] = total
    np.testing.assert_allclose(outputs["total"], expected, atol=1e-5)
    np.testing.assert_allclose(final_state["total"], total, atol=1e-5)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("length", [1, 16, 17, 33])
def test_counted_loop_visits_each_time_step_once_across_chunks(length, reverse):
    x = draw_normal(2, length, 3)

    def step(state, step_input, time_index):
        return {"total": state["total"] + step_input, "index": ops.full((2, 1), time_index, "int32")}

    initial_state = {"total": ops.zeros((2, 3)), "index": ops.zeros((2, 1), "int32")}
    with trace_mode_scope(TraceMode.CONVERSION):
        _, outputs = scan_sequence(step, initial_state, ops.array(x), None, ["total", "index"], reverse)

    expected = np.cumsum(x[:, ::-1], axis=1)[:, ::-1] if reverse else np.cumsum(x, axis=1)
    np.testing.assert_allclose(outputs["total"], expected, atol=1e-5)
    np.testing.assert_array_equal(outputs["index"][0, :, 0], np.arange(length))


@pytest.mark.integration
@pytest.mark.parametrize("output_names", [[], ["c"]])
def test_litert_keeps_state_entries_that_move_to_other_keys(tmp_path, output_names):
    class DelayLine(keras.layers.Layer):
        def call(self, x):
            def step(state, step_input, time_index):
                return {"a": step_input + state["c"], "b": state["a"], "c": state["b"] * 1.0}

            initial_state = {"a": x[:, 0], "b": 2 * x[:, 0], "c": 3 * x[:, 0]}
            final_state, outputs = scan_sequence(step, initial_state, x, None, output_names)
            return {**final_state, **{f"all_{name}": output for name, output in outputs.items()}}

    x = keras.Input((None, 3), name="x")
    model = keras.Model(x, DelayLine()(x))
    ka.export(model, tmp_path, ["litert"])
    sequences = draw_normal(2, 20, 3)
    actual = run_export(tmp_path, "litert", {"x": sequences})
    for name, expected in model(sequences).items():
        np.testing.assert_allclose(actual[name], expected, atol=1e-5)


@pytest.mark.integration
def test_keras_onnx_export_matches_keras_in_both_directions(tmp_path):
    import onnxruntime

    keras.utils.set_random_seed(0)
    tokens = keras.Input((None,), dtype="int32", name="tokens")
    embedding = L.TokenEmbedding(9, 4)
    memory = L.RecurrentEncoder(3, "lstm", return_state=True)(embedding(tokens))
    decoder = L.AttentionDecoder(embedding, keras.layers.LSTMCell(6), L.LuongAttention(), 5)
    model = keras.Model(tokens, [*memory, *decoder(tokens, memory, return_attention_scores=True)])
    token_ids = np.array([[3, 1, 4, 1, 5], [2, 7, 0, 0, 0]], "int32")
    expected = model(token_ids)

    model.export(tmp_path / "model.onnx", format="onnx", verbose=False)
    actual = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"tokens": token_ids})
    for actual_output, expected_output in zip(actual, expected, strict=True):
        np.testing.assert_allclose(actual_output, expected_output, atol=1e-5)
