import json
import subprocess
import sys

import pytest

import keras_align as ka
from keras_align.errors import UserError
from keras_align.training.progress import Progress
from keras_align.training.run_directory import RunDirectory, RunManifest

STORED_PROGRESS = {
    "steps": 7,
    "target_tokens": 900,
    "seconds": 3.5,
    "validations": [{"steps": 7, "bleu": 12.5}],
    "pause_seconds": 0.25,
    "averaged": 2,
    "ended": True,
}


def test_version_1_manifest_is_read(tmp_path):
    values = {"settings": {"seed": 0}, "result": STORED_PROGRESS, "format_version": 1}
    (tmp_path / "run.json").write_text(json.dumps(values))
    manifest = RunDirectory(tmp_path).read_manifest()
    expected_progress = Progress(7, 900, 3.5, [{"steps": 7, "bleu": 12.5}], 0.25, 2, True)
    assert manifest == RunManifest({"seed": 0}, relative_loss=None, result=expected_progress)
    assert manifest.result.to_dict() == STORED_PROGRESS


def test_optional_setting_is_compared_only_if_recorded():
    settings = {"validation_data": "new", "model": "rnn", "sizes": (1, 2)}
    assert RunManifest({"sizes": [1, 2]}).find_changed_settings(settings) == ["model"]
    assert RunManifest({**settings, "validation_data": "old", "sizes": [1, 2]}).find_changed_settings(settings) == [
        "validation_data"
    ]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"settings": {}, "format_version": 99}, "format version 99"),
        ({"format_version": 1}, "corrupt"),
        ({"settings": {}, "result": [], "format_version": 1}, "corrupt"),
        ({"settings": {}, "format_version": 1}, "no model yet"),
    ],
)
def test_invalid_run_raises(tmp_path, values, message):
    (tmp_path / "run.json").write_text(json.dumps(values))
    with pytest.raises(UserError, match=message):
        ka.training.load_run(tmp_path)


def test_every_public_name_resolves_and_is_listed():
    for name in ka.training.__all__:
        assert getattr(ka.training, name).__name__ == name
        assert name in dir(ka.training)


@pytest.mark.slow
def test_load_run_imports_neither_the_training_loop_nor_the_metrics():
    code = "import sys; from keras_align.training import load_run; print(*sys.modules)"
    modules = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert not modules & {"keras_align.training.loop", "keras_align.metrics", "keras_align.vision", "keras_align.data"}
