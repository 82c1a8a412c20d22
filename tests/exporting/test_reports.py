"""What an export tells its user: progress, manifests, axis names and the reasons for a failure."""

import json

import keras
import numpy as np
import onnx
import pytest

import keras_align as ka
from keras_align.exporting import diagnostics
from keras_align.runtime.manifest import Manifest
from support.export_models import build_dense_model
from support.runtimes import run_export

pytestmark = pytest.mark.integration


def read_onnx_shapes(path):
    graph = onnx.load(path).graph
    values = [*graph.input, *graph.output]
    return {x.name: [size.dim_param or size.dim_value for size in x.type.tensor_type.shape.dim] for x in values}


def test_sizes_and_errors_are_reported_and_stored(tmp_path, capsys):
    x = keras.Input((64,), name="x")
    model = keras.Model(x, keras.layers.Dense(64, "tanh", name="y")(x))
    ka.export(model, tmp_path, ["saved_model", "onnx"], quantize="int8")
    report = capsys.readouterr().err
    error = Manifest.read(tmp_path / "model.onnx.json").measured_error
    inputs = np.random.default_rng(0).standard_normal((100, 64), np.float32)
    expected = np.asarray(model(inputs))
    relative_error = np.linalg.norm(run_export(tmp_path, "onnx", {"x": inputs})["y"] - expected) / np.linalg.norm(
        expected
    )
    assert error.value == pytest.approx(relative_error, rel=0.2)
    size = (tmp_path / "model.onnx").stat().st_size
    assert f"model.onnx: {size / 1000:.2f}kB; 'y' differs by {error.value:.2g} (relative RMS error;" in report
    manifest = json.loads((tmp_path / "saved_model/1/assets.extra/export.json").read_text())
    assert manifest["measured_error"]["value"] < 1e-5
    assert manifest["signatures"]["serving_default"] == {
        "inputs": {"x": "float32"},
        "input_shapes": {"x": [None, 64]},
        "outputs": {"y": "float32"},
        "output_shapes": {"y": [None, 64]},
    }
    ka.export(model, tmp_path, ["onnx"], verbose=False)
    assert "model.onnx" not in capsys.readouterr().err


@pytest.mark.parametrize("sample", [None, [np.ones((5, 5, 4)), np.ones((5, 5, 4)), np.ones((5, 5), bool)]])
def test_onnx_axes_share_a_name_only_if_their_sizes_are_equal(tmp_path, sample):
    query = keras.Input((None, 4), name="query")
    memory = keras.Input((None, 4), name="memory")
    mask = keras.Input((None,), dtype="bool", name="mask")
    context, scores = ka.layers.LuongAttention()(query, memory, memory_mask=mask, return_attention_scores=True)
    model = keras.Model([query, memory, mask], {"scores": scores, "strided": context[:, ::2]})
    assert read_onnx_shapes(ka.export(model, tmp_path, ["onnx"], sample=sample)["onnx"]) == {
        "query": ["batch", "query_length", 4],
        "memory": ["batch", "memory_length", 4],
        "mask": ["batch", "memory_length"],
        "scores": ["batch", "query_length", "memory_length"],
        "strided": ["batch", "strided_length", 4],
    }


def test_onnx_axes_of_a_search_are_named(tmp_path):
    embedding = ka.layers.TokenEmbedding(20, 8)
    source = keras.Input((None,), dtype="int32", name="words")
    decoder = ka.layers.TransformerDecoder(
        embedding, [ka.layers.TransformerDecoderBlock(2, 8)], ka.layers.LearnedPositions(8)
    )
    model = ka.Seq2Seq(keras.Model(source, embedding(source)), decoder)
    shapes = read_onnx_shapes(ka.export(model, tmp_path, ["onnx"], beam_size=2)["onnx"])
    assert shapes["words"] == ["batch", "source_length"]
    assert shapes["ids"] == ["batch", 1, "target_length"]
    assert shapes["alignment"] == ["batch", 1, "target_length", "source_length"]


def test_lookup_layers_work_in_a_saved_model_and_are_named_for_the_other_formats(tmp_path):
    inputs = {
        "text": keras.Input((), dtype="string", name="text"),
        "city": keras.Input((1,), dtype="string", name="city"),
        "code": keras.Input((1,), dtype="int64", name="code"),
    }
    vectorizer = keras.layers.TextVectorization(name="words")
    vectorizer.adapt(["the cat sat", "the dog"])
    ids = [
        vectorizer(inputs["text"]),
        keras.layers.StringLookup(vocabulary=["Oslo", "Bern"], name="cities")(inputs["city"]),
        keras.layers.IntegerLookup(vocabulary=[404, 500], name="codes")(inputs["code"]),
    ]
    embedded = keras.layers.Embedding(9, 4, mask_zero=True)(keras.ops.concatenate(ids, axis=1))
    model = keras.Model(inputs, keras.layers.GlobalAveragePooling1D(name="y")(embedded))
    message = (
        r"(?s)onnx.*'cities' \(StringLookup\), 'codes'.*'words' \(TextVectorization\).*litert.*Written: saved_model\."
    )
    with pytest.raises(ka.ExportError, match=message):
        ka.export(model, tmp_path)
    sample = {"text": ["The cat!", "dog"], "city": [["Bern"], ["Rome"]], "code": np.int64([[500], [404]])}
    expected = model({name: keras.ops.convert_to_tensor(value) for name, value in sample.items()})
    np.testing.assert_allclose(run_export(tmp_path, "saved_model", sample)["y"], expected, atol=1e-6)
    assert ka.export(model, tmp_path, ["saved_model"], sample=sample)["saved_model"].name == "2"


def test_unconvertible_operator_is_reported_with_its_layer(tmp_path):
    x = keras.Input((3, 3))
    factor = keras.layers.Lambda(lambda x: keras.ops.qr(x)[1], name="factor")
    model = keras.Model(x, keras.layers.Dense(2)(factor(keras.layers.Dense(3)(x))))
    with pytest.raises(ka.ExportError) as error_info:
        ka.export(model, tmp_path, ["onnx", "litert"])
    assert str(error_info.value).count("Qr, in layer 'factor' (Lambda). Compute it with other operations") == 2


def test_model_over_the_size_limit_is_rejected_per_format_before_conversion(tmp_path, monkeypatch):
    monkeypatch.setattr(diagnostics, "MAX_PROTOBUF_BYTES", 6000)
    x = keras.Input((64,))
    model = keras.Model(x, keras.layers.Dense(64)(x))
    with pytest.raises(ka.ExportError, match="for onnx and .* for litert, and the limit is 2 GiB.*quantize='int8'"):
        ka.export(model, tmp_path / "out")
    with pytest.raises(ka.ExportError, match=r"take [\d.]+ GiB for litert, and"):
        ka.export(model, tmp_path / "out", quantize="int8")
    assert not (tmp_path / "out").exists()
    assert ka.export(model, tmp_path, ["onnx"], quantize="int8")["onnx"].stat().st_size < 6000


def test_unknown_keyword_gets_a_suggestion(tmp_path):
    with pytest.raises(ka.ExportError, match=r"unexpected keyword argument: 'format'\. Did you mean 'formats'\?"):
        ka.export(build_dense_model(), tmp_path, format="onnx")
