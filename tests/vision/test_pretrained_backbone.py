import shutil

import numpy as np
import pytest

import keras_align as ka

pytestmark = pytest.mark.vision


@pytest.mark.parametrize("is_local", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_vision_transformer_gets_its_published_preprocessing_and_returns_a_grid(is_local, tmp_path):
    from huggingface_hub import hf_hub_download

    repository = "facebook/dinov2-small"
    for file_name in ("config.json", "preprocessor_config.json", "model.safetensors"):
        shutil.copyfile(hf_hub_download(repository, file_name), tmp_path / file_name)
    backbone = ka.vision.load_backbone(tmp_path if is_local else f"hf://{repository}", image_side=28)
    white = backbone.get_layer("preprocess")(np.full((1, 1, 1, 3), 255, "float32"))
    np.testing.assert_allclose(white[0, 0, 0], (1 - np.array([0.485, 0.456, 0.406])) / [0.229, 0.224, 0.225], atol=1e-5)
    assert backbone.output.shape == (None, 2, 2, 384)


def test_default_backbone_equals_the_preset_and_uses_only_stock_layers():
    import keras_hub

    pixels = np.random.default_rng(0).integers(0, 256, (1, 224, 224, 3), np.uint8)
    converter = keras_hub.layers.ImageConverter.from_preset(ka.vision.DEFAULT_BACKBONE)
    expected = keras_hub.models.Backbone.from_preset(ka.vision.DEFAULT_BACKBONE)(converter(pixels.astype("float32")))
    backbone = ka.vision.load_backbone()
    np.testing.assert_allclose(backbone(pixels), expected, atol=1e-3)
    assert not backbone.trainable_weights
    assert "keras_hub" not in backbone.to_json()
