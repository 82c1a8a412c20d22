"""One SavedModel of each kind, exported once per test process."""

import keras
import pytest

import keras_align as ka
from support.served_models import ExportedVersion, get_captioner, get_translator


@pytest.fixture(scope="session")
def text_export(tmp_path_factory):
    return ExportedVersion(get_translator(split_sentences=True), tmp_path_factory.mktemp("text"))


@pytest.fixture(scope="session")
def static_export(tmp_path_factory):
    return ExportedVersion(get_translator(), tmp_path_factory.mktemp("static"), static_shape=(4, 12))


@pytest.fixture(scope="session")
def ids_only_export(tmp_path_factory):
    return ExportedVersion(get_translator(), tmp_path_factory.mktemp("ids_only"), ids_only=True)


@pytest.fixture(scope="session")
def image_export(tmp_path_factory):
    return ExportedVersion(get_captioner(), tmp_path_factory.mktemp("image"))


@pytest.fixture(scope="session")
def forward_export(tmp_path_factory):
    x = keras.Input((None, 4), name="x")
    model = keras.Model(x, {"y": ka.layers.TransformerEncoderBlock(2, 8, dropout=0.3)(x)})
    return ExportedVersion(model, tmp_path_factory.mktemp("forward"))
