import struct

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from PIL import PngImagePlugin

from keras_align.exporting.saved_model.image_decoding import decode_images
from support.served_models import IMAGE_SIDE, decode_with_pillow, make_image_file

pytestmark = [pytest.mark.integration, pytest.mark.xdist_group("saved_model")]

ENCODINGS = [
    *(("JPEG", mode, {}) for mode in ("RGB", "L", "CMYK")),
    ("JPEG", "RGB", {"progressive": True}),
    *(("PNG", mode, {}) for mode in ("RGB", "RGBA", "L", "LA", "P", "1", "I;16")),
    ("PNG", "P", {"bits": 4}),
    ("PNG", "P", {"bits": 2, "transparency": 1}),
    ("PNG", "L", {"transparency": 100}),
    *(("WEBP", mode, {"lossless": lossless}) for mode in ("RGB", "RGBA") for lossless in (False, True)),
    ("GIF", "P", {}),
    ("BMP", "RGB", {}),
]
FORMATS_WITH_METADATA = ["JPEG", "PNG", "WEBP"]


@tf.function(input_signature=[tf.TensorSpec([None], tf.string)], autograph=False)
def decode_files(files):
    return decode_images(files, IMAGE_SIDE, IMAGE_SIDE)


def assert_pixels_match_pillow(files, directory):
    np.testing.assert_array_equal(decode_files(files).pixels, [decode_with_pillow(file, directory) for file in files])


def make_exif(orientation, byte_order="<", ifd_offset=8):
    """Returns an EXIF block in which the orientation follows the image width."""
    header = (b"II" if byte_order == "<" else b"MM") + struct.pack(f"{byte_order}HI", 42, ifd_offset)
    entries = [
        struct.pack(f"{byte_order}HHIHxx", tag, 3, 1, value) for tag, value in ((0x100, 6), (0x112, orientation))
    ]
    return b"Exif\0\0" + header + struct.pack(f"{byte_order}H", len(entries)) + b"".join(entries) + bytes(4)


def overwrite_header(file, offset, layout, *sizes):
    header = struct.pack(layout, *sizes)
    return file[:offset] + header + file[offset + len(header) :]


@pytest.mark.parametrize(("image_format", "mode", "options"), ENCODINGS, ids=str)
def test_pixels_match_pillow_and_a_truncated_file_is_unreadable(image_format, mode, options, tmp_path):
    sizes = [(IMAGE_SIDE, IMAGE_SIDE), (5, 7), (133, 71)]
    files = [make_image_file(image_format, mode, size, **options) for size in sizes]
    truncated_file = files[-1][: len(files[-1]) * 3 // 4]
    images = decode_files([truncated_file, *files])
    assert images.is_readable.numpy().tolist() == [False, True, True, True]
    np.testing.assert_array_equal(images.pixels[1:], [decode_with_pillow(file, tmp_path) for file in files])


@given(size=st.tuples(st.integers(3, 300), st.integers(1, 300)))
def test_resizing_matches_pillow_for_any_size(size, tmp_path):
    assert_pixels_match_pillow([make_image_file(size=size)], tmp_path)


@pytest.mark.parametrize("byte_order", "<>")
@pytest.mark.parametrize("image_format", FORMATS_WITH_METADATA)
def test_every_exif_orientation_matches_pillow(image_format, byte_order, tmp_path):
    files = [make_image_file(image_format, exif=make_exif(orientation, byte_order)) for orientation in range(10)]
    assert len({decode_with_pillow(file, tmp_path).tobytes() for file in files}) == 8
    assert_pixels_match_pillow(files, tmp_path)


@pytest.mark.parametrize("image_format", FORMATS_WITH_METADATA)
def test_xmp_orientation_applies_only_without_an_exif_orientation(image_format, tmp_path):
    xmp = '<rdf:Description tiff:Orientation="6"/>'
    png_info = PngImagePlugin.PngInfo()
    png_info.add_itxt("XML:com.adobe.xmp", xmp)
    options = {"pnginfo": png_info} if image_format == "PNG" else {"xmp": xmp.encode()}
    files = [make_image_file(image_format, **options), make_image_file(image_format, exif=make_exif(1), **options)]
    assert len({decode_with_pillow(file, tmp_path).tobytes() for file in files}) == 2
    assert_pixels_match_pillow(files, tmp_path)


def test_exif_is_found_only_in_its_own_jpeg_segment(tmp_path):
    rotated_file = make_image_file("JPEG", exif=make_exif(6))
    with_fill_bytes = rotated_file.replace(b"\xff\xe1", b"\xff\xff\xff\xe1", 1)
    with_embedded_jpeg = make_image_file("JPEG", comment=rotated_file[:200])
    assert_pixels_match_pillow([with_fill_bytes, with_embedded_jpeg], tmp_path)


def test_malformed_exif_leaves_the_image_as_stored():
    exif_blocks = [b"", b"Exif\0\0", b"Exif\0\0garbage", make_exif(6)[:20], make_exif(6, ifd_offset=2**32 - 1)]
    images = decode_files([make_image_file("JPEG", exif=exif) for exif in exif_blocks])
    assert images.is_readable.numpy().all()
    assert (images.pixels.numpy() == images.pixels[0].numpy()).all()


def test_oversized_image_is_rejected_from_its_header():
    jpeg = make_image_file("JPEG")
    files = [
        overwrite_header(jpeg, jpeg.index(b"\xff\xc0") + 5, ">HH", 10_001, 10_000),
        overwrite_header(make_image_file("PNG"), 16, ">II", 10_001, 10_000),
        overwrite_header(make_image_file("PNG"), 16, ">II", 1, 70_000),
        overwrite_header(make_image_file("PNG"), 16, ">II", 2**32 - 1, 2**32 - 1),
        overwrite_header(make_image_file("GIF"), 6, "<HH", 10_001, 10_000),
        overwrite_header(make_image_file("BMP"), 18, "<ii", 10_001, -10_000),
        overwrite_header(make_image_file("WEBP"), 26, "<HH", 10_001, 10_000),
        overwrite_header(make_image_file("WEBP", lossless=True), 21, "<I", 10_000 + (10_000 << 14)),
        overwrite_header(make_image_file("WEBP", "RGBA"), 24, "<HxH", 10_000, 10_000),
    ]
    assert decode_files([*files, jpeg]).is_within_limit.numpy().tolist() == [False] * len(files) + [True]


def test_files_that_tensorflow_would_misread_are_unreadable():
    unsupported_images = [make_image_file("TIFF"), make_image_file("BMP", "P"), make_image_file("BMP", "RGBA")]
    assert not decode_files([b"", b"BM", b"not an image at all", *unsupported_images]).is_readable.numpy().any()
