"""`keras-align export --sample`."""

import keras
import numpy as np
import pytest
from click.testing import CliRunner

from keras_align.cli import cli


@pytest.mark.integration
def test_sample_file_supplies_inputs_that_the_model_accepts(tmp_path):
    frames = keras.Input((None, 2), name="frames")
    keras.Model(frames, keras.layers.Conv1D(2, 20)(frames)).save(tmp_path / "model.keras")
    np.savez(tmp_path / "sample.npz", frames=np.ones((2, 24, 2)))
    arguments = ["export", str(tmp_path / "model.keras"), "--out", str(tmp_path / "out"), "--format", "onnx"]
    result = CliRunner().invoke(cli, [*arguments, "--sample", str(tmp_path / "sample.npz")])
    assert result.exit_code == 0, result.output
    assert result.stdout == f"{tmp_path / 'out' / 'model.onnx'}\n"
    assert "differs by" in result.stderr


@pytest.mark.parametrize("content", [b"", b"1,2,3\n", b"PK\x03\x04"])
def test_sample_file_of_another_format_is_rejected(tmp_path, content):
    (tmp_path / "sample.npy").write_bytes(content)
    arguments = ["export", "model.keras", "--out", str(tmp_path / "out"), "--sample", str(tmp_path / "sample.npy")]
    result = CliRunner().invoke(cli, arguments)
    assert result.exit_code == 1
    assert "--sample must be a .npy or .npz file" in result.stderr
