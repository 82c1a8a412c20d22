"""End-to-end tests of `train`, `export` and `caption` on image and caption files."""

import base64
import json
import subprocess
import sys

import keras
import numpy as np
import pytest
from PIL import Image

import keras_align as ka
from keras_align.loading import load_captioner
from keras_align.training.tasks import self_critical
from keras_align.training.tasks.caption_examples import CaptionExamples, ImageSet
from support.commands import assert_one_line_error, invoke_command, invoke_successfully
from support.runtimes import run_export
from support.toy_photos import build_backbone, write_photos

pytestmark = [pytest.mark.integration, pytest.mark.xdist_group("captions")]
SMALL_MODEL_OPTIONS = ["--width", 16, "--dropout", 0, "--vocabulary-size", 330, "--batch-tokens", 100]


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("photos")
    build_backbone().save(directory / "backbone.keras")
    return directory


@pytest.fixture(scope="module")
def captions(data_directory):
    """The caption of each image, by its path."""
    return write_photos(data_directory)


@pytest.fixture(scope="module")
def train_arguments(data_directory, captions):
    return ["train", "--captions", data_directory / "captions.csv", "--images", data_directory / "images"]


@pytest.fixture(scope="module")
def caption_splits(data_directory, captions):
    return ka.data.read_captions(data_directory / "captions.csv", data_directory / "images")


@pytest.fixture(scope="module")
def run_directory(data_directory, train_arguments):
    options = ["--model", "show-attend-tell", "--epochs", 50, "--backbone", data_directory / "backbone.keras"]
    invoke_successfully(*train_arguments, *options, *SMALL_MODEL_OPTIONS, "--out", data_directory / "run")
    return data_directory / "run"


@pytest.fixture(scope="module")
def onnx_path(data_directory, run_directory):
    invoke_successfully("export", run_directory, "--format", "onnx", "--out", data_directory / "export")
    return data_directory / "export" / "model.onnx"


def format_output(captions):
    return "".join(f"{path}\t{caption}\n" for path, caption in captions.items())


def assert_captions_and_rejects_translation(model_path, captions):
    assert invoke_successfully("caption", model_path, *captions).stdout == format_output(captions)
    assert_one_line_error(invoke_command("translate", model_path, input="a"), "This model captions images.")


def test_run_and_its_onnx_export_caption_image_files(captions, run_directory, onnx_path):
    assert_captions_and_rejects_translation(run_directory, captions)
    assert_captions_and_rejects_translation(onnx_path, captions)
    command = [sys.executable, "-I", onnx_path.with_name("runner.py"), onnx_path, *captions]
    assert subprocess.check_output(command, text=True) == format_output(captions)


@pytest.mark.slow
def test_saved_model_and_litert_exports_caption_image_files(captions, run_directory, tmp_path):
    invoke_successfully("export", run_directory, "--format", "saved_model", "litert", "--out", tmp_path)
    assert_captions_and_rejects_translation(tmp_path / "saved_model", captions)
    assert_captions_and_rejects_translation(tmp_path / "model.tflite", captions)
    image_bytes = np.array([path.read_bytes() for path in captions], object)
    outputs = run_export(tmp_path, "saved_model", {"image_bytes": image_bytes})
    assert [text.decode() for text in outputs["caption"]] == list(captions.values())


def test_corrupt_image_is_reported_and_other_images_are_captioned(captions, onnx_path, tmp_path):
    items = list(captions.items())
    damaged_path = tmp_path / "damaged.png"
    damaged_path.write_bytes(items[0][0].read_bytes()[:60])
    expected = dict([*items[:12], (damaged_path, ""), *items[12:]])
    result = invoke_command("caption", onnx_path, *expected)
    runner_command = [sys.executable, onnx_path.with_name("runner.py"), onnx_path, *expected]
    process = subprocess.run(runner_command, capture_output=True, text=True)
    assert result.exit_code == process.returncode == 1
    assert result.stdout == process.stdout == format_output(expected)
    assert result.stderr == process.stderr
    item_message, summary = result.stderr.splitlines()
    assert item_message.startswith(f"{damaged_path} cannot be read")
    assert "1 of 25 images" in summary


def test_plot_is_written_and_does_not_overwrite_an_image(captions, onnx_path, tmp_path):
    first_path, second_path, *_ = captions
    invoke_successfully("caption", onnx_path, first_path, "--plot", tmp_path / "plots")
    assert Image.open(tmp_path / "plots" / f"{first_path.name}.attention.png").width > 100
    assert_one_line_error(invoke_command("caption", onnx_path, "--plot", first_path, second_path), "would overwrite")


def test_all_captions_are_written_if_a_plot_fails(captions, onnx_path, tmp_path):
    expected = dict(list(captions.items())[:2])
    (tmp_path / f"{next(iter(expected)).name}.attention.png").mkdir()
    result = invoke_command("caption", onnx_path, *expected, "--plot", tmp_path)
    assert result.stdout == format_output(expected)
    assert result.exit_code == 1
    assert "--plot failed for 1 of 2 images" in result.stderr


def test_regions_are_rejected_for_a_grid_model(data_directory, captions, onnx_path):
    result = invoke_command("caption", onnx_path, *captions, "--regions", data_directory / "instances.json")
    assert_one_line_error(result, "no regions")


@pytest.mark.slow
def test_hip_trains_on_masks_and_captions_an_image_without_regions(data_directory, captions, train_arguments, tmp_path):
    region_options = ["--regions", data_directory / "instances.json"]
    options = ["--model", "hip", "--option", "graph=spatial", "--backbone", data_directory / "backbone.keras"]
    options += ["--epochs", 40, *SMALL_MODEL_OPTIONS, "--out", tmp_path / "run"]
    invoke_successfully(*train_arguments, *options, *region_options)
    listed_path, caption = next(iter(captions.items()))
    unlisted_path = tmp_path / "new.png"
    unlisted_path.write_bytes(listed_path.read_bytes())
    image_paths = [listed_path, unlisted_path]
    result = invoke_successfully("caption", tmp_path / "run", *image_paths, *region_options, "--plot", tmp_path)
    assert result.stdout.startswith(f"{listed_path}\t{caption}\n{unlisted_path}\ta ")
    assert "new.png" in result.stderr
    assert len(list(tmp_path.glob("*.attention.png"))) == 2


@pytest.mark.slow
def test_feature_files_need_no_backbone_and_all_of_them_are_read(captions, train_arguments, tmp_path):
    def encode_floats(values):
        return base64.b64encode(np.array(values, "float32").tobytes()).decode()

    rows = []
    for path, caption in captions.items():
        features = [color in caption for color in ("red", "blue", "white")]
        rows.append(f"{path.name}\t64\t48\t1\t{encode_floats([0, 0, 9, 9])}\t{encode_floats(features)}\n")
    (tmp_path / "first.tsv").write_text("".join(rows[:4]))
    (tmp_path / "second.tsv").write_text("".join(rows[4:]))
    region_options = ["--regions", tmp_path / "first.tsv", "--regions", tmp_path / "second.tsv"]
    options = ["--model", "up-down", "--epochs", 40, *SMALL_MODEL_OPTIONS, "--out", tmp_path / "run"]
    invoke_successfully(*train_arguments, *options, *region_options)
    expected = dict(list(captions.items())[3:5])
    result = invoke_successfully("caption", tmp_path / "run", *expected, *region_options)
    assert result.stdout == format_output(expected)

    invoke_successfully("export", tmp_path / "run", "--format", "onnx", "--out", tmp_path)
    script = "import sys, keras_align_launcher; sys.modules['keras'] = None; keras_align_launcher.main()"
    command = [sys.executable, "-c", script, "caption", tmp_path / "model.onnx", *expected, *region_options]
    assert subprocess.check_output(command, text=True) == format_output(expected)


@pytest.mark.slow
def test_patch_model_trains_on_pixels(captions, train_arguments, tmp_path):
    options = ["--model", "patch-transformer", "--image-side", 32, "--num-layers", 1, "--epochs", 50]
    invoke_successfully(*train_arguments, *options, *SMALL_MODEL_OPTIONS, "--out", tmp_path)
    path, caption = list(captions.items())[3]
    assert invoke_successfully("caption", tmp_path, path).stdout == f"{path}\t{caption}\n"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--model", "transformer"], "show-tell"),
        (["--model", "up-down"], "--regions"),
        (["--model", "patch-transformer", "--backbone", "ResNet50"], "no backbone"),
        (["--model", "show-tell", "--self-critical"], "run to start from"),
        (["--model", "show-tell", "--source", "a.txt"], "or else"),
    ],
)
def test_invalid_training_options_create_no_run(train_arguments, options, message, tmp_path):
    result = invoke_command(*train_arguments, *options, "--out", tmp_path / "run")
    assert result.exit_code == 1
    assert message in result.stderr
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_self_critical_training_updates_the_decoder_but_not_the_backbone(train_arguments, run_directory, tmp_path):
    options = ["--init-from", run_directory, "--self-critical", "--epochs", 1]
    invoke_successfully(*train_arguments, *options, "--out", tmp_path)
    initial_model, initial_backbone = ka.models.without_backbone(ka.training.load_run(run_directory))
    final_model, final_backbone = ka.models.without_backbone(ka.training.load_run(tmp_path))
    assert not np.array_equal(initial_model.decoder.embedding.table, final_model.decoder.embedding.table)
    np.testing.assert_equal(initial_backbone.get_weights(), final_backbone.get_weights())
    assert json.loads((tmp_path / "run.json").read_text())["settings"]["self_critical"]


def test_self_critical_advantages_favor_the_reference_and_equal_rewards_give_no_update(
    caption_splits, run_directory, monkeypatch
):
    trained_model, backbone = ka.models.without_backbone(ka.training.load_run(run_directory))
    model = self_critical.make_self_critical_model(trained_model)
    images = caption_splits.train
    image_set = ImageSet(images, model, ka.vision.FeatureCache(backbone), None)
    examples = self_critical.SelfCriticalExamples(CaptionExamples(image_set, model.tokenizer), model)
    _, labels, advantages = examples.batch(np.array([0, 1]))
    for image, samples, weights in zip(images, np.split(labels, 2), np.split(advantages, 2), strict=False):
        assert [model.tokenizer.decode(samples[weights.argmax()].tolist())] == image.captions
        assert weights.max() > 0
        assert abs(weights.sum()) < 1e-6

    monkeypatch.setattr(examples, "compute_rewards", lambda caption_ids, rows: np.ones(len(rows)))
    model.decoder.attention.coverage_weight = 0
    initial_weights = model.get_weights()
    model.compile(keras.optimizers.SGD(1.0), run_eagerly=True)
    model.train_on_batch(*examples.batch(np.array([0, 1])))
    np.testing.assert_equal(model.get_weights(), initial_weights)


def test_backbone_that_cannot_be_reloaded_is_rejected_before_training(caption_splits, tmp_path):
    backbone = keras.Sequential([keras.Input((8, 8, 3)), keras.layers.Lambda(lambda pixels: pixels / 255)])
    with pytest.raises(ValueError, match="Replace Lambda"):
        ka.training.train_captioner("show-tell", caption_splits, tmp_path / "run", backbone)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_custom_region_model_trains_and_rejects_numeric_ids_that_differ_from_file_names(captions, tmp_path):
    def build_model(tokenizer, grid, class_names):
        features = keras.Input(grid, name="features")
        boxes = keras.Input((None, 4), name="boxes")
        image_size = keras.Input((2,), name="image_size")
        encoder = keras.Model([features, boxes, image_size], ka.layers.RegionPooling()(boxes, image_size, features))
        embedding = ka.layers.TokenEmbedding(tokenizer.vocabulary_size, 4)
        return ka.Seq2Seq(encoder, ka.layers.ShowTellDecoder(embedding, keras.layers.GRUCell(4)), tokenizer=tokenizer)

    images = [
        ka.data.CaptionedImage(path.name, path, [caption], image_id)
        for image_id, (path, caption) in enumerate(captions.items())
    ]
    detections = [{"image_id": image.id, "category_id": 1, "bbox": [0, 0, 9, 9]} for image in images]
    (tmp_path / "by_id.json").write_text(json.dumps(detections))
    regions = ka.data.read_regions(tmp_path / "by_id.json")
    splits = ka.data.CaptionSplits(images, [], [])
    options = ka.training.TrainingOptions(epochs=1)
    ka.training.train_captioner(build_model, splits, tmp_path / "run", build_backbone(), regions, options=options)
    captioner = load_captioner(tmp_path / "run")
    with pytest.raises(ValueError, match="file name as its image_id"):
        captioner.caption([images[1].path], ka.data.RegionInputs(regions, captioner.inputs, captioner.metadata))
