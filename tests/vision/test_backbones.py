import sys

import keras
import numpy as np
import pytest

import keras_align as ka


@pytest.mark.parametrize(
    ("family", "name"), [("vgg16", "VGG16"), ("densenet", "DenseNet121"), ("xception", "Xception")]
)
def test_keras_application_gets_its_preprocessing(family, name, monkeypatch):
    def build_identity_model(include_top, input_shape):
        return keras.Sequential([keras.Input(input_shape), keras.layers.Identity()])

    module = getattr(keras.applications, family)
    monkeypatch.setattr(keras.applications, name, build_identity_model)  # the original downloads its weights
    pixels = np.random.default_rng(0).integers(0, 256, (1, 4, 4, 3), np.uint8)
    expected = module.preprocess_input(pixels.astype("float32"))
    np.testing.assert_allclose(ka.vision.load_backbone(name.lower(), image_side=4)(pixels), expected, atol=1e-3)


@pytest.mark.parametrize(("shape", "grid"), [((12,), (1, 1, 12)), ((6, 2), (2, 2, 2))])
def test_vectors_and_token_sequences_become_grids(shape, grid):
    model = keras.Sequential([keras.Input((2, 2, 3)), keras.layers.Reshape(shape)])
    features = ka.vision.load_backbone(model)(np.arange(12, dtype=np.uint8).reshape(1, 2, 2, 3))
    np.testing.assert_array_equal(features[0], np.arange(12)[-np.prod(grid) :].reshape(grid))


def test_preset_without_keras_hub_names_the_vision_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "keras_hub", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[vision\]"'):
        ka.vision.load_backbone()
