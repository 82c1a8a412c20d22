"""Keras's recurrent layers and `RecurrentEncoder` in ONNX and LiteRT, against Keras's own loop."""

import collections
import functools
from typing import NamedTuple

import keras
import numpy as np
import onnx_ir
import onnxruntime
import pytest
import tensorflow as tf
from hypothesis import example, given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from keras import layers

import keras_align as ka
from keras_align.exporting.functions import ForwardFunction
from keras_align.exporting.litert import conversion as litert_conversion
from keras_align.exporting.onnx import conversion as onnx_conversion
from keras_align.exporting.recurrent.time_distributed import time_distributed_scope
from keras_align.models.traversal import list_layers
from support import recurrent_models
from support.recurrent_models import build_model, create_case, create_inputs
from support.runtimes import FORMATS, load_export, run_export

pytestmark = [
    pytest.mark.integration,
    pytest.mark.xdist_group("recurrent_layers"),
    # In Keras 3.16.0, a recurrent layer applies its mask but does not attach it to its output, and warns.
    pytest.mark.filterwarnings("ignore:.*was passed an input with a mask:UserWarning"),
]

CONVERTED_FORMATS = ("onnx", "litert")
MASKS = arrays(bool, st.tuples(st.integers(1, 5), st.integers(1, 20)), fill=st.nothing())
# Right padding, left padding, holes, no valid step, no masked step.
TYPICAL_MASK = np.array([[1, 1, 0, 0, 0], [0, 0, 1, 1, 1], [0, 1, 0, 1, 0], [0, 0, 0, 0, 0], [1, 1, 1, 1, 1]], bool)
CHUNKED_MASK = np.random.default_rng(0).random((2, 531)) < 0.7  # spans every level of LiteRT's chunked loop


class ConvertedModel(NamedTuple):
    is_native: bool
    run_keras: object
    runners: dict
    onnx_path: object


def convert_model(model, directory):
    """Writes both files without verifying them, and returns a runner for each."""
    function = ForwardFunction(model)
    (directory / "model.onnx").write_bytes(onnx_conversion.convert(function, None))
    (directory / "model.tflite").write_bytes(litert_conversion.convert(function, None))
    return {format_name: load_export(directory, format_name) for format_name in CONVERTED_FORMATS}


def list_onnx_nodes(path):
    return list(onnx_ir.load(path).graph.all_nodes())


def assert_outputs_close(actual, expected, description):
    assert set(actual) == set(expected)
    for name, expected_output in expected.items():
        np.testing.assert_allclose(
            actual[name], np.asarray(expected_output), atol=2e-5, strict=True, err_msg=f"{description}: {name}"
        )


def build_classifier():
    keras.utils.set_random_seed(0)
    tokens = keras.Input((None,), dtype="int32", name="tokens")
    x = layers.Embedding(20, 48, mask_zero=True, embeddings_initializer="glorot_normal")(tokens)
    x = layers.Bidirectional(layers.LSTM(48, return_sequences=True))(x)
    return keras.Model(tokens, {"y": layers.GRU(48)(x)})


@pytest.fixture(
    scope="module",
    params=[
        "NATIVE_CASES",
        "LOOP_CASES",
        pytest.param("MORE_NATIVE_CASES", marks=pytest.mark.slow),
        pytest.param("MORE_LOOP_CASES", marks=pytest.mark.slow),
    ],
)
def converted(request, tmp_path_factory):
    model = build_model(getattr(recurrent_models, request.param))
    directory = tmp_path_factory.mktemp("recurrent")
    specs = {name: tf.TensorSpec(x.shape, x.dtype) for name, x in model.input.items()}
    with time_distributed_scope(model):  # has its own test against eager Keras
        run_keras = tf.function(functools.partial(model, training=False), autograph=False).get_concrete_function(specs)
    return ConvertedModel(
        "NATIVE" in request.param, run_keras, convert_model(model, directory), directory / "model.onnx"
    )


@given(mask=MASKS)
@example(mask=TYPICAL_MASK)
@example(mask=CHUNKED_MASK)
@example(mask=np.zeros((1, 1), bool))
def test_outputs_match_keras_under_any_mask(converted, mask):
    inputs = create_inputs(mask)
    expected = converted.run_keras(keras.tree.map_structure(tf.constant, inputs))
    for format_name, run in converted.runners.items():
        assert_outputs_close(run(inputs), expected, format_name)


def test_onnx_returns_empty_outputs_for_an_empty_batch(converted):
    run = converted.runners["onnx"]
    one_row_outputs = run(create_inputs(np.ones((1, 3), bool)))
    for name, output in run(create_inputs(np.ones((0, 3), bool))).items():
        assert output.shape == (0, *one_row_outputs[name].shape[1:])


def test_native_operators_are_used_exactly_where_cuda_computes_them_correctly(converted):
    nodes = list_onnx_nodes(converted.onnx_path)
    operators = [node for node in nodes if node.op_type in ("LSTM", "GRU")]
    assert bool(operators) == converted.is_native
    assert any(node.op_type == "Loop" for node in nodes) != converted.is_native
    for node in operators:
        attributes = {name: attribute.value for name, attribute in node.attributes.items()}
        assert attributes.pop("direction") in ("forward", "bidirectional")
        assert attributes.pop("hidden_size") > 0
        assert attributes == ({"linear_before_reset": 1} if node.op_type == "GRU" else {})


def test_onnx_raises_an_error_for_a_sequence_without_time_steps(tmp_path):
    x = keras.Input((None, 4), name="x")
    path = ka.export(keras.Model(x, layers.GRU(3)(x)), tmp_path, ["onnx"])["onnx"]
    with pytest.raises(Exception, match="Reshape"):
        onnxruntime.InferenceSession(path).run(None, {"x": np.zeros((2, 0, 4), "float32")})


def test_nan_at_masked_steps_does_not_reach_the_outputs(tmp_path):
    model = build_model({"gru": create_case(layers.GRU, 3, return_sequences=True, return_state=True)})
    inputs = create_inputs(TYPICAL_MASK)
    expected = model(inputs)
    inputs["x"][~TYPICAL_MASK] = np.nan
    for format_name, run in convert_model(model, tmp_path).items():
        assert_outputs_close(run(inputs), expected, format_name)


@pytest.mark.slow
@pytest.mark.parametrize("length", [5, 40])
def test_static_shapes_and_unrolled_layers_match_keras(tmp_path, length):
    cases = {
        "bilstm": recurrent_models.NATIVE_CASES["bilstm"],
        "reset_before": recurrent_models.LOOP_CASES["reset_before"],
    }
    if length == 5:
        cases["unrolled"] = create_case(layers.GRU, 3, unroll=True, go_backwards=True, return_sequences=True)
        cases["unrolled_simple"] = create_case(layers.SimpleRNN, 3, unroll=True)
    model = build_model(cases, len(TYPICAL_MASK), length)
    inputs = create_inputs(np.tile(TYPICAL_MASK, (1, length // 5)))
    for format_name, run in convert_model(model, tmp_path).items():
        assert_outputs_close(run(inputs), model(inputs), format_name)


def test_time_distributed_with_a_dynamic_time_axis_matches_eager_keras(tmp_path):
    keras.utils.set_random_seed(0)
    tokens = keras.Input((None, None), dtype="int32", name="tokens")
    sentence_encoder = keras.Sequential(
        [keras.Input((None,), dtype="int32"), layers.Embedding(9, 4, mask_zero=True), layers.GRU(3)]
    )
    x = layers.TimeDistributed(sentence_encoder)(tokens)
    model = keras.Model(tokens, {"y": layers.TimeDistributed(layers.Dense(2))(x)})
    ka.export(model, tmp_path)
    token_ids = np.random.default_rng(0).integers(0, 4, (2, 5, 3), dtype="int32")
    for format_name in FORMATS:
        assert_outputs_close(run_export(tmp_path, format_name, {"tokens": token_ids}), model(token_ids), format_name)


@pytest.mark.parametrize(
    ("quantize", "bytes_per_weight"),
    [pytest.param(None, 4, marks=pytest.mark.slow), ("int8", 1), pytest.param("float16", 2, marks=pytest.mark.slow)],
)
def test_onnx_weights_are_stored_once_and_constant_at_run_time(tmp_path, quantize, bytes_per_weight):
    model = build_classifier()
    path = ka.export(model, tmp_path, ["onnx"], quantize=quantize)["onnx"]
    graph_allowance = 59_000  # bytes, for the nodes, the biases and the scales; less than one byte per weight
    assert path.stat().st_size < bytes_per_weight * model.count_params() + graph_allowance

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    session = onnxruntime.InferenceSession(path, options)
    operators = [node for node in list_onnx_nodes(tmp_path / "optimized.onnx") if node.op_type in ("LSTM", "GRU")]
    assert [node.op_type for node in operators] == ["LSTM", "GRU"]
    assert all(weight.is_initializer() for node in operators for weight in node.inputs[1:4])

    token_ids = np.random.default_rng(0).integers(0, 20, (8, 12), dtype="int32")
    (batch_outputs,) = session.run(None, {"tokens": token_ids})
    (row_outputs,) = session.run(None, {"tokens": token_ids[:1]})
    np.testing.assert_allclose(row_outputs, batch_outputs[:1], atol=1e-6)


@pytest.mark.slow
def test_int8_litert_file_is_smaller_and_independent_of_the_batch(tmp_path):
    model = build_classifier()
    path = ka.export(model, tmp_path, ["litert"], quantize="int8")["litert"]
    graph_allowance = 120_000  # bytes; the float32 weights alone take twice as much
    assert path.stat().st_size < model.count_params() + graph_allowance
    token_ids = np.random.default_rng(0).integers(0, 20, (8, 12), dtype="int32")
    run = load_export(tmp_path, "litert")
    np.testing.assert_allclose(run({"tokens": token_ids[:1]})["y"], run({"tokens": token_ids})["y"][:1], atol=1e-6)


def test_shared_layer_stores_its_kernels_once(tmp_path):
    model = build_model({"shared": recurrent_models.apply_shared_layer})
    (tmp_path / "model.onnx").write_bytes(onnx_conversion.convert(ForwardFunction(model), None))
    graph = onnx_ir.load(tmp_path / "model.onnx").graph
    assert collections.Counter(node.op_type for node in graph)["LSTM"] == 2
    kernel_size = model.weights[0].numpy().size
    assert [value.const_value.size for value in graph.initializers.values()].count(kernel_size) == 2  # W and R


@pytest.mark.parametrize("convert", [onnx_conversion.convert, litert_conversion.convert], ids=CONVERTED_FORMATS)
def test_model_is_unchanged_after_a_failed_conversion(convert):
    class FailingCell(layers.GRUCell):
        should_fail = False

        def call(self, x, states, training=False):
            if FailingCell.should_fail:
                raise RuntimeError("cell failure")
            return super().call(x, states, training)

    cases = {
        "bilstm": recurrent_models.NATIVE_CASES["bilstm"],
        "failing": create_case(layers.RNN, lambda: FailingCell(3, dropout=0.5)),
    }
    model = build_model(cases)
    inputs = create_inputs(TYPICAL_MASK)
    expected = model(inputs)
    attribute_names = [set(vars(layer)) for layer in list_layers(model)]
    variable_values = [variable.numpy() for variable in model.variables]

    FailingCell.should_fail = True
    with pytest.raises(RuntimeError, match="cell failure"):
        convert(ForwardFunction(model), None)
    FailingCell.should_fail = False

    assert [set(vars(layer)) for layer in list_layers(model)] == attribute_names
    np.testing.assert_equal([variable.numpy() for variable in model.variables], variable_values)
    assert_outputs_close(model(inputs), expected, "Keras")
    assert np.isfinite(model(inputs, training=True)["failing_0"]).all()  # no symbolic dropout mask is left


def test_stateful_layer_is_rejected_before_its_state_changes(tmp_path):
    layer = layers.LSTM(3, stateful=True, name="reader")
    model = keras.Sequential([keras.Input((None, 4), batch_size=2, name="x"), layer])
    with pytest.raises(ka.ExportError, match="'reader' has `stateful=True`.*`initial_state`"):
        ka.export(model, tmp_path)
    assert not any(state.numpy().any() for state in layer.states)
