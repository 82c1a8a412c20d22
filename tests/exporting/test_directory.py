import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import keras
import numpy as np
import onnx
import pytest

import keras_align as ka
from keras_align.errors import UserError
from keras_align.exporting import directory_manifest
from keras_align.exporting.litert.exporter import LiteRTExporter
from keras_align.exporting.onnx.exporter import OnnxExporter
from keras_align.loading import load_translator
from keras_align.runner import Translator
from support.export_models import build_dense_model, read_tree
from support.runtimes import run_export

pytestmark = [pytest.mark.integration, pytest.mark.xdist_group("export_directory")]

FILE_FORMATS = ["onnx", "litert"]
DIRECTORY_MANIFEST = "keras_align_export.json"


@pytest.fixture(scope="module")
def translator_model():
    keras.utils.set_random_seed(0)
    tokenizer = ka.Tokenizer.learn(["a b c"])
    embedding = ka.layers.TokenEmbedding(tokenizer.vocabulary_size, 4)
    source = keras.Input((None,), dtype="int32", name="source")
    decoder = ka.layers.TransformerDecoder(
        embedding, [ka.layers.TransformerDecoderBlock(1, 4)], ka.layers.SinusoidalEncoding()
    )
    search = ka.SearchOptions(beam_size=1, max_length=3)
    return ka.Seq2Seq(keras.Model(source, embedding(source)), decoder, tokenizer=tokenizer, search=search)


@pytest.fixture(scope="module")
def shared_exports(tmp_path_factory, translator_model):
    directory = tmp_path_factory.mktemp("exports")
    ka.export(translator_model, directory / "translator", ["onnx"])
    ka.export(build_dense_model(), directory / "dense")
    return directory


@pytest.fixture
def translator_directory(tmp_path, shared_exports):
    return shutil.copytree(shared_exports / "translator", tmp_path / "translator")


@pytest.fixture
def dense_directory(tmp_path, shared_exports):
    return shutil.copytree(shared_exports / "dense", tmp_path / "dense")


@pytest.fixture
def forbid_conversion(monkeypatch):
    monkeypatch.setattr(OnnxExporter, "convert", lambda *_: pytest.fail("The conversion started."))


def assert_contains_model(directory, model, formats=FILE_FORMATS):
    x = np.ones((1, 3), "float32")
    for format_name in formats:
        np.testing.assert_allclose(run_export(directory, format_name, {"x": x})["y"], model(x), atol=1e-5)


def update_json(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def convert_to_version_1(directory):
    (directory / DIRECTORY_MANIFEST).unlink()
    shutil.rmtree(directory / "keras_align_runtime", ignore_errors=True)
    for path in directory.glob("model.*.json"):
        values = json.loads(path.read_text())
        version_1_values = {key: values[key] for key in ("inputs", "search", "tokenizer", "quantize")}
        path.write_text(json.dumps({**version_1_values, "format_version": 1}))


def test_directory_manifest_lists_every_file_with_its_hash(translator_directory):
    files = {name: content for name, content in read_tree(translator_directory).items() if content is not None}
    manifest = json.loads(files.pop(DIRECTORY_MANIFEST))
    assert manifest["files"] == {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    assert {"runner.py", "keras_align_runtime/translator.py", "model.onnx"} <= files.keys()


def test_model_manifest_describes_inputs_and_outputs(dense_directory):
    manifest = json.loads((dense_directory / "model.onnx.json").read_text())
    assert (manifest["inputs"], manifest["input_shapes"]) == ({"x": "float32"}, {"x": [None, 3]})
    assert (manifest["outputs"], manifest["output_shapes"]) == ({"y": "float32"}, {"y": [None, 2]})
    assert manifest["format_version"] == 2


@pytest.mark.usefixtures("forbid_conversion")
@pytest.mark.parametrize("name", ["runner.py", "model.onnx", "model.onnx.json", "keras_align_runtime"])
def test_user_file_is_not_overwritten(tmp_path, translator_model, name):
    (tmp_path / name).write_text("the user's")
    with pytest.raises(ka.ExportError, match=f"would overwrite {name} in"):
        ka.export(translator_model, tmp_path, ["onnx"])
    assert read_tree(tmp_path) == {name: b"the user's"}


@pytest.mark.usefixtures("forbid_conversion")
@pytest.mark.parametrize("name", ["runner.py", "keras_align_runtime/translator.py", "model.onnx"])
def test_edited_file_is_not_overwritten(translator_directory, translator_model, name):
    with (translator_directory / name).open("ab") as file:
        file.write(b"# edited\n")
    files_before = read_tree(translator_directory)
    with pytest.raises(ka.ExportError, match=f"would overwrite {name} in"):
        ka.export(translator_model, translator_directory, ["onnx"])
    assert read_tree(translator_directory) == files_before


def test_re_export_deletes_only_unmodified_obsolete_exported_files(translator_directory):
    user_files = {"notes.txt": b"notes", "runner.py": b"# edited", "keras_align_runtime/extra.py": b"# added"}
    for name, content in user_files.items():
        (translator_directory / name).write_bytes(content)
    ka.export(build_dense_model(), translator_directory, ["onnx"])
    files = read_tree(translator_directory)
    assert user_files.items() <= files.items()
    onnx_files = ["model.onnx", "model.onnx.json", "requirements-onnx.txt"]
    assert files.keys() == {*user_files, "keras_align_runtime", DIRECTORY_MANIFEST, *onnx_files}


@pytest.mark.usefixtures("forbid_conversion")
def test_different_model_in_a_subset_of_the_formats_is_rejected(dense_directory):
    files_before = read_tree(dense_directory)
    with pytest.raises(ka.ExportError, match=r"different model.*saved_model \(saved_model/1\), litert \(model.tflite"):
        ka.export(build_dense_model(seed=1), dense_directory, ["onnx"])
    assert read_tree(dense_directory) == files_before


def test_different_model_is_accepted_after_the_other_formats_are_deleted(dense_directory):
    shutil.rmtree(dense_directory / "saved_model")
    (dense_directory / "model.tflite").unlink()
    model = build_dense_model(seed=1)
    ka.export(model, dense_directory, ["onnx"])
    assert_contains_model(dense_directory, model, ["onnx"])
    expected_names = [DIRECTORY_MANIFEST, "model.onnx", "model.onnx.json", "requirements-onnx.txt"]
    assert sorted(os.listdir(dense_directory)) == expected_names


def test_same_model_exports_format_by_format_after_reloading(tmp_path):
    model = build_dense_model()
    ka.export(model, tmp_path, ["onnx"])
    model.save(tmp_path / "model.keras")
    ka.export(keras.saving.load_model(tmp_path / "model.keras"), tmp_path, ["litert"], quantize="float16")
    ka.export(model, tmp_path, ["saved_model"])
    assert_contains_model(tmp_path, model, ["onnx", "saved_model"])
    assert (tmp_path / "model.tflite").exists()


def test_failed_format_blocks_the_others_only_if_models_would_mix(dense_directory, monkeypatch):
    monkeypatch.setattr(LiteRTExporter, "convert", lambda *_: 1 / 0)
    files_before = read_tree(dense_directory)
    with pytest.raises(ka.ExportError, match="Written: nothing, because"):
        ka.export(build_dense_model(seed=1), dense_directory)
    assert read_tree(dense_directory) == files_before
    with pytest.raises(ka.ExportError, match="Written: saved_model, onnx"):
        ka.export(build_dense_model(), dense_directory)
    assert (dense_directory / "saved_model" / "2").is_dir()


def test_interrupt_at_any_rename_restores_the_previous_export(translator_directory, monkeypatch):
    files_before = read_tree(translator_directory)
    model = build_dense_model()
    replace = Path.replace
    remaining_renames = [0]

    def replace_and_interrupt(source, destination):
        replace(source, destination)
        remaining_renames[0] -= 1
        if remaining_renames[0] == 0:
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "replace", replace_and_interrupt)
    for rename_count in range(1, 7):  # the directory manifest twice, and two renames for each of two files
        remaining_renames[0] = rename_count
        with pytest.raises(KeyboardInterrupt):
            ka.export(model, translator_directory, ["onnx"])
        assert read_tree(translator_directory) == files_before
    ka.export(model, translator_directory, ["onnx"])
    assert_contains_model(translator_directory, model, ["onnx"])


def test_killed_export_is_detected_and_can_be_repeated(translator_directory, tmp_path, monkeypatch):
    model = build_dense_model()
    replace = Path.replace
    snapshots = []

    def replace_and_copy_directory(source, destination):
        replace(source, destination)
        snapshots.append(shutil.copytree(translator_directory, tmp_path / str(len(snapshots))))

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace_and_copy_directory)
        ka.export(model, translator_directory, ["onnx"])
    assert len(snapshots) == 8
    for directory in snapshots[:-1]:  # each is the state that a kill after that rename leaves
        with pytest.raises(UserError, match="was interrupted"):
            Translator.load(directory / "model.onnx")
        ka.export(model, directory, ["onnx"])
        assert_contains_model(directory, model, ["onnx"])
        assert not list(directory.glob(".partial-export-*"))


def test_concurrent_exports_are_serialized(tmp_path, monkeypatch):
    models = [build_dense_model(seed) for seed in (0, 1)]
    convert = OnnxExporter.convert
    barrier = threading.Barrier(2)

    def wait_for_other_export_and_convert(exporter, model_path):
        with pytest.raises(threading.BrokenBarrierError):
            barrier.wait(timeout=1)
        convert(exporter, model_path)
        converted_models.append(exporter.function.model)

    converted_models = []
    monkeypatch.setattr(OnnxExporter, "convert", wait_for_other_export_and_convert)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda model: ka.export(model, tmp_path, FILE_FORMATS), models))
    assert_contains_model(tmp_path, converted_models[-1])


def test_version_1_export_loads_and_can_be_replaced(translator_directory, translator_model, monkeypatch):
    convert_to_version_1(translator_directory)
    (translator_directory / "runner.py").write_bytes(b"# version 1")
    expected = translator_model.translate(["a b"])
    assert load_translator(translator_directory / "model.onnx", beam_size=1).translate(["a b"]) == expected
    with pytest.raises(ka.ExportError, match=r"would overwrite runner\.py in"):
        ka.export(translator_model, translator_directory, ["onnx"])
    monkeypatch.setattr(directory_manifest, "_VERSION_1_RUNNER_SHA256", hashlib.sha256(b"# version 1").hexdigest())
    ka.export(translator_model, translator_directory, ["onnx"])
    assert Translator.load(translator_directory / "model.onnx").translate(["a b"]) == expected


def test_remaining_version_1_formats_are_reported(dense_directory):
    convert_to_version_1(dense_directory)
    with pytest.warns(UserWarning, match=r"saved_model \(saved_model/1\), litert \(model.tflite\).*different model"):
        ka.export(build_dense_model(), dense_directory, ["onnx"])


def test_runner_imports_from_any_directory_without_tensorflow(translator_directory, translator_model, tmp_path):
    script = """
import importlib.util, json, sys
sys.modules.update(dict.fromkeys(["keras", "keras_align", "tensorflow"]))
spec = importlib.util.spec_from_file_location("runner", sys.argv[1] + "/runner.py")
runner = importlib.util.module_from_spec(spec)
spec.loader.exec_module(runner)
print(json.dumps(runner.Translator.load(sys.argv[1] + "/model.onnx").translate(["a b"])))
"""
    expected = translator_model.translate(["a b"])
    output = subprocess.check_output([sys.executable, "-c", script, "translator"], cwd=tmp_path)
    assert json.loads(output) == expected
    command = [sys.executable, "translator/runner.py", "translator/model.onnx"]
    assert subprocess.check_output(command, input=b"a b\n", cwd=tmp_path).decode() == f"{expected[0]}\n"


def replace_model(directory):
    shutil.copy(directory.parent / "dense" / "model.onnx", directory)


def replace_tokenizer(directory):
    next(directory.glob("tokenizer-*")).write_bytes(ka.Tokenizer.learn(["x y z"]).model)


def remove_manifest_key(directory):
    values = json.loads((directory / "model.onnx.json").read_text())
    del values["tokenizer"]
    (directory / "model.onnx.json").write_text(json.dumps(values))


def raise_ir_version(directory):
    """Makes the file too new for the installed runtime, as every export is for an old runtime."""
    proto = onnx.load(directory / "model.onnx")
    proto.ir_version = 99
    onnx.save(proto, directory / "model.onnx")
    sha256 = hashlib.sha256((directory / "model.onnx").read_bytes()).hexdigest()
    update_json(directory / "model.onnx.json", model_sha256=sha256)


@pytest.mark.usefixtures("dense_directory")
@pytest.mark.parametrize(
    ("modify", "message"),
    [
        (replace_model, r"model\.onnx is damaged or belongs to another export"),
        (replace_tokenizer, r"tokenizer-\w+\.model is damaged or belongs to another export"),
        (lambda directory: next(directory.glob("tokenizer-*")).unlink(), r"tokenizer-\w+\.model is missing"),
        (lambda directory: (directory / "model.onnx.json").unlink(), r"model\.onnx\.json is missing"),
        (remove_manifest_key, "has no key 'tokenizer'"),
        (lambda directory: update_json(directory / "model.onnx.json", inputs=3), "`inputs` has the wrong type"),
        (lambda directory: update_json(directory / "model.onnx.json", format_version=3), "has format version 3"),
        (raise_ir_version, r"ONNX Runtime [\d.]+ cannot load .*Unsupported model IR version: 99"),
    ],
)
def test_load_error_names_the_cause_in_one_line(translator_directory, modify, message):
    modify(translator_directory)
    with pytest.raises(UserError, match=message) as error:
        load_translator(translator_directory / "model.onnx")
    assert "\n" not in str(error.value)


def test_truncated_saved_model_variables_are_named(dense_directory):
    (path,) = dense_directory.glob("saved_model/1/variables/*.data-*")
    path.write_bytes(path.read_bytes()[:10])
    with pytest.raises(UserError, match="variables") as error:
        load_translator(dense_directory / "saved_model")
    assert "\n" not in str(error.value)
