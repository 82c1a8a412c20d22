import tempfile
from types import SimpleNamespace

import numpy as np
import pytest

import keras_align as ka
from keras_align.errors import UserError
from keras_align.runtime.images import read_image, resize_to_pixels
from keras_align.training import TrainingOptions, train_captioner
from keras_align.training.run_directory import RunDirectory
from keras_align.vision.pixel_cache import PixelCache
from support.toy_photos import write_photos

pytestmark = pytest.mark.xdist_group("train_captioner")

SIZES = {"image_side": 16, "width": 8, "num_layers": 1, "intermediate_dim": 8, "num_heads": 2}
ONE_EPOCH = {"options": TrainingOptions(epochs=1), "verbose": False}


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    directory = tmp_path_factory.mktemp("photos")
    write_photos(directory, copies=1)
    captioned_images = ka.data.read_captions(directory / "captions.csv", directory / "images")
    return ka.data.CaptionSplits(captioned_images.train, [], [])


@pytest.fixture(scope="module")
def patch_run(images, tmp_path_factory):
    """Trains with the cache and temporary directories inside the returned directory, beside `run`."""
    directory = tmp_path_factory.mktemp("patch")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(directory))
        patch.setattr(tempfile, "tempdir", str(directory))
        train_captioner("patch-transformer", images, directory / "run", **ONE_EPOCH, **SIZES)
    return directory


@pytest.mark.integration
def test_patch_transformer_leaves_no_copy_of_the_images(patch_run):
    paths = [path for path in patch_run.rglob("*") if path.is_file() and path.suffix not in (".py", ".pyc")]
    assert {path.name for path in paths if path.parent.name != "logs"} == {"model.keras", "run.json"}


def test_pixel_cache_returns_resized_images_from_a_file_without_a_name(images, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    paths = [image.path for image in images.train]
    cache = PixelCache(side=8)
    keys = cache.prepare(paths[:2])
    cache.read(keys[:1])
    keys += cache.prepare(paths[2:])
    np.testing.assert_array_equal(cache.read(keys[::-1]), [resize_to_pixels(read_image(x), 8) for x in paths[::-1]])
    assert list(tmp_path.iterdir()) == []


@pytest.mark.integration
def test_resume_rejects_another_image_side_or_validation_set(images, patch_run):
    run_directory = patch_run / "run"
    with pytest.raises(UserError, match="different image_side"):
        sizes = {**SIZES, "image_side": 32}
        train_captioner("patch-transformer", images, run_directory, resume=True, **ONE_EPOCH, **sizes)
    with pytest.raises(UserError, match="different validation_data"):
        other_images = images._replace(validation=images.train[:2])
        train_captioner("patch-transformer", other_images, run_directory, resume=True, **ONE_EPOCH, **SIZES)


@pytest.mark.slow
@pytest.mark.parametrize("self_critical", [False, True])
def test_fine_tuning_keeps_the_initial_weights_if_they_score_best(
    images, patch_run, tmp_path, monkeypatch, self_critical
):
    scores = iter([50.0, 40.0])
    monkeypatch.setattr("keras_align.training.tasks.captioner.cider", lambda *_: SimpleNamespace(score=next(scores)))
    splits = images._replace(validation=images.train[:2])
    model = train_captioner(
        None, splits, tmp_path, init_from=patch_run / "run", self_critical=self_critical, **ONE_EPOCH
    )
    np.testing.assert_equal(model.get_weights(), ka.training.load_run(patch_run / "run").get_weights())
    assert [entry["cider-d"] for entry in RunDirectory(tmp_path).read_manifest().result.validations] == [50, 40]


REGION_FEATURES = SimpleNamespace(class_names=["square"], feature_width=4)
CLASSIFIER = object()


@pytest.mark.parametrize(
    ("architecture", "arguments", "message"),
    [
        ("gcn-lstm", {"regions": REGION_FEATURES, "relations": CLASSIFIER, "graph": "spatial"}, "omit `relations`"),
        ("hip", {"regions": REGION_FEATURES, "relations": CLASSIFIER, "graph": "spatial"}, "omit `relations`"),
        ("up-down", {"regions": REGION_FEATURES, "relations": CLASSIFIER}, "omit `relations`"),
        ("up-down", {"regions": REGION_FEATURES, "image_side": 64}, "omit `image_side`"),
        ("up-down", {"regions": REGION_FEATURES, "backbone": "ResNet50"}, "omit `backbone`"),
        ("up-down", {"regions": REGION_FEATURES, "feature_width": 9}, "`feature_width` is derived"),
        ("show-tell", {"regions": REGION_FEATURES}, "omit `regions`"),
        ("show-tell", {"grid": (2, 2, 4)}, "`grid` is derived"),
        (None, {"init_from": "parent", "vocabulary_size": 3000}, "omit `vocabulary_size`"),
        (None, {"init_from": "parent", "image_side": 64}, "omit `image_side`"),
    ],
)
def test_inapplicable_argument_raises(images, tmp_path, architecture, arguments, message):
    with pytest.raises(UserError, match=message):
        train_captioner(architecture, images, tmp_path, **arguments)
