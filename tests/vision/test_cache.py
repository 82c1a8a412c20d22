import keras
import numpy as np
import pytest

import keras_align as ka
from keras_align.runtime.images import read_image, resize_to_pixels
from support.sample_images import COLOR_IMAGE, GRAY_IMAGE, encode_image
from support.toy_photos import build_backbone


def create_cache(model, directory):
    return ka.vision.FeatureCache(ka.vision.load_backbone(model), directory / "cache")


def test_entries_are_never_stale_and_are_computed_once(tmp_path, monkeypatch):
    path = tmp_path / "photo.png"
    model = build_backbone()
    same_weights_model = keras.Sequential([keras.Input((16, 16, 3)), keras.layers.Rescaling(1 / 99), model.layers[1]])
    backbones = [model, model, build_backbone(seed=1), same_weights_model]
    for image, backbone in zip([COLOR_IMAGE, GRAY_IMAGE, GRAY_IMAGE, GRAY_IMAGE], backbones, strict=True):
        image.save(path)
        expected = backbone(resize_to_pixels(read_image(path), 16)[None].astype("float32"))
        np.testing.assert_allclose(create_cache(backbone, tmp_path).features([path]), expected, atol=1e-3)

    cache = create_cache(same_weights_model, tmp_path)
    monkeypatch.setattr(cache, "_compute_features", None)
    np.testing.assert_allclose(cache.features([path]), expected, atol=1e-3)


@pytest.mark.parametrize("kept_bytes", [0, 20, -8])
@pytest.mark.parametrize("is_probe", [False, True])
def test_truncated_cache_file_is_recomputed(tmp_path, kept_bytes, is_probe):
    COLOR_IMAGE.save(tmp_path / "photo.png")
    cache = create_cache(build_backbone(), tmp_path)
    expected = cache.features([tmp_path / "photo.png"])
    (path,) = (path for path in cache.directory.glob("*.npy") if (path.stem == "probe") == is_probe)
    path.write_bytes(path.read_bytes()[:kept_bytes])
    new_cache = create_cache(build_backbone(), tmp_path)
    np.testing.assert_array_equal(new_cache.features([tmp_path / "photo.png"]), expected)
    assert new_cache.fingerprint == cache.fingerprint


def test_one_error_names_every_damaged_image(tmp_path):
    contents = {
        "one.jpg": encode_image("JPEG")[:-60],
        "ok.png": encode_image("PNG"),
        "two.png": encode_image("PNG")[:-40],
    }
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match="one.jpg.*two.png"):
        create_cache(build_backbone(), tmp_path).prepare([tmp_path / name for name in contents])
