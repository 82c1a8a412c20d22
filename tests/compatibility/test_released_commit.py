"""What the released commit saved still opens, and its documented Python still runs. Needs the git history."""

import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from click.testing import CliRunner

import keras_align as ka
from keras_align.cli import cli
from keras_align.loading import load_captioner, load_translator

pytestmark = [pytest.mark.slow, pytest.mark.compatibility, pytest.mark.xdist_group("compatibility")]

RELEASED_COMMIT = "e7c5eac"
REPOSITORY = Path(__file__).parents[2]
MODEL_PATHS = ["run", "export/saved_model", "export/model.onnx", "export/model.tflite"]
PUBLIC_PACKAGES = ["", "data", "exporting", "layers", "metrics", "models", "plots", "training", "vision"]
LIST_SIGNATURES_SCRIPT = f"""
import importlib, inspect, json
import keras_align

signatures = {{}}
for package in {PUBLIC_PACKAGES}:
    module = getattr(keras_align, package) if package else keras_align
    for name in module.__all__:
        value = getattr(module, name)
        parameters = inspect.signature(value).parameters.values() if callable(value) and "Error" not in name else ()
        signatures[f"{{package}}.{{name}}"] = [x.name for x in parameters if x.kind == x.POSITIONAL_OR_KEYWORD]
print(json.dumps(signatures))
"""


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    directory = tmp_path_factory.mktemp("released")
    subprocess.run(["git", "archive", "-o", directory / "source.zip", RELEASED_COMMIT], cwd=REPOSITORY, check=True)
    shutil.unpack_archive(directory / "source.zip", directory)
    return directory


def run_released_python(checkout, *arguments):
    search_path = [checkout, checkout / "tests", checkout / "tests" / "captioning"]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, search_path))}
    environment["XDG_CACHE_HOME"] = str(checkout / "cache")
    process = subprocess.run(
        [sys.executable, *arguments], cwd=checkout, env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr[-4000:]
    return process.stdout


@pytest.fixture(scope="module")
def artifacts(checkout, tmp_path_factory):
    """Writing them takes minutes, so `RELEASED_ARTIFACTS` may name a directory that keeps them between runs."""
    directory = Path(os.environ.get("RELEASED_ARTIFACTS") or tmp_path_factory.mktemp("artifacts")).resolve()
    if not (directory / "captioner" / "expected.json").exists():
        run_released_python(checkout, Path(__file__).with_name("write_artifacts.py"), directory)
    assert json.loads((directory / "translator/export/model.onnx.json").read_text())["format_version"] == 1
    return directory


def read_expected(directory):
    return json.loads((directory / "expected.json").read_text())


def run_command(*arguments):
    result = CliRunner().invoke(cli, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.stderr


def test_every_saved_layer_and_model_gives_the_same_outputs(artifacts, subtests):
    paths = sorted(artifacts.glob("models/*.keras"))
    assert len(paths) > 50
    for path in paths:
        with subtests.test(path.stem), np.load(path.with_suffix(".npz")) as saved:
            model = keras.saving.load_model(path)
            assert model.count_params() == saved["parameter_count"]
            inputs = [saved[name] for name in saved if name.startswith("input_")]
            expected_outputs = [saved[name] for name in saved if name.startswith("output_")]
            target_mask = inputs[0 if path.name.startswith("layer-") else -1] != 0
            for actual, expected in zip(keras.tree.flatten(model(inputs)), expected_outputs, strict=True):
                # Values at masked positions are unspecified.
                selection = target_mask if expected.shape[:2] == target_mask.shape else ...
                np.testing.assert_allclose(np.asarray(actual)[selection], expected[selection], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("path", [*MODEL_PATHS, "int8/model.onnx"])
def test_translator_run_and_exports_give_the_same_text(artifacts, path):
    expected = read_expected(artifacts / "translator")
    assert all(expected["outputs"][path])
    assert load_translator(artifacts / "translator" / path).translate(expected["inputs"]) == expected["outputs"][path]


@pytest.mark.parametrize("path", MODEL_PATHS)
def test_captioner_run_and_exports_give_the_same_text(artifacts, path):
    expected = read_expected(artifacts / "captioner")
    assert all(expected["outputs"][path])
    assert load_captioner(artifacts / "captioner" / path).caption(expected["inputs"]) == expected["outputs"][path]


def test_interrupted_run_resumes_to_the_outputs_of_the_uninterrupted_run(artifacts, tmp_path):
    directory = artifacts / "translator"
    shutil.copytree(directory / "interrupted", tmp_path / "run")
    run_command(*read_expected(directory)["train_arguments"], "--out", tmp_path / "run", "--resume")
    resumed = ka.training.load_run(tmp_path / "run")
    uninterrupted = ka.training.load_run(directory / "run")
    inputs = [resumed.tokenizer.pad(resumed.tokenizer.encode(read_expected(directory)["inputs"][:1]))] * 2
    np.testing.assert_allclose(resumed(inputs), uninterrupted(inputs), atol=0.05)


def test_run_exports_with_its_shortlist_into_its_old_export_directory(artifacts, tmp_path):
    directory = artifacts / "translator"
    shutil.copytree(directory / "int8", tmp_path / "export")
    run_command("export", directory / "run", "--out", tmp_path / "export", "--format", "onnx", "--shortlist")
    expected = read_expected(directory)
    assert load_translator(tmp_path / "export/model.onnx").translate(expected["inputs"]) == expected["outputs"]["run"]


def test_public_names_and_their_parameters_remain(checkout, capsys):
    released = json.loads(run_released_python(checkout, "-c", LIST_SIGNATURES_SCRIPT))
    exec(LIST_SIGNATURES_SCRIPT, {})
    current = json.loads(capsys.readouterr().out)
    assert {name: current.get(name, ["missing"])[: len(released[name])] for name in released} == released


def test_documented_python_runs(checkout, tmp_path, monkeypatch, subtests):
    pages = [checkout / "README.md", *sorted(checkout.glob("docs/*.md"))]
    scripts = {page.name: "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)) for page in pages}
    assert sum(map(bool, scripts.values())) > 5
    for name, script in scripts.items():
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        with subtests.test(name):
            exec(script, {"__name__": "manual"})


@pytest.mark.parametrize(
    "command",
    ["compose_layers.py", "convert_to_onnx.py", "export_for_serving.py", "own_decoder.py --pairs 8 --epochs 2"],
)
def test_examples_run(checkout, command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", command.split())
    runpy.run_path(str(checkout / "examples" / sys.argv[0]), run_name="__main__")
    assert capsys.readouterr().out
