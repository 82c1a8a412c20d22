import keras
import numpy as np
import onnx
import pytest
from ai_edge_litert import schema_py_generated as schema
from click.testing import CliRunner

import keras_align as ka
from keras_align.cli.export import export as export_command
from support.export_models import build_classifier
from support.runtimes import run_export

pytestmark = pytest.mark.integration


@pytest.mark.slow
def test_files_contain_standard_operators_and_each_weight_once(tmp_path):
    keras.utils.set_random_seed(0)
    model = ka.models.build("transformer", 8000, num_layers=1)
    float_paths = ka.export(model, tmp_path / "float32", ["onnx", "litert"])
    int8_paths = ka.export(model, tmp_path / "int8", ["onnx", "litert"], quantize="int8")
    for format_name, float_path in float_paths.items():
        assert float_path.stat().st_size < 1.15 * 4 * model.count_params()
        assert int8_paths[format_name].stat().st_size < 0.35 * float_path.stat().st_size
    for path in (float_paths["onnx"], int8_paths["onnx"]):
        onnx.checker.check_model(path, full_check=True)
        assert [(opset.domain, opset.version) for opset in onnx.load(path).opset_import] == [("", 23)]
    assert b"MatMulInteger" in int8_paths["onnx"].read_bytes()
    assert b"Flex" not in float_paths["litert"].read_bytes()


def test_int8_does_not_saturate_on_the_largest_products(tmp_path):
    x = keras.Input((65,), name="x")
    model = keras.Model(x, keras.layers.Dense(1024, kernel_initializer="ones", name="y")(x))
    ka.export(model, tmp_path, ["onnx"], quantize="int8")
    np.testing.assert_allclose(run_export(tmp_path, "onnx", {"x": np.ones((3, 65), "float32")})["y"], 65, rtol=0.01)


@pytest.mark.parametrize(("quantize", "max_size_ratio"), [("int8", 0.4), ("float16", 0.6)])
def test_quantized_weights_work_in_convolutions_lookups_and_products(tmp_path, quantize, max_size_ratio):
    keras.utils.set_random_seed(0)
    image = keras.Input((None, None, 8), name="image")
    words = keras.Input((None,), dtype="int32", name="words")
    grid = keras.layers.DepthwiseConv2D(5, padding="same")(keras.layers.Conv2D(64, 3, padding="same")(image))
    embedding = ka.layers.TokenEmbedding(300, 64)
    model = keras.Model([image, words], {"grid": grid, "logits": ka.layers.OutputHead(embedding)(embedding(words))})
    inputs = {"image": np.random.default_rng(0).random((2, 7, 4, 8), "float32"), "words": np.int32([[7], [299]])}
    for format_name, path in ka.export(model, tmp_path, ["onnx", "litert"], quantize=quantize).items():
        assert path.stat().st_size < max_size_ratio * 4 * model.count_params()
        outputs = run_export(tmp_path, format_name, inputs)
        for name, expected in model(list(inputs.values())).items():
            np.testing.assert_allclose(outputs[name], expected, atol=0.03 * np.abs(expected).max())


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_rewritten_litert_file_has_aligned_buffers(tmp_path, quantize):
    x = keras.Input((None, 33), name="audio-frames")  # restoring this name rewrites the float32 file too
    model = keras.Model(x, keras.layers.Dense(35)(keras.layers.Dense(37, "relu", bias_initializer="ones")(x)))
    content = np.fromfile(ka.export(model, tmp_path, ["litert"], quantize=quantize)["litert"], np.uint8)
    parsed_model = schema.Model.GetRootAs(content)
    buffers = [parsed_model.Buffers(index) for index in range(parsed_model.BuffersLength())]
    offsets = [buffer.DataAsNumpy().ctypes.data - content.ctypes.data for buffer in buffers if buffer.DataLength()]
    assert {offset % 16 for offset in offsets} == {0}


@pytest.mark.parametrize("quantize", ["int8", "float16"])
def test_masked_average_pooling_exports_quantized(tmp_path, quantize):
    model = build_classifier(width=32)
    words = np.int32([[4, 49, 7, 0, 0], [9, 0, 0, 0, 0]])
    for format_name in ka.export(model, tmp_path, ["onnx", "litert"], quantize=quantize):
        expected = model(words)[0]
        actual = run_export(tmp_path, format_name, {"Words": words})["topic"]
        np.testing.assert_allclose(actual, expected, atol=0.05 * np.abs(expected).max())


def test_tolerance_applies_only_to_the_quantized_files(tmp_path):
    keras.utils.set_random_seed(0)
    x = keras.Input((64,), name="x")
    model = keras.Model(x, keras.ops.sin(40 * keras.layers.Dense(32)(x)))  # amplifies the quantization error
    with pytest.raises(ka.ExportError, match=r"relative RMS error\); tolerance=0.05.*`tolerance=`.*`sample=`"):
        ka.export(model, tmp_path, ["onnx"], quantize="int8")
    ka.export(model, tmp_path, ["onnx"], quantize="int8", tolerance=1.0)
    with pytest.raises(ka.ExportError, match=r"(?s)onnx export failed.*tolerance=1e-12.*Written: saved_model\."):
        ka.export(model, tmp_path, ["saved_model", "onnx"], quantize="int8", tolerance=1e-12)


def test_command_passes_the_tolerance(tmp_path):
    x = keras.Input((64,))
    keras.Model(x, keras.layers.Dense(32)(x)).save(tmp_path / "model.keras")
    arguments = [str(tmp_path / "model.keras"), "--out", str(tmp_path), "--format", "onnx", "--quantize", "int8"]
    with pytest.raises(ka.ExportError, match=r"tolerance=1e-09.*--tolerance"):
        CliRunner().invoke(export_command, [*arguments, "--tolerance", "1e-9"], catch_exceptions=False)


@pytest.mark.slow
def test_litert_stores_a_tied_embedding_once_after_rms_normalization(tmp_path):
    keras.utils.set_random_seed(0)
    embedding = ka.layers.TokenEmbedding(8000, 64)
    source = keras.Input((None,), dtype="int32", name="source")
    blocks = [ka.layers.TransformerDecoderBlock(2, 8, normalization="rms")]
    model = ka.Seq2Seq(keras.Model(source, embedding(source)), ka.layers.TransformerDecoder(embedding, blocks, None))
    for weight in model.weights:
        if weight.name == "gamma":
            weight.assign(np.linspace(0.5, 1.5, 64))
    path = ka.export(model, tmp_path, ["litert"], max_length=3)["litert"]
    assert path.stat().st_size < 1.3 * 4 * model.count_params()
