import struct

import numpy as np
import pytest
from PIL import Image, ImageOps

from keras_align.data import RegionInputs
from keras_align.errors import UserError
from keras_align.runtime.images import read_image
from support.region_files import build_record

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 6, 3), dtype=np.uint8)
ORIENTATION_TAG = 0x0112


@pytest.fixture
def compute_inputs(open_regions):
    def compute(path, category_ids=(18,), class_names=("18",)):
        file = open_regions([build_record(path.name, category_id=category_id) for category_id in category_ids])
        return RegionInputs(file, ["boxes"], {"class_names": class_names})(path)

    return compute


@pytest.mark.parametrize("suffix", ["tiff", "png"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_image_size_is_that_of_the_upright_image(compute_inputs, tmp_path, suffix, orientation):
    path = tmp_path / f"photo.{suffix}"
    image = Image.fromarray(PIXELS)
    image.getexif()[ORIENTATION_TAG] = orientation
    expected = ImageOps.exif_transpose(image)
    image.save(path, exif=image.getexif())
    np.testing.assert_array_equal(read_image(path), expected)
    assert tuple(compute_inputs(path)["image_size"]) == expected.size == ((4, 6) if orientation > 4 else (6, 4))


def test_jpeg_with_a_textual_resolution_tag_is_read_upright(compute_inputs, tmp_path):
    orientation = struct.pack("<HHII", ORIENTATION_TAG, 3, 1, 6)
    x_resolution = struct.pack("<HHI4s", 0x011A, 2, 3, b"72")  # type 2 is ASCII
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + orientation + x_resolution + bytes(4)
    Image.fromarray(PIXELS).save(tmp_path / "photo.jpg", exif=exif)
    assert read_image(tmp_path / "photo.jpg").size == (4, 6)
    assert compute_inputs(tmp_path / "photo.jpg")["image_size"].tolist() == [4, 6]


@pytest.mark.parametrize(
    ("category_ids", "class_names", "expected_classes"),
    [
        pytest.param([16, 15], ["0", "15", "16"], [3, 2], id="model trained on ids from 0"),
        pytest.param([18, 17, 85], ["cat", "dog"], [2, 1, 0], id="model trained on names"),
        pytest.param([18, 12], ["12", "dog"], [2, 1], id="model trained on ids and names"),
    ],
)
def test_unnamed_ids_map_to_the_models_classes(compute_inputs, tmp_path, category_ids, class_names, expected_classes):
    Image.fromarray(PIXELS).save(tmp_path / "photo.png")
    assert compute_inputs(tmp_path / "photo.png", category_ids, class_names)["classes"].tolist() == expected_classes


@pytest.mark.parametrize("category_ids", [[0, 16], [16, 26], [15, 16]])
def test_contiguous_ids_raise_for_a_model_with_named_classes(compute_inputs, tmp_path, category_ids):
    with pytest.raises(UserError, match="category_name"):
        compute_inputs(tmp_path / "photo.png", category_ids, ["dog"])
