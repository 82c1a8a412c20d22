"""Imported checkpoints against a recording of transformers, and the errors for checkpoints that cannot be imported."""

import os
import shutil
from pathlib import Path

import huggingface_hub
import keras
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from keras import ops

import keras_align as ka
from keras_align.errors import UserError
from keras_align.models.pretrained.files import CheckpointFiles
from keras_align.models.pretrained.weights import CheckpointWeights
from support.pretrained_checkpoints import RECORDED_TOKENS, STEP_COUNT, VARIANTS, update_config, write_pretrained
from support.tokenizer_checkpoints import write_json

RECORDING_PATH = os.environ.get("PRETRAINED_RECORDING", Path(__file__).with_name("models.npz"))
QUERY_NAME = "encoder.block.0.layer.0.SelfAttention.q.weight"


def read_recording(variant):
    with np.load(RECORDING_PATH) as arrays:
        return {name.split("/")[1]: arrays[name] for name in arrays if name.startswith(f"{variant}/")}


def assert_logits_match(model, expected):
    logits = ops.convert_to_numpy(model([expected["source"], expected["target"]]))[..., RECORDED_TOKENS]
    is_valid = expected["labels"] != model.special_ids.pad
    np.testing.assert_allclose(logits[is_valid], expected["logits"][is_valid], atol=1e-4)


def update_weights(directory, changes):
    weights = safetensors.numpy.load((directory / "model.safetensors").read_bytes()) | changes
    remaining_weights = {name: array for name, array in weights.items() if array is not None}
    safetensors.numpy.save_file(remaining_weights, directory / "model.safetensors")


def split_into_shards(directory, dtype):
    weights = safetensors.numpy.load((directory / "model.safetensors").read_bytes())
    (directory / "model.safetensors").unlink()
    weight_map = {name: f"model-{index % 2}.safetensors" for index, name in enumerate(weights)}
    for shard_name in set(weight_map.values()):
        shard = {name: array.astype(dtype) for name, array in weights.items() if weight_map[name] == shard_name}
        safetensors.numpy.save_file(shard, directory / shard_name)
    write_json(directory / "model.safetensors.index.json", {"weight_map": weight_map})
    return weights


@pytest.mark.integration
@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_match_transformers(variant, tmp_path):
    assert_logits_match(ka.models.load_pretrained(write_pretrained(variant, tmp_path)), read_recording(variant))


@pytest.mark.integration
@pytest.mark.parametrize(
    "variant", ["marian", *(pytest.param(name, marks=pytest.mark.slow) for name in ("t5", "flan", "marian_separate"))]
)
def test_reloaded_model_has_the_loss_and_greedy_output_of_transformers(variant, tmp_path):
    expected = read_recording(variant)
    imported_model = ka.models.load_pretrained(write_pretrained(variant, tmp_path))
    imported_model.with_changes(label_smoothing=0.0).save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    assert model.count_params() == imported_model.count_params()
    assert_logits_match(model, expected)
    outputs = model.generate(expected["source"], max_length=STEP_COUNT)
    np.testing.assert_array_equal(outputs["ids"][:, 0], expected["greedy_ids"])
    model.compile("sgd")
    loss = model.test_on_batch([expected["source"], expected["target"]], expected["labels"])
    np.testing.assert_allclose(loss, expected["loss"], atol=1e-4)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_precision_shards_are_read_as_float32(dtype, tmp_path):
    directory = write_pretrained("t5", tmp_path)
    expected_weights = split_into_shards(directory, dtype)
    weights = CheckpointWeights(CheckpointFiles(directory).fetch_weight_paths())
    for name, expected in expected_weights.items():
        np.testing.assert_array_equal(
            weights.read(name, expected.shape), expected.astype(dtype).astype("float32"), strict=True
        )


@pytest.mark.parametrize("shard_name", ["../model.safetensors", "/model.safetensors", "..\\a.safetensors", "a.bin", 3])
def test_shard_outside_the_directory_raises(shard_name, tmp_path):
    directory = write_pretrained("t5", tmp_path)
    (directory / "model.safetensors").rename(directory.parent / "model.safetensors")
    write_json(directory / "model.safetensors.index.json", {"weight_map": {QUERY_NAME: shard_name}})
    with pytest.raises(UserError, match="checkpoint's own directory"):
        ka.models.load_pretrained(directory)


def test_pickled_or_truncated_weights_raise(tmp_path):
    directory = write_pretrained("t5", tmp_path)
    path = directory / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-4])
    with pytest.raises(UserError, match="not a complete safetensors file"):
        ka.models.load_pretrained(directory)
    path.rename(directory / "pytorch_model.bin")
    with pytest.raises(UserError, match="pickle.*save_pretrained"):
        ka.models.load_pretrained(directory)


@pytest.mark.parametrize(
    ("variant", "changes", "message"),
    [
        ("t5", {"model_type": "bart"}, "model_type='bart'"),
        ("t5", {"feed_forward_proj": "gated-mish"}, "feed_forward_proj.*'mish'"),
        ("t5", {"d_model": "12"}, "d_model='12'"),
        ("t5", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("t5", {"tie_word_embeddings": False}, "lacks the weight lm_head.weight"),
        ("marian", {"normalize_before": True}, "normalize_before=True"),
    ],
)
def test_unsupported_config_raises(variant, changes, message, tmp_path):
    directory = write_pretrained(variant, tmp_path)
    update_config(directory, **changes)
    with pytest.raises(UserError, match=message):
        ka.models.load_pretrained(directory)


@pytest.mark.integration
@pytest.mark.parametrize(
    ("variant", "name", "array", "message"),
    [
        ("flan", QUERY_NAME, None, "lacks"),
        ("flan", QUERY_NAME, np.zeros((3, 3), "float32"), "must have the shape"),
        ("flan", "shared.weight", np.zeros((224, 12), "int8"), "I8"),
        ("flan", "shared.weight", np.full((224, 12), np.nan, "float32"), "NaN"),
        ("flan", "adapter.weight", np.zeros(1, "float32"), "does not use"),
        ("marian", "model.encoder.embed_positions.weight", np.zeros((4, 12), "float32"), "sinusoids"),
    ],
)
def test_wrong_weight_is_named(variant, name, array, message, tmp_path):
    directory = write_pretrained(variant, tmp_path)
    update_weights(directory, {name: array})
    with pytest.raises(UserError, match=message) as error:
        ka.models.load_pretrained(directory)
    assert name in str(error.value)


def test_hub_name_downloads_no_other_weights(tmp_path, monkeypatch):
    repository = write_pretrained("t5", tmp_path)
    split_into_shards(repository, np.float32)
    expected_names = {path.name for path in repository.iterdir()}
    for name in ("pytorch_model.bin", "other.safetensors", "modeling.py"):
        (repository / name).touch()
    snapshot = tmp_path / "commit"
    snapshot.mkdir()

    def copy_files(name, revision, allow_patterns):
        for pattern in allow_patterns:
            for path in repository.glob(pattern):
                shutil.copy(path, snapshot)
        return str(snapshot)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", copy_files)
    assert len(CheckpointFiles("owner/model").fetch_weight_paths()) == 2
    assert {path.name for path in snapshot.iterdir()} == expected_names
    with pytest.raises(UserError, match="must be a directory"):
        CheckpointFiles(tmp_path / "missing")


@pytest.mark.integration
@pytest.mark.parametrize(
    ("variant", "prefix", "expected"), [("marian", "", True), ("t5", "translate: ", True), ("t5", "summarize: ", False)]
)
def test_only_translation_tasks_split_sentences(variant, prefix, expected, tmp_path):
    directory = write_pretrained(variant, tmp_path)
    tasks = {"translation_en_to_de": {"prefix": "translate: "}, "summarization": {"prefix": "summarize: "}}
    update_config(directory, task_specific_params=tasks)
    assert ka.models.load_pretrained(directory, prefix).source_spec.split_sentences is expected


@pytest.mark.slow
def test_fine_tuning_widens_the_length_limits_to_the_targets(tmp_path):
    directory = write_pretrained("t5", tmp_path)
    update_config(directory, min_length=5, max_length=7)
    ka.training.import_run(directory, tmp_path / "parent")
    pairs = [("a dog", "the man"), ("the man", " ".join(["dog"] * 8))]
    options = ka.training.TrainingOptions(epochs=1)
    ka.training.train_translator(None, pairs, tmp_path / "tuned", options=options, init_from=tmp_path / "parent")
    search = ka.training.load_run(tmp_path / "tuned").search
    assert (search.min_length, search.max_length) == (3, 9)
