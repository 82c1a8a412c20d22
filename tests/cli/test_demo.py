"""`keras-align demo`, and every format of the trained model that it exports."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_text  # noqa: F401

from keras_align.exporting.saved_model import status
from support.commands import assert_one_line_error, invoke_command, invoke_successfully
from support.runtimes import run_export

pytestmark = [pytest.mark.slow, pytest.mark.integration, pytest.mark.xdist_group("demo")]
INSTALLED_COMMAND = Path(sys.executable).with_name("keras-align")
SOURCE_TEXT = "\ufeff4 July 1976\r\n\r\n \nMarch\t7,\u20281985".encode()
EXPECTED_TEXT = "1976-07-04\n\n\n1985-03-07\n"

# LiteRT announces its delegate, and its Python API has no log level.
XNNPACK_NOTICE = "INFO: Created TensorFlow Lite XNNPACK delegate for CPU.\n"


@pytest.fixture(scope="module")
def demo_process(tmp_path_factory):
    command = [INSTALLED_COMMAND, "demo", "--out", tmp_path_factory.mktemp("demo")]
    return subprocess.run(command, capture_output=True, text=True, check=True)


@pytest.fixture(scope="module")
def export_directory(demo_process):
    return demo_process.args[-1]


def test_demo_is_accurate_in_every_runtime_with_a_short_log(demo_process, export_directory):
    (summary_line,) = [line for line in demo_process.stdout.splitlines() if line.startswith("correct")]
    (correct_fraction,) = set(summary_line.split()[-4:])
    assert int(correct_fraction.split("/")[0]) >= 190
    assert (export_directory / "attention.png").read_bytes().startswith(b"\x89PNG")
    assert len(demo_process.stderr.splitlines()) < 8, demo_process.stderr
    assert "tensorflow" not in demo_process.stderr.replace(XNNPACK_NOTICE, "").lower()


@pytest.mark.parametrize("model_name", ["saved_model", "saved_model/1", "model.onnx", "model.tflite"])
def test_one_output_line_per_input_line(export_directory, model_name):
    assert invoke_successfully("translate", export_directory / model_name, input=SOURCE_TEXT).stdout == EXPECTED_TEXT


@pytest.mark.parametrize("model_name", ["saved_model", "model.onnx", "model.tflite"])
def test_every_format_splits_sentences_and_skips_an_invalid_line(export_directory, model_name):
    text = f"{'x ' * 2000}\n4 July 1976. March 7, 1985\n"
    result = invoke_command("translate", export_directory / model_name, "--split-sentences", input=text)
    assert result.exit_code == 1
    assert result.stdout.startswith("\n")
    assert result.stdout.split()[1:] == ["1985-03-07"]


@pytest.mark.parametrize("model_name", ["model.onnx", "model.tflite"])
def test_exported_runner_needs_neither_tensorflow_nor_this_package(export_directory, model_name):
    script = (
        "import runpy, sys; sys.modules.update(tensorflow=None, keras=None, keras_align=None);"
        "runpy.run_path('runner.py', run_name='__main__')"
    )
    command = [sys.executable, "-c", script, model_name]
    process = subprocess.run(command, input=SOURCE_TEXT, cwd=export_directory, capture_output=True)
    assert process.stdout.decode() == EXPECTED_TEXT
    assert process.stderr.decode().removeprefix(XNNPACK_NOTICE) == ""


def test_invalid_row_in_a_served_batch_gets_a_status_and_leaves_other_rows_unchanged(export_directory):
    text = np.array([b"4 July 1976", b"", b"x " * 2000, b"\xff\xfe", b"March 7, 1985", b"a" + b" " * 2**20], object)
    outputs = run_export(export_directory, "saved_model", {"text": text})
    assert outputs["translation"].tolist() == [b"1976-07-04", b"", b"", b"", b"1985-03-07", b""]
    expected_statuses = [status.OK, status.EMPTY, status.TOO_LARGE, status.UNREADABLE, status.OK, status.TOO_LARGE]
    assert outputs["status"].tolist() == expected_statuses


def test_ids_signature_ignores_the_padding_values(export_directory):
    saved_model = tf.saved_model.load(str(export_directory / "saved_model/1"))
    source = [[300, 310, 2, 0, 0], [300, 310, 2, 300, 300]]
    outputs = saved_model.signatures["ids"](source=source, source_length=[3, 3])
    np.testing.assert_allclose(outputs["alignment"][0], outputs["alignment"][1], atol=1e-6)


def test_corrupt_model_file_prints_a_one_line_error(export_directory, tmp_path):
    copied_directory = shutil.copytree(export_directory, tmp_path / "copy")
    (copied_directory / "model.onnx").write_bytes(b"not a model")
    assert_one_line_error(invoke_command("translate", copied_directory / "model.onnx", input="a"), "damaged")
