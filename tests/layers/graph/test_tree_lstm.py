"""`TreeLSTM` against Keras's LSTM and a recursive NumPy implementation."""

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import keras_align as ka
from keras_align import layers as L
from support.execution_modes import assert_second_batch_item_is_rejected
from support.formulas import build_with_random_weights, draw_normal, sigmoid
from support.runtimes import run_export


def test_chain_matches_keras_lstm():
    nodes = draw_normal(2, 4, 3)
    parents = np.array([[1, 2, 3, -1]] * 2)
    layer = build_with_random_weights(L.TreeLSTM(5), nodes, parents)
    reference = keras.layers.LSTM(5, return_sequences=True)
    reference.build(nodes.shape)
    reference.set_weights(layer.get_weights())
    np.testing.assert_allclose(layer(nodes, parents), reference(nodes), atol=1e-5)


@given(seed=st.integers(0, 99), node_count=st.integers(1, 7))
def test_matches_recursion_in_any_node_order(seed, node_count):
    generator = np.random.default_rng(seed)
    order = generator.permutation(node_count)
    parents = np.full(node_count, -1)
    parents[order[1:]] = [order[generator.integers(index)] for index in range(1, node_count)]
    nodes = draw_normal(1, node_count, 3, seed=seed)
    layer = build_with_random_weights(L.TreeLSTM(2), nodes, parents[None])
    kernel, recurrent_kernel, bias = layer.get_weights()

    def compute_states(node):
        child_states = [compute_states(child) for child in np.flatnonzero(parents == node)]
        input_logits = nodes[0, node] @ kernel + bias
        logits = input_logits + sum(child_hidden @ recurrent_kernel for child_hidden, _ in child_states)
        input_gate, _, candidate, output_gate = np.split(logits, 4)
        cell_state = sigmoid(input_gate) * np.tanh(candidate)
        for child_hidden, child_cell in child_states:
            forget_gate = np.split(input_logits + child_hidden @ recurrent_kernel, 4)[1]
            cell_state += sigmoid(forget_gate) * child_cell
        return sigmoid(output_gate) * np.tanh(cell_state), cell_state

    expected = [compute_states(node)[0] for node in range(node_count)]
    np.testing.assert_allclose(layer(nodes, parents[None])[0], expected, atol=1e-5)


def test_self_parent_is_a_root_and_masked_nodes_may_hold_any_value():
    layer = L.TreeLSTM(2)
    nodes = draw_normal(1, 4, 3)
    expected = layer(nodes[:, :3], np.array([[-1, 0, 0]]))
    nodes[0, 3] = np.nan
    actual = layer(nodes, np.array([[0, 0, 0, 99]]), nodes_mask=np.array([[True, True, True, False]]))
    np.testing.assert_allclose(actual[:, :3], expected, atol=1e-5)


@pytest.mark.parametrize("invalid_parents", [[-1, 0, 3], [-2, 0, 0], [-1, 2, 1]], ids=["large", "negative", "cycle"])
@pytest.mark.integration
def test_invalid_parents_are_rejected(invalid_parents):
    parents = np.array([[1, 2, -1], invalid_parents], "int32")
    assert_second_batch_item_is_rejected(L.TreeLSTM(2), (draw_normal(2, 3, 4), parents), "`parents` must")


def test_float_parents_raise():
    with pytest.raises(ValueError, match="parents.dtype=float32"):
        L.TreeLSTM(2)(draw_normal(1, 2, 4), np.array([[-1, 0.5]], "float32"))


@pytest.mark.integration
def test_keras_onnx_export_sums_siblings_and_returns_nan_for_invalid_parents(tmp_path):
    import onnxruntime

    nodes_input = keras.Input((None, 3), name="nodes")
    parents_input = keras.Input((None,), dtype="int32", name="parents")
    model = keras.Model([nodes_input, parents_input], L.TreeLSTM(2)(nodes_input, parents_input))
    nodes = draw_normal(2, 4, 3)
    parents = np.array([[-1, 0, 0, 2], [-1, 0, 0, 4]], "int32")
    expected = model([nodes[:1], parents[:1]])

    model.export(tmp_path / "model.onnx", format="onnx", verbose=False)
    (actual,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"nodes": nodes, "parents": parents})
    np.testing.assert_allclose(actual[:1], expected, atol=1e-5)
    assert np.isnan(actual[1]).all()


@pytest.mark.slow
def test_export_verification_generates_valid_parents(tmp_path):
    nodes_input = keras.Input((None, 3), name="nodes")
    parents_input = keras.Input((None,), dtype="int32", name="parents")
    model = keras.Model([nodes_input, parents_input], L.TreeLSTM(2)(nodes_input, parents_input))
    inputs = {"nodes": draw_normal(2, 4, 3), "parents": np.array([[-1, 0, 0, 2], [-1, 2, 1, 0]], "int32")}
    expected = model([array[:1] for array in inputs.values()])

    ka.export(model, tmp_path)
    for format_name in ("onnx", "litert"):
        (actual,) = run_export(tmp_path, format_name, inputs).values()
        np.testing.assert_allclose(actual[:1], expected, atol=1e-5)
        assert np.isnan(actual[1]).all()
