"""int8 products in ONNX: a row's result is close to the float product, and independent of its batch."""

import collections

import keras
import numpy as np
import onnx_ir
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import keras_align as ka
from keras_align.runtime.sessions import OnnxSession
from support.runtimes import run_export

pytestmark = [pytest.mark.integration, pytest.mark.xdist_group("integer_matmul")]

WIDTH = 256


def count_operators(path):
    return collections.Counter(node.op_type for node in onnx_ir.load(path).graph.all_nodes())


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """Has products of rank 3 and 2, with and without a ReLU before them, and two products of one input."""
    keras.utils.set_random_seed(0)
    x = keras.Input((None, WIDTH), name="x")
    hidden = keras.layers.Dense(WIDTH, "relu", use_bias=False, name="hidden")(x)
    sequence = keras.layers.Dense(64, bias_initializer="ones", name="sequence")(hidden)
    gate = keras.layers.Dense(16, name="gate")(x)
    first = keras.layers.Dense(64, name="first")(gate[:, 0])
    model = keras.Model(x, {"sequence": sequence, "first": first})
    path = ka.export(model, tmp_path_factory.mktemp("int8"), ["onnx"], quantize="int8")["onnx"]
    return model, OnnxSession(path), path


def test_every_product_is_in_integers_and_a_shared_input_is_quantized_once(exported):
    counts = count_operators(exported[2])
    assert (counts["MatMulInteger"], counts["ReduceMax"], counts["MatMul"], counts["Relu"]) == (4, 3, 0, 0)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(seed=st.integers(0, 2**16), batch_size=st.integers(2, 9), length=st.integers(1, 5))
def test_row_is_bit_identical_alone_and_in_a_batch(exported, seed, batch_size, length):
    _, session, _ = exported
    rng = np.random.default_rng(seed)
    magnitudes = 10.0 ** rng.integers(-4, 5, (batch_size, length, 1))
    x = (rng.normal(size=(batch_size, length, WIDTH)) * magnitudes).astype(np.float32)
    x[1, -1, 0] = np.inf
    batch_outputs = session({"x": x})
    for name, alone in session({"x": x[:1]}).items():
        np.testing.assert_array_equal(alone, batch_outputs[name][:1])


def test_rows_of_any_magnitude_are_close_to_the_float_product(exported):
    model, session, _ = exported
    x = (np.random.default_rng(0).normal(size=(3, 1, WIDTH)) * [[[1e4]], [[1]], [[0]]]).astype(np.float32)
    (hidden_kernel,) = model.get_layer("hidden").get_weights()
    kernel, bias = model.get_layer("sequence").get_weights()
    expected_rows = np.maximum(x @ hidden_kernel, 0) @ kernel
    for actual, expected in zip(session({"x": x})["sequence"] - bias, expected_rows, strict=True):
        assert np.linalg.norm(actual - expected) <= 0.025 * np.linalg.norm(expected)


def test_empty_batch_gives_empty_outputs(exported):
    assert exported[1]({"x": np.zeros((0, 3, WIDTH), np.float32)})["sequence"].shape == (0, 3, 64)


def test_tied_head_stays_accurate_when_its_features_have_outlier_channels(tmp_path):
    keras.utils.set_random_seed(0)
    channel_sizes = np.float32([300, 100] + [1] * 62)
    embedding = ka.layers.TokenEmbedding(2048, 64)
    embedding.table.assign(embedding.table / channel_sizes)
    words = keras.Input((None,), dtype="int32", name="words")
    features = embedding(words) * channel_sizes**2
    model = keras.Model(words, {"logits": ka.layers.OutputHead(embedding)(features), "rows": embedding(words)})
    inputs = {"words": np.int32([[5, 2047, 9]])}
    for format_name in ka.export(model, tmp_path, ["onnx", "litert"], quantize="int8"):
        outputs = run_export(tmp_path, format_name, inputs)
        for name, expected in model(inputs["words"]).items():
            assert np.linalg.norm(outputs[name] - expected) < 0.025 * np.linalg.norm(expected)


def test_small_layers_multiply_in_float_and_a_large_tied_head_in_integers(tmp_path):
    keras.utils.set_random_seed(0)
    words = keras.Input((None,), dtype="int32", name="words")
    embedding = ka.layers.TokenEmbedding(64_000, 64)  # large enough to stay in int8 for lookups too
    model = keras.Model(words, {"logits": ka.layers.OutputHead(embedding)(keras.layers.Dense(64)(embedding(words)))})
    path = ka.export(model, tmp_path, ["onnx"], quantize="int8", sample=np.int32([[5, 63_999]]))["onnx"]
    counts = count_operators(path)
    assert (counts["MatMul"], counts["MatMulInteger"]) == (1, 1)
    assert path.stat().st_size < 1.1 * model.count_params()
