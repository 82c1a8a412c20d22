import os

import keras
import numpy as np
import pytest

import keras_align as ka
from keras_align.loading import load_translator
from support.export_models import build_classifier, build_dense_model, read_tree
from support.runtimes import FORMATS, run_export

pytestmark = pytest.mark.integration


def test_names_are_kept_shapes_are_dynamic_and_versions_increment(tmp_path):
    model = build_classifier()
    paths = ka.export(model, tmp_path)
    assert list(paths.values()) == [tmp_path / "saved_model/1", tmp_path / "model.onnx", tmp_path / "model.tflite"]
    for format_name in FORMATS:
        for shape in [(1, 1), (3, 13)]:
            words = np.random.default_rng(0).integers(1, 50, shape, dtype=np.int32)
            outputs = run_export(tmp_path, format_name, {"Words": words})
            for name, expected in zip(["topic", "block", "block_1"], model(words), strict=True):
                np.testing.assert_allclose(outputs[name], expected, atol=1e-4)
    assert ka.export(model, tmp_path, ["saved_model"], sample=words)["saved_model"].name == "2"


def test_stock_convolutions_export_with_dictionary_inputs_and_outputs(tmp_path):
    inputs = {"image": keras.Input((None, None, 3), name="image"), "query": keras.Input((5,), name="query")}
    grid = keras.layers.BatchNormalization()(keras.layers.Conv2D(4, 13, activation="gelu")(inputs["image"]))
    cells = keras.layers.Reshape((-1, 4))(keras.layers.DepthwiseConv2D(2)(grid))
    model = keras.Model(inputs, {"context": ka.layers.BahdanauAttention(3)(inputs["query"], cells)})
    with pytest.raises(ka.ExportError, match="pass `sample=`"):
        ka.export(model, tmp_path)
    sample = {
        "image": np.random.default_rng(0).random((2, 16, 17, 3), np.float32),
        "query": np.ones((2, 5), np.float32),
    }
    ka.export(model, tmp_path, sample=sample)
    np.testing.assert_allclose(run_export(tmp_path, "onnx", sample)["context"], model(sample)["context"], atol=1e-4)


def test_error_names_an_lstm_with_its_own_loop_and_the_other_formats_are_written(tmp_path):
    class CustomLoopLSTM(keras.layers.LSTM):
        def inner_loop(self, sequences, initial_state, mask, training=False):
            return super().inner_loop(2 * sequences, initial_state, mask, training)

    model = keras.Sequential([keras.Input((None, 3)), CustomLoopLSTM(4, name="reader")])
    with pytest.raises(ka.ExportError, match=r"(?s)litert.*'reader'.*RecurrentEncoder.*Written: saved_model, onnx"):
        ka.export(model, tmp_path)
    onnx_names = ["model.onnx", "model.onnx.json", "requirements-onnx.txt"]
    assert sorted(os.listdir(tmp_path)) == ["keras_align_export.json", *onnx_names, "saved_model"]


@pytest.mark.parametrize("format_name", ["onnx", "litert"])
def test_error_names_an_unconvertible_operator_and_earlier_exports_are_kept(tmp_path, format_name):
    ka.export(build_dense_model(), tmp_path, [format_name])
    files_before = read_tree(tmp_path)
    x = keras.Input((3, 3))
    with pytest.raises(ka.ExportError, match="Qr"):
        ka.export(keras.Model(x, keras.ops.qr(x)[1]), tmp_path, [format_name])
    assert read_tree(tmp_path) == files_before


def test_duplicate_output_names_get_a_suffix(tmp_path):
    x = keras.Input((3,), name="x")
    shared = keras.layers.Dense(3, name="dense")
    model = keras.Model(x, [shared(x), shared(shared(x)), keras.layers.Dense(2, name="dense_1")(x), x])
    sample = np.ones((2, 3), "float32")
    ka.export(model, tmp_path, ["onnx"], sample=[sample])
    outputs = run_export(tmp_path, "onnx", {"x": sample})
    for name, expected in zip(["dense", "dense_2", "dense_1", "x_1"], model(sample), strict=True):
        np.testing.assert_allclose(outputs[name], expected, atol=1e-5)


def test_any_input_name_and_nested_output_keys_are_kept(tmp_path):
    names = ["audio-frames", "1st input", "größe.x", "class", "Upper", "upper", "a:0"]
    inputs = [keras.Input((2,), name=name) for name in names]
    total = keras.layers.Add(name="total")([x * (index + 1.0) for index, x in enumerate(inputs)])
    model = keras.Model(inputs, [{"z-score": total + 1, "head 2": {"b": total + 2, "a": [total + 3, total]}}, total])
    ka.export(model, tmp_path)
    rng = np.random.default_rng(0)
    arrays = {name: rng.random((3, 2), np.float32) for name in names}
    expected_total = sum(array * (index + 1) for index, array in enumerate(arrays.values()))
    offsets = {"z-score": 1, "head 2_b": 2, "head 2_a_0": 3, "head 2_a_1": 0, "total": 0}
    for format_name in FORMATS:
        outputs = run_export(tmp_path, format_name, arrays)
        assert outputs.keys() == offsets.keys()
        for name, offset in offsets.items():
            np.testing.assert_allclose(outputs[name], expected_total + offset, atol=1e-4)


@pytest.mark.slow
def test_mixed_precision_translator_with_float_ids_exports_and_is_unchanged(tmp_path):
    tokenizer = ka.Tokenizer.learn(["a b c"])
    keras.config.set_dtype_policy("mixed_bfloat16")
    try:
        embedding = ka.layers.TokenEmbedding(tokenizer.vocabulary_size, 8)
        source = keras.Input((None,), name="ids")
        block = ka.layers.TransformerDecoderBlock(2, 8)
        decoder = ka.layers.TransformerDecoder(embedding, [block], ka.layers.LearnedPositions(4))
        model = ka.Seq2Seq(keras.Model(source, embedding(source)), decoder, tokenizer=tokenizer)
        paths = ka.export(model, tmp_path)
    finally:
        keras.config.set_dtype_policy("float32")
    assert block.self_attention.combine.compute_dtype == "bfloat16"
    results = [next(load_translator(path).stream(["a b"])) for path in paths.values()]
    assert len({result.text for result in results}) == 1
    assert results[0].outputs["lengths"] <= 4  # the search stops at the end of the decoder's position table


def test_chaotic_recurrence_exports_without_the_long_input(tmp_path, caplog):
    keras.utils.set_random_seed(0)
    x = keras.Input((None, 8), name="x")
    rnn = keras.layers.SimpleRNN(32, recurrent_initializer=keras.initializers.Orthogonal(2.5), return_sequences=True)
    ka.export(keras.Model(x, rnn(x)), tmp_path, ["onnx"])
    assert "not verified for inputs of shapes {'x': (1, 1000, 8)}" in caplog.text


def test_learned_query_of_batch_size_one_exports(tmp_path):
    class AttentionPooling(keras.layers.Layer):
        def build(self, input_shape):
            self.query = self.add_weight((1, 2, 4), "random_normal")
            self.attention = ka.layers.MultiHeadAttention(2)
            self.attention(keras.KerasTensor((1, 2, 4)), keras.KerasTensor(input_shape))

        def call(self, x):
            return self.attention(keras.ops.convert_to_tensor(self.query), x)

    x = keras.Input((None, 4), name="x")
    model = keras.Model(x, AttentionPooling(name="y")(x))
    inputs = np.random.default_rng(0).random((3, 5, 4), np.float32)
    expected = np.concatenate([model(row[None]) for row in inputs])
    for format_name in ka.export(model, tmp_path):
        np.testing.assert_allclose(run_export(tmp_path, format_name, {"x": inputs})["y"], expected, atol=1e-5)


def test_model_quantized_by_keras_exports_only_as_a_saved_model(tmp_path):
    x = keras.Input((None, 8), name="x")
    model = keras.Model(x, keras.layers.Dense(4, name="y")(ka.layers.TransformerEncoderBlock(2, 8)(x)))
    model.quantize("int8")
    with pytest.raises(ka.ExportError, match=r"quantized by Keras.*quantize='int8'.*formats=\['saved_model'\]"):
        ka.export(model, tmp_path)
    assert not os.listdir(tmp_path)
    ka.export(model, tmp_path, ["saved_model"])
    inputs = np.random.default_rng(0).random((2, 5, 8), np.float32)
    np.testing.assert_allclose(run_export(tmp_path, "saved_model", {"x": inputs})["y"], model(inputs), atol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ids_only": True}, "of a Seq2Seq"),
        ({"static_shape": {"x": (1, 8)}}, r"each `None` in the input shapes \{'x': \(None, 3\)\}"),
        ({"static_shape": {"y": (1, 3)}}, "each `None` in the input shapes"),
        ({"opset": 17}, "`opset` must be an integer from 18 to 23. Received: opset=17"),
        ({"opset": 18, "formats": ["litert"]}, "`opset` applies only to ONNX"),
        ({"formats": ["coreml"]}, "coreml"),
        ({"formats": []}, "`formats` must contain at least one"),
        ({"quantize": "int4"}, "int4"),
        ({"beam_size": 2}, "Only a Seq2Seq"),
        ({"quantise": "int8"}, "unexpected keyword argument: 'quantise'"),
        ({"tolerance": 0}, "`tolerance` must be above 0"),
        ({"sample": np.ones((2, 4))}, r"shape \(None, 3\) for the input 'x'. Received: shape=\(2, 4\)"),
        ({"sample": {"y": np.ones((2, 3))}}, r"inputs \['x'\]"),
    ],
)
def test_invalid_options_write_nothing(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        ka.export(build_dense_model(), tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("url", ["ram://models/m", "ram:/models/m"])
def test_url_is_rejected_and_creates_no_local_directory(tmp_path, monkeypatch, url):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ka.ExportError, match="must be a local path"):
        ka.export(build_dense_model(), url)
    assert not os.listdir(tmp_path)
