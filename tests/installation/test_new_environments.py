"""The package and its exports work in new environments outside the checkout. `make test-install` runs these."""

import os
import re
import shutil
import sys

import pytest

import keras_align as ka
from keras_align.runner import Captioner, Translator
from support.environments import REPOSITORY, UV, create_environment, run_command
from support.served_models import IMAGE_SIDE, get_captioner, get_translator, make_image_file

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not os.environ.get("TEST_INSTALL"), reason="installs TensorFlow; run `make test-install`"),
]
PARAGRAPH = "A dog runs. Two cats sleep."


def install_wheel(directory):
    """Builds from a clone, so that the wheel holds the last commit and no untracked file."""
    run_command("git", "clone", "--quiet", REPOSITORY, directory / "clone")
    run_command(UV, "build", "--python", sys.executable, "--out-dir", directory / "dist", directory / "clone")
    shutil.rmtree(directory / "clone")
    return create_environment(directory / "environment", *(directory / "dist").glob("*.whl"))


def install_git_url(directory):
    commit = run_command("git", "rev-parse", "HEAD", directory=REPOSITORY).stdout.strip()
    return create_environment(directory / "environment", f"keras-align @ git+{REPOSITORY.as_uri()}@{commit}")


def run_readme_and_demo(python, directory):
    directory.mkdir()
    blocks = re.findall(r"```python\n(.*?)```", (REPOSITORY / "README.md").read_text("utf-8"), re.DOTALL)
    assert blocks
    location_check = "import keras_align, sys; assert keras_align.__file__.startswith(sys.prefix)"
    (directory / "readme.py").write_text("\n".join([*blocks, location_check]), "utf-8")
    run_command(python, "readme.py", directory=directory)
    demo = run_command(python.with_name("keras-align"), "demo", "--out", "demo", directory=directory)
    assert all(any((directory / "demo").rglob(name)) for name in ("saved_model.pb", "model.onnx", "model.tflite"))
    return demo


def test_wheel_runs_the_readme_and_the_demo(tmp_path):
    demo = run_readme_and_demo(install_wheel(tmp_path), tmp_path / "work")
    assert "tensorflow-text is not installed" not in demo.stderr


def test_git_url_runs_the_readme_and_the_demo_without_tensorflow_text(tmp_path):
    python = install_git_url(tmp_path)
    run_command(UV, "pip", "uninstall", "--python", python, "tensorflow-text")
    demo = run_readme_and_demo(python, tmp_path / "work")
    assert "tensorflow-text is not installed" in demo.stderr
    text_model = ka.export(get_translator(), tmp_path / "export", ["saved_model"])["saved_model"]
    with pytest.raises(AssertionError, match="has text signatures, which need tensorflow-text"):
        run_command(python.with_name("keras-align"), "translate", text_model, stdin="a dog\n")


def install_listed_packages(export_directory, format_name):
    """Installs the oldest versions that the export admits."""
    arguments = ["--resolution", "lowest-direct", "-r", export_directory / f"requirements-{format_name}.txt"]
    python = create_environment(export_directory.parent / "environment", *arguments)
    installed = run_command(UV, "pip", "freeze", "--python", python).stdout
    assert not re.search("tensorflow|keras", installed)
    return python


@pytest.mark.parametrize(
    ("format_name", "options"),
    [("onnx", {}), ("onnx", {"opset": 18, "quantize": "int8"}), ("onnx", {"opset": 22}), ("litert", {})],
)
def test_translator_needs_only_the_listed_packages(format_name, options, tmp_path):
    export_directory = tmp_path / "export"
    model_path = ka.export(get_translator(True), export_directory, [format_name], **options)[format_name]
    python = install_listed_packages(export_directory, format_name)
    process = run_command(python, "runner.py", model_path.name, directory=export_directory, stdin=PARAGRAPH)
    assert process.stdout.splitlines() == Translator.load(model_path).translate([PARAGRAPH])


def test_captioner_needs_only_the_listed_packages(tmp_path):
    export_directory = tmp_path / "export"
    model = get_captioner(with_regions=False).with_changes(metadata={"image_side": IMAGE_SIDE})
    model_path = ka.export(model, export_directory, ["onnx"])["onnx"]
    image_path = tmp_path / "image.png"
    image_path.write_bytes(make_image_file())
    python = install_listed_packages(export_directory, "onnx")
    process = run_command(python, "runner.py", model_path.name, image_path, directory=export_directory)
    (caption,) = Captioner.load(model_path).caption([image_path])
    assert process.stdout == f"{image_path}\t{caption}\n"
