"""Stock layers and operations convert at dynamic shapes. Many share one model, since each export takes seconds."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import keras_align as ka
from keras_align.exporting.lowering.rewriter import lower_operations
from support.runtimes import load_export
from support.stock_operations import LAYERS, OPERATIONS, Apply, build_model, draw_inputs

COMMON_NAMES = [
    "argmax",
    "argmin",
    "argmax_of_signed_zeros",
    "cumprod_over_time",
    "cumprod_of_integers",
    "slice_update",
    "new_axes",
    "loop",
    "causal_attention",
    "MultiHeadAttention",
    "GroupQueryAttention",
]
OTHER_NAMES = [name for name in (*OPERATIONS, *LAYERS) if name not in COMMON_NAMES]
GROUP_SIZE = 40
OTHER_GROUPS = [OTHER_NAMES[start : start + GROUP_SIZE] for start in range(0, len(OTHER_NAMES), GROUP_SIZE)]


@pytest.mark.integration
@pytest.mark.filterwarnings("ignore:.*was passed an input with a mask")
@pytest.mark.parametrize("names", [COMMON_NAMES, *(pytest.param(x, marks=pytest.mark.slow) for x in OTHER_GROUPS)])
def test_each_runtime_matches_keras_at_other_shapes(tmp_path, names):
    model = build_model(names)
    sample, *batches = ({name: draw_inputs(*shape)[name] for name in model.input} for shape in [(2, 6), (1, 5), (5, 9)])
    for format_name in ka.export(model, tmp_path, ["onnx", "litert"], sample=sample):
        run = load_export(tmp_path, format_name)
        for inputs in batches:
            actual = run(inputs)
            for name, expected in model(inputs, training=False).items():
                message = f"{format_name}: {name}"
                np.testing.assert_allclose(actual[name], expected, rtol=1e-4, atol=1e-4, strict=True, err_msg=message)


@pytest.mark.integration
def test_negative_and_large_values_match_numpy(tmp_path):
    """Verification draws neither."""

    def compute_outputs(x):
        return {
            "quotient": x // 3,
            "remainder": x % 3,
            "negative_quotient": x // -3,
            "negative_remainder": x % -3,
            "is_greater": x > 2**24,
            "is_less": x < 2**24 + 1,
        }

    def compute_softplus(x):
        return keras.ops.softplus(keras.ops.cast(x, "float32"))

    x = keras.Input((None,), dtype="int32", name="x")
    model = keras.Model(x, {**Apply(compute_outputs)(x), "softplus": Apply(compute_softplus)(x)})
    values = np.int32([[-200, -7, -6, -1, 0, 5, 100, 2**24, 2**24 + 1]])
    for format_name in ka.export(model, tmp_path, ["onnx", "litert"]):
        actual = load_export(tmp_path, format_name)({"x": values})
        for name, expected in compute_outputs(values).items():
            np.testing.assert_array_equal(actual[name], expected, err_msg=f"{format_name}: {name}")
        np.testing.assert_allclose(actual["softplus"], np.logaddexp(0, values), rtol=1e-5, atol=1e-6)


def test_float64_data_is_not_computed_in_float32():
    traced = tf.function(lambda seconds: seconds - 1.7e9).get_concrete_function(tf.TensorSpec((None,), tf.float64))
    assert lower_operations(traced, "litert") is traced


def lower_function(function, spec):
    traced = tf.function(function, [spec], autograph=False).get_concrete_function()
    lowered = lower_operations(traced, "litert")
    assert lowered is not traced

    def run_graph(x):
        graph_def = lowered.graph.as_graph_def()
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            tf.graph_util.import_graph_def(graph_def, name="")
            return session.run(lowered.outputs[0].name, {lowered.inputs[0].name: x})

    return run_graph


@pytest.mark.parametrize("length", [None, 7])
@pytest.mark.parametrize(("exclusive", "reverse"), [(False, False), (True, True)])
def test_cumprod_matches_numpy_for_zeros_negatives_and_overflow(length, exclusive, reverse):
    x = np.float32([[2, -3, 0.5, -1, 0, 4, -2], [0, 1e30, 1e30, -1e30, 1e30, 1e30, 0]])
    lowered = lower_function(lambda x: tf.math.cumprod(x, 1, exclusive, reverse), tf.TensorSpec((None, length)))
    factors = x[:, ::-1] if reverse else x
    expected = np.cumprod(np.c_[np.ones(2), factors[:, :-1]] if exclusive else factors, axis=1)
    np.testing.assert_array_equal(lowered(x), expected[:, ::-1] if reverse else expected)


@settings(max_examples=15, deadline=None, derandomize=True)
@given(
    entries=st.lists(st.sampled_from([None, 0, -1, slice(None), slice(1, None), slice(None, None, -2)]), max_size=3),
    ellipsis_index=st.integers(0, 4),
)
def test_slice_with_new_axes_matches_numpy(entries, ellipsis_index):
    index = [*entries, None]
    index.insert(ellipsis_index, ...)
    x = np.arange(60, dtype="float32").reshape(3, 4, 5)
    lowered = lower_function(lambda x: x[tuple(index)], tf.TensorSpec((None, None, 5)))
    np.testing.assert_array_equal(lowered(x), x[tuple(index)], strict=True)


def test_graph_without_a_matching_operation_is_not_copied():
    traced = tf.function(keras.ops.relu).get_concrete_function(tf.TensorSpec((None, 2)))
    assert lower_operations(traced, "onnx") is traced


def test_captured_tensors_and_variables_survive_lowering():
    variable = tf.Variable([1.0, 5.0])
    offset = tf.constant([3.0, 0.0])
    function = tf.function(lambda x: keras.ops.argmax(x + variable + offset, axis=1), [tf.TensorSpec((None, 2))])
    lowered = lower_operations(function.get_concrete_function(), "onnx")
    assert "Bitcast" not in [operation.type for operation in lowered.graph.get_operations()]
    np.testing.assert_array_equal(lowered(tf.constant([[0.0, 0.0], [1.5, 0.0]])), [1, 0])
