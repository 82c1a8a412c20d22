"""Models that do not declare their inputs."""

import keras
import numpy as np
import pytest

import keras_align as ka
from keras_align.exporting.input_inference import create_forward_function
from support.runtimes import run_export

pytestmark = pytest.mark.integration


class Ranker(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.embedding = keras.layers.Embedding(30, 4)
        self.positions = ka.layers.LearnedPositions(6)
        self.attention = ka.layers.LuongAttention()
        self.dense = keras.layers.Dense(4)

    def call(self, inputs):
        memory = self.positions(self.embedding(inputs["ids"]))
        context = self.attention(self.dense(inputs["query"]), memory, memory_mask=inputs["mask"])
        return {"context": context, "best": keras.ops.argmax(context, axis=-1)}


class Apply(keras.Model):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def call(self, inputs):
        return self.function(inputs)


def draw_ranker_inputs(batch_size, query_length, memory_length):
    rng = np.random.default_rng(0)
    ids = rng.integers(1, 30, (batch_size, memory_length), np.int32)
    return {"ids": ids, "mask": ids > 5, "query": rng.random((batch_size, query_length, 6), np.float32)}


def get_input_shapes(model, sample=None):
    function, _ = create_forward_function(model, sample)
    return {name: tuple(spec.shape) for name, spec in function.input_specs.items()}


def test_unbuilt_subclassed_model_exports_from_a_sample_whose_sizes_are_all_equal(tmp_path):
    keras.utils.set_random_seed(0)
    model = Ranker()
    with pytest.raises(ka.ExportError, match="does not declare its inputs.*`sample=`"):
        ka.export(model, tmp_path)
    paths = ka.export(model, tmp_path, sample=draw_ranker_inputs(6, 6, 6))
    inputs = draw_ranker_inputs(3, 9, 4)
    expected = model(inputs)
    for format_name in paths:
        outputs = run_export(tmp_path, format_name, inputs)
        np.testing.assert_allclose(outputs["context"], expected["context"], atol=1e-5)
        np.testing.assert_array_equal(outputs["best"], expected["best"])


def test_list_inputs_are_numbered_and_tied_axes_are_dynamic():
    model = Apply(lambda inputs: keras.ops.matmul(inputs[0], inputs[1]) * np.float32([1, 2, 3]))
    shapes = get_input_shapes(model, [np.ones((1, 5, 5)), np.ones((1, 5, 3))])
    assert shapes == {"inputs_0": (None, None, None), "inputs_1": (None, None, 3)}


@pytest.mark.parametrize(
    "function", [lambda x: x / x.shape[1], lambda x: x / (x.shape[1] or 1)], ids=["trace fails", "trace differs"]
)
def test_axis_that_is_read_at_trace_time_stays_static_with_a_warning(function, caplog):
    assert get_input_shapes(Apply(function), np.ones((2, 5))) == {"inputs": (None, 5)}
    assert "fixed size on axis 1 of 'inputs'" in caplog.text


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        ([[1, 2], [3]], "rectangular"),
        (np.ones((0, 2)), "non-empty"),
        (object(), "numbers or strings"),
        ([1], "fails on"),
    ],
)
def test_invalid_sample_is_rejected(tmp_path, sample, message):
    with pytest.raises(ka.ExportError, match=message):
        ka.export(Apply(lambda x: x[:, 1]), tmp_path / "out", sample=sample)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("run_eagerly", [False, True])
def test_sequential_with_an_inferred_input_takes_integer_ids_of_any_shape(tmp_path, run_eagerly):
    embedding = keras.layers.Embedding(20, 4, mask_zero=True)
    model = keras.Sequential([embedding, keras.layers.GlobalAveragePooling1D(name="mean")])
    model.compile("sgd", "mse", run_eagerly=run_eagerly)
    model.fit(np.ones((2, 9), "int32"), np.ones((2, 4)), verbose=0)
    expected = embedding.get_weights()[0][[3, 19, 7]].mean(axis=0, keepdims=True)
    for format_name in ka.export(model, tmp_path):
        outputs = run_export(tmp_path, format_name, {model.inputs[0].name: np.int32([[3, 19, 7, 0]])})
        np.testing.assert_allclose(outputs["mean"], expected, atol=1e-6)


class IdAndFeatures(keras.layers.Layer):
    def __init__(self):
        super().__init__()
        self.embedding = keras.layers.Embedding(20, 2)

    def call(self, x):
        return self.embedding(x[:, 0]) * x[:, 1:]


def test_sequential_keeps_a_float_input_of_which_only_one_column_contains_ids():
    model = keras.Sequential([keras.Input((3,)), IdAndFeatures()])
    sample = np.float32([[7, 0.25, -1.5]])
    function, batch = create_forward_function(model, sample)
    (output,) = function.compute_reference(batch).outputs.values()
    np.testing.assert_allclose(output, model.get_weights()[0][7] * sample[:, 1:])


def test_sequential_keeps_the_axes_that_its_weights_fix():
    model = keras.Sequential([keras.layers.Embedding(20, 4), keras.layers.Flatten(), keras.layers.Dense(2)])
    model(np.ones((2, 9), "int32"))
    assert list(get_input_shapes(model).values()) == [(None, 9)]


def test_sequential_keeps_a_named_input_and_an_unnamed_one_for_features():
    named = keras.Sequential([keras.Input((9,), 1, name="ids"), keras.layers.Embedding(20, 4)])
    assert get_input_shapes(named) == {"ids": (1, 9)}
    unnamed = keras.Sequential([keras.Input((9, 3)), keras.layers.Conv1D(2, 2)])
    assert list(get_input_shapes(unnamed).values()) == [(None, 9, 3)]
    assert list(get_input_shapes(unnamed, np.ones((2, 5, 3))).values()) == [(None, None, 3)]
