import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from keras_align.runtime.images import read_image
from support.sample_images import COLOR_IMAGE, GRADIENT, GRAY_IMAGE, encode_image


def create_rotated_image():
    exif = Image.Exif()
    exif[0x0112] = 6
    return COLOR_IMAGE.rotate(90, expand=True), {"exif": exif, "quality": 95}


@pytest.mark.parametrize(
    ("name", "image", "options", "expected"),
    [
        ("a.JPG", COLOR_IMAGE, {"quality": 95}, COLOR_IMAGE),
        ("a.webp", COLOR_IMAGE, {"lossless": True}, COLOR_IMAGE),
        ("cmyk.jpg", COLOR_IMAGE.convert("CMYK"), {"quality": 95}, COLOR_IMAGE),
        ("rotated.jpg", *create_rotated_image(), COLOR_IMAGE),
        ("palette.png", COLOR_IMAGE.quantize(), {}, COLOR_IMAGE),
        ("gray.png", GRAY_IMAGE, {}, GRAY_IMAGE),
        ("16-bit.png", Image.fromarray(GRADIENT[..., 0].astype(np.uint16) * 257), {}, GRAY_IMAGE),
        ("transparent.png", Image.new("RGBA", (32, 24), (0, 0, 0, 0)), {}, Image.new("RGB", (32, 24), "white")),
    ],
)
def test_images_are_decoded_upright_in_rgb(name, image, options, expected, tmp_path):
    image.save(tmp_path / name, **options)
    np.testing.assert_allclose(np.asarray(read_image(tmp_path / name), int), expected.convert("RGB"), atol=12)


def encode_png_with_header_size(side):
    header = b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)
    return encode_image("PNG")[:12] + header + struct.pack(">I", zlib.crc32(header)) + encode_image("PNG")[33:]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"", "not an image"),
        (encode_image("EPS"), "not an image"),
        (encode_image("JPEG")[:-60], "truncated"),
        (encode_png_with_header_size(11_000), "pixels"),
        (encode_png_with_header_size(100_000), "pixels"),
    ],
    ids=["missing", "empty", "postscript", "truncated", "over_limit", "over_pillow_limit"],
)
def test_invalid_image_raises_with_its_path(content, message, tmp_path):
    if content is not None:
        (tmp_path / "bad.jpg").write_bytes(content)
    with pytest.raises(ValueError, match=f"bad.jpg.*{message}"):
        read_image(tmp_path / "bad.jpg")
