"""`Captioner`, with a search that names each image's gray level."""

import pytest
from PIL import Image

from keras_align.errors import InvalidItemsError, UserError
from keras_align.runtime.captioner import Captioner
from support.echo_model import get_tokenizer


def search_gray_level(inputs):
    tokenizer = get_tokenizer()
    captions = [str(image[0, 0, 0]) for image in inputs["image"]]
    return {"ids": tokenizer.pad(tokenizer.encode(captions))[:, None]}


@pytest.fixture
def image_paths(tmp_path):
    paths = [tmp_path / f"{level}.png" for level in range(25)]
    for level, path in enumerate(paths):
        Image.new("L", (8, 8), level).save(path)
    return paths


@pytest.mark.parametrize("batch_size", [1, 8])
def test_corrupt_or_missing_image_is_reported_and_other_images_are_captioned(image_paths, batch_size):
    image_paths[12].write_bytes(image_paths[12].read_bytes()[:45])
    image_paths[24].unlink()
    captioner = Captioner(search_gray_level, get_tokenizer(), ["image"], {"image_side": 4}, batch_size)
    with pytest.raises(InvalidItemsError, match="2 of 25 images") as raised:
        captioner.caption(image_paths)
    assert raised.value.results == ["" if level in (12, 24) else str(level) for level in range(25)]
    assert list(raised.value.errors) == [12, 24]
    assert "12.png" in raised.value.errors[12]


def test_invalid_arguments_raise(image_paths):
    with pytest.raises(UserError, match="image_side"):
        Captioner(search_gray_level, get_tokenizer(), ["image"], {})
    captioner = Captioner(search_gray_level, get_tokenizer(), ["image", "boxes"], {"image_side": 4})
    with pytest.raises(UserError, match="not one path"):
        captioner.caption(image_paths[0])
    with pytest.raises(UserError, match="--regions"):
        captioner.caption(image_paths)
