"""Loading damaged SavedModels, and those of format version 1."""

import json
import shutil

import pytest

from keras_align.errors import UserError
from keras_align.exporting.saved_model.session import SavedModelSession
from keras_align.loading import load_captioner, load_translator

pytestmark = [pytest.mark.integration, pytest.mark.xdist_group("saved_model")]
VARIABLES_DATA = "variables/variables.data-00000-of-00001"


def truncate_file(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def empty_file(path):
    path.write_bytes(b"")


def delete_file(path):
    path.unlink()


def rename_operation(path):
    path.write_bytes(path.read_bytes().replace(b"Softmax", b"Missing"))


@pytest.mark.parametrize(
    ("file_name", "damage_file", "expected_message"),
    [
        (VARIABLES_DATA, truncate_file, "variables are truncated or damaged"),
        (VARIABLES_DATA, delete_file, r"variables\.data.* is missing"),
        ("variables/variables.index", truncate_file, "variables are truncated or damaged"),
        ("variables/variables.index", delete_file, r"variables\.index is missing"),
        ("saved_model.pb", truncate_file, r"saved_model\.pb is truncated or damaged"),
        ("saved_model.pb", empty_file, r"saved_model\.pb is truncated or damaged"),
        ("saved_model.pb", delete_file, r"saved_model\.pb is missing"),
        ("saved_model.pb", rename_operation, "uses an operation that TensorFlow .* lacks.*Missing"),
        ("assets.extra/export.json", delete_file, r"export\.json is missing"),
    ],
)
def test_damaged_file_is_named_in_one_line(forward_export, file_name, damage_file, expected_message, tmp_path):
    version_directory = shutil.copytree(forward_export.path, tmp_path / "1")
    damage_file(version_directory / file_name)
    with pytest.raises(UserError, match=expected_message) as raised:
        SavedModelSession(version_directory)
    assert "\n" not in str(raised.value)


def test_forward_pass_is_not_loaded_as_a_translator_or_a_captioner(forward_export):
    for load_model in (load_translator, load_captioner):
        with pytest.raises(UserError, match="forward pass"):
            load_model(forward_export.path.parent)


def test_manifest_of_format_version_1_loads(text_export, tmp_path):
    manifest_path = shutil.copytree(text_export.path, tmp_path / "1") / "assets.extra/export.json"
    values = json.loads(manifest_path.read_text())
    keys = ("inputs", "search", "tokenizer", "metadata", "static_shape", "ids_only", "longest_source")
    manifest_path.write_text(json.dumps({"format_version": 1, **{key: values[key] for key in keys}}))
    assert load_translator(tmp_path).translate(["a dog runs"]) == text_export.model.translate(["a dog runs"])
