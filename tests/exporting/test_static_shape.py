"""`static_shape` in every format."""

import json

import keras
import numpy as np
import onnx
import onnx_ir
import pytest
import tensorflow as tf
from ai_edge_litert.tools import flatbuffer_utils

import keras_align as ka
from keras_align.exporting.static_shape import get_batch_size_and_length, resolve_static_specs, split_sample
from keras_align.runner import Translator
from keras_align.runtime.manifest import Manifest, TensorInfo
from keras_align.runtime.static_shape import run_padded
from support.commands import invoke_command
from support.conformance import make_padded_ids
from support.runtimes import FORMATS, run_export
from support.served_models import get_translator
from support.target_models import get_target_model

GRAPH_SPECS = {"nodes": tf.TensorSpec([None, None, 8]), "edges": tf.TensorSpec([None, None, 2], tf.int32)}
SENTENCES = ["a dog", "two cats sleep", "", "a mat", "dog", "cats on a mat", "a"]


def list_litert_operators(path):
    model = flatbuffer_utils.read_model(str(path))
    codes = [operator.opcodeIndex for subgraph in model.subgraphs for operator in subgraph.operators]
    return {flatbuffer_utils.opcode_to_name(model, code) for code in codes}


def assert_litert_is_static(path):
    model = flatbuffer_utils.read_model(str(path))
    signatures = [tensor.shapeSignature for subgraph in model.subgraphs for tensor in subgraph.tensors]
    assert not any(signature is not None and -1 in signature for signature in signatures)


@pytest.mark.parametrize(
    ("static_shape", "expected_shapes", "expected_summary"),
    [
        ((4, 9), [(4, 9, 8), (4, 9, 2)], (4, 9)),
        ({"edges": [1, 30, 2], "nodes": (1, 7, 8)}, [(1, 7, 8), (1, 30, 2)], (1, 7)),
    ],
)
def test_both_forms_fill_every_dynamic_axis(static_shape, expected_shapes, expected_summary):
    specs = resolve_static_specs(GRAPH_SPECS, static_shape)
    assert [tuple(spec.shape) for spec in specs.values()] == expected_shapes
    assert get_batch_size_and_length(GRAPH_SPECS, specs) == expected_summary


def test_source_of_a_declared_length_keeps_that_length():
    input_specs = {"source": tf.TensorSpec([None, 6], tf.int32)}
    assert get_batch_size_and_length(input_specs, resolve_static_specs(input_specs, (2, 6))) == (2, 6)


@pytest.mark.parametrize(
    ("static_shape", "message"),
    [
        ({"nodes": (1, 7, 8)}, "each `None`"),
        ({"nodes": (1, 7, 9), "edges": (1, 3, 2)}, "keep the other sizes"),
        ({"nodes": (1, None, 8), "edges": (1, 3, 2)}, "positive size"),
        ({"nodes": (1, 7, 8), "edges": (2, 3, 2)}, "same batch size"),
    ],
)
def test_invalid_shapes_raise(static_shape, message):
    with pytest.raises(ka.ExportError, match=message):
        resolve_static_specs(GRAPH_SPECS, static_shape)


def test_every_row_of_a_sample_is_in_a_static_batch():
    batches = split_sample({"x": np.arange(6).reshape(3, 2)}, {"x": tf.TensorSpec([2, 3])})
    assert [batch["x"].tolist() for batch in batches] == [[[0, 1, 0], [2, 3, 2]], [[4, 5, 4], [0, 1, 0]]]


def test_batches_are_padded_and_split_and_longer_rows_are_rejected():
    batches = []

    def record_batch(inputs):
        batches.append(inputs["ids"].tolist())
        return {"first": inputs["ids"][:, 0]}

    infos = {"ids": TensorInfo("int32", (2, 3))}
    outputs = run_padded(record_batch, infos, 9, {"ids": np.array([[1, 2], [3, 4], [5, 6]])})
    assert batches == [[[1, 2, 9], [3, 4, 9]], [[5, 6, 9], [5, 6, 9]]]
    assert outputs["first"].tolist() == [1, 3, 5]
    with pytest.raises(ka.errors.UserError, match=r"at most \(3,\). Received: ids.shape=\(1, 4\)"):
        run_padded(record_batch, infos, 9, {"ids": np.ones((1, 4))})


@pytest.mark.integration
def test_command_fixes_inputs_of_different_lengths_in_every_format(tmp_path):
    target = get_target_model("gcn")
    target.model.save(tmp_path / "model.keras")
    options = [x for name, shape in target.static_shape.items() for x in ("--input-shape", name, str(shape)[1:-1])]
    result = invoke_command("export", tmp_path / "model.keras", "--out", tmp_path / "export", *options)
    assert result.exit_code == 0, result.output
    expected = target.compute_expected_outputs()["features"]
    for format_name in FORMATS:
        outputs = run_export(tmp_path / "export", format_name, target.inputs)
        np.testing.assert_allclose(outputs["features"], expected, atol=1e-4)
    assert_litert_is_static(tmp_path / "export/model.tflite")
    manifest = Manifest.read(tmp_path / "export/model.onnx.json")
    assert {name: info.shape for name, info in manifest.inputs.items()} == target.static_shape
    assert manifest.outputs["features"].shape == expected.shape


@pytest.mark.integration
def test_static_and_dynamic_files_of_one_model_share_a_directory(tmp_path):
    x = keras.Input((None, 4), name="x")
    model = keras.Model(x, ka.layers.SinusoidalEncoding()(x))
    ka.export(model, tmp_path, ["onnx"])
    ka.export(model, tmp_path, ["litert"], sample=np.ones((3, 2, 4)), static_shape=(1, 5))
    manifests = [Manifest.read(tmp_path / f"model.{suffix}.json") for suffix in ("onnx", "tflite")]
    assert [manifest.inputs["x"].shape for manifest in manifests] == [(None, None, 4), (1, 5, 4)]


@pytest.mark.slow
def test_act_has_no_loop_in_a_static_litert_file(tmp_path):
    path = ka.export(get_target_model("act").model, tmp_path, ["litert"], static_shape=(1, 9))["litert"]
    operators = list_litert_operators(path)
    assert "LOGISTIC" in operators
    assert "WHILE" not in operators


@pytest.mark.integration
def test_translator_pads_and_splits_batches_and_rejects_a_longer_line(tmp_path):
    model = get_translator()
    paths = ka.export(model, tmp_path, ["onnx", "litert"], static_shape=(3, 16))
    expected = model.translate(SENTENCES)
    for path in paths.values():
        translator = Translator.load(path)
        assert translator.translate(SENTENCES) == expected
        with pytest.raises(ka.errors.UserError, match=r"Line 2 has \d+ tokens and the limit is 16"):
            translator.translate(["a dog", "a dog " * 16])
        assert json.loads(path.with_name(f"{path.name}.json").read_text())["static_shape"] == [3, 16]
    assert_litert_is_static(paths["litert"])
    (loop,) = [node for node in onnx.load(paths["onnx"]).graph.node if node.op_type == "Loop"]
    loop_variables = onnx.helper.get_node_attr_value(loop, "body").input
    assert all(axis.dim_value for value in loop_variables for axis in value.type.tensor_type.shape.dim)
    op_types = {node.op_type for node in onnx_ir.load(paths["onnx"]).graph.all_nodes()}
    assert not op_types & {"Attention", "NonZero", "Pad", "Range"}


@pytest.mark.slow
def test_saved_model_of_a_declared_source_length_searches_whole_rows(tmp_path):
    decoder = get_translator().decoder
    source = keras.Input((6,), dtype="int32", name="source")
    model = ka.Seq2Seq(keras.Model(source, decoder.embedding(source)), decoder, tokenizer=get_translator().tokenizer)
    ids = make_padded_ids([6, 6, 6], 6)
    ka.export(model, tmp_path, ["saved_model"], static_shape=(2, 6), ids_only=True, max_length=4)
    outputs = run_export(tmp_path, "saved_model", {"source": ids, "source_length": np.int32([6, 6, 6])})
    np.testing.assert_allclose(outputs["scores"], model.generate(ids, max_length=4)["scores"], atol=1e-4)


@pytest.mark.slow
def test_static_search_with_a_shortlist_in_int8(tmp_path):
    keras.utils.set_random_seed(0)
    model = ka.models.build("transformer", 300, width=32, num_layers=1, num_heads=2)
    lexicon = np.random.default_rng(0).integers(3, 300, (300, 4), np.int32)
    model = ka.models.with_shortlist(model, np.arange(3, 10, dtype=np.int32), lexicon)
    source = make_padded_ids([6, 3], 6)
    ka.export(model, tmp_path, ["onnx", "litert"], quantize="int8", static_shape=(2, 6), max_length=5)
    assert_litert_is_static(tmp_path / "model.tflite")
    for format_name in ("onnx", "litert"):
        outputs = run_export(tmp_path, format_name, {"source": source})
        for row, ids, length in zip(source, outputs["ids"][:, 0], outputs["lengths"][:, 0], strict=True):
            assert length > 0
            assert np.isin(ids[:length], model.head.allowed(row)).all()
