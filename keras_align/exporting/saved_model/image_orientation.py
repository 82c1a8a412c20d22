"""Reads and applies an image file's orientation inside a graph, as `PIL.ImageOps.exif_transpose` does.

Every read is clipped to the file, so malformed metadata means "upright" and never raises.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_align.types import Tensor

JPEG_MAGIC = b"\xff\xd8\xff"
PNG_MAGIC = b"\x89PNG"

_EXIF_PREFIX = b"Exif\0\0"
_JPEG_XMP_PREFIX = b"http://ns.adobe.com/xap/1.0/\0"
_JPEG_APP1_MARKER = 0xE1
_JPEG_START_OF_SCAN_MARKER = 0xDA
_IFD_ENTRY_BYTES = 12
_ORIENTATION_TAG = 0x0112
_TIFF_SHORT = 3
_TIFF_LONG = 4
_XMP_ORIENTATION = r'(?s)^.*?tiff:Orientation(?:="|>)([0-9]).*$'
_NO_ORIENTATION = -1
_MAX_CHUNK_COUNT = 2**15  # bounds the time spent on a file of fill bytes or empty chunks

# For each orientation value from 0 to 9: whether to transpose, then to flip vertically, and to flip horizontally.
_TRANSFORMS = np.array([[value in (5, 6, 7, 8), value in (3, 4, 7, 8), value in (2, 3, 6, 7)] for value in range(10)])


class _Chunk(NamedTuple):
    """A JPEG segment, or a PNG or WebP chunk."""

    is_exif: Tensor
    is_xmp: Tensor
    payload_start: Tensor
    payload_end: Tensor
    next_offset: Tensor


def read_orientation(file: Tensor) -> Tensor:
    """Reads the orientation of a JPEG, PNG or WebP file from its EXIF block, or else from its XMP packet.

    Args:
        file: The encoded image, a scalar string.

    Returns:
        An int64 scalar: the EXIF orientation from 1 to 8, or another value if the file has none.
    """
    data = tf.io.decode_raw(file, tf.uint8)
    containers = [
        (_matches_bytes(data, 0, JPEG_MAGIC), lambda: _find_metadata(data, _read_jpeg_segment, first_offset=2)),
        (_matches_bytes(data, 0, PNG_MAGIC), lambda: _find_metadata(data, _read_png_chunk, first_offset=8)),
        (_matches_bytes(data, 8, b"WEBPVP8X"), lambda: _find_metadata(data, _read_webp_chunk, first_offset=12)),
    ]
    exif_range, xmp_range = tf.case(containers, default=lambda: [tf.zeros([2], tf.int64)] * 2)
    exif_orientation = _parse_exif_orientation(data[exif_range[0] : exif_range[1]])
    xmp_orientation = _parse_xmp_orientation(tf.strings.substr(file, xmp_range[0], xmp_range[1] - xmp_range[0]))
    return tf.where(exif_orientation == _NO_ORIENTATION, xmp_orientation, exif_orientation)


def apply_orientation(pixels: Tensor, orientation: Tensor) -> Tensor:
    """Transposes and flips an image so that it is upright.

    Args:
        pixels: The stored pixels, (height, width, C).
        orientation: The result of `read_orientation`.

    Returns:
        The upright pixels. Orientations 5 to 8 swap the height and the width.
    """
    transform = tf.gather(_TRANSFORMS, tf.clip_by_value(orientation, 0, len(_TRANSFORMS) - 1))
    transposed = tf.transpose(pixels, tf.where(transform[0], [1, 0, 2], [0, 1, 2]))
    upright = tf.reverse(transposed, tf.where(transform[1:])[:, 0])
    return tf.ensure_shape(upright, [None, None, None])


def _find_metadata(data: Tensor, read_chunk: Callable[[Tensor, Tensor], _Chunk], first_offset: int) -> list[Tensor]:
    """Returns the (start, end) byte ranges of the first EXIF block and the last XMP packet; empty if absent."""
    file_size = tf.size(data, tf.int64)

    def visit_chunk(offset: Tensor, exif_range: Tensor, xmp_range: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        chunk = read_chunk(data, offset)
        payload_end = tf.maximum(chunk.payload_start, chunk.payload_end)
        payload_range = tf.minimum(tf.stack([chunk.payload_start, payload_end]), file_size)
        exif_range = tf.where(chunk.is_exif & (exif_range[1] == 0), payload_range, exif_range)
        xmp_range = tf.where(chunk.is_xmp, payload_range, xmp_range)
        return chunk.next_offset, exif_range, xmp_range

    empty_range = tf.zeros([2], tf.int64)
    initial_state = (tf.constant(first_offset, tf.int64), empty_range, empty_range)
    _, *ranges = tf.while_loop(
        lambda offset, *_: offset < file_size, visit_chunk, initial_state, maximum_iterations=_MAX_CHUNK_COUNT
    )
    return ranges


def _read_jpeg_segment(data: Tensor, offset: Tensor) -> _Chunk:
    prefix, marker, high_byte, low_byte = tf.unstack(_read_bytes(data, offset, 4))
    payload_start = offset + 4
    payload_end = offset + 2 + 256 * high_byte + low_byte
    # Fill bytes may precede a marker, and the markers outside 0xC0-0xFE and from 0xD0 to 0xD9 have no payload.
    has_payload = (prefix == 0xFF) & (marker >= 0xC0) & (marker < 0xFF) & ((marker < 0xD0) | (marker > 0xD9))
    next_offset = tf.where(has_payload, payload_end, offset + 1)
    is_last = has_payload & (marker == _JPEG_START_OF_SCAN_MARKER)
    is_app1 = has_payload & (marker == _JPEG_APP1_MARKER)
    return _Chunk(
        is_exif=is_app1 & _matches_bytes(data, payload_start, _EXIF_PREFIX),
        is_xmp=is_app1 & _matches_bytes(data, payload_start, _JPEG_XMP_PREFIX),
        payload_start=payload_start,
        payload_end=payload_end,
        next_offset=tf.where(is_last, tf.size(data, tf.int64), next_offset),
    )


def _read_png_chunk(data: Tensor, offset: Tensor) -> _Chunk:
    payload_end = offset + 8 + _read_integer(data, offset, 4, is_big_endian=True)
    return _Chunk(
        is_exif=_matches_bytes(data, offset + 4, b"eXIf"),
        is_xmp=_matches_bytes(data, offset + 4, b"iTXtXML:com.adobe.xmp\0"),
        payload_start=offset + 8,
        payload_end=payload_end,
        next_offset=payload_end + 4,  # skips the checksum
    )


def _read_webp_chunk(data: Tensor, offset: Tensor) -> _Chunk:
    payload_end = offset + 8 + _read_integer(data, offset + 4, 4, is_big_endian=False)
    return _Chunk(
        is_exif=_matches_bytes(data, offset, b"EXIF"),
        is_xmp=_matches_bytes(data, offset, b"XMP "),
        payload_start=offset + 8,
        payload_end=payload_end,
        next_offset=payload_end + payload_end % 2,  # chunks start at even offsets
    )


def _parse_exif_orientation(exif: Tensor) -> Tensor:
    """Reads the orientation tag from the first image file directory (IFD) of the TIFF structure in `exif`."""
    # The trailing zeros keep the clipped reads valid when `exif` is empty, or holds only the prefix.
    exif = tf.pad(exif, [[0, len(_EXIF_PREFIX) + 1]])
    tiff = exif[tf.where(_matches_bytes(exif, 0, _EXIF_PREFIX), len(_EXIF_PREFIX), 0) :]
    is_big_endian = _matches_bytes(tiff, 0, b"MM")
    has_header = is_big_endian | _matches_bytes(tiff, 0, b"II")

    ifd_offset = _read_integer(tiff, 4, 4, is_big_endian)
    entry_count = _read_integer(tiff, ifd_offset, 2, is_big_endian)
    entry_offsets = ifd_offset + 2 + _IFD_ENTRY_BYTES * tf.range(entry_count)
    tags = _read_integer(tiff, entry_offsets, 2, is_big_endian)
    value_types = _read_integer(tiff, entry_offsets + 2, 2, is_big_endian)
    short_values = _read_integer(tiff, entry_offsets + 8, 2, is_big_endian)
    long_values = _read_integer(tiff, entry_offsets + 8, 4, is_big_endian)

    is_integer = (value_types == _TIFF_SHORT) | (value_types == _TIFF_LONG)
    is_orientation = has_header & is_integer & (tags == _ORIENTATION_TAG)
    values = tf.boolean_mask(tf.where(value_types == _TIFF_SHORT, short_values, long_values), is_orientation)
    return tf.concat([[_NO_ORIENTATION], values], 0)[-1]


def _parse_xmp_orientation(xmp: Tensor) -> Tensor:
    text = tf.strings.unicode_transcode(xmp, "UTF-8", "UTF-8", errors="replace")
    has_orientation = tf.strings.regex_full_match(text, _XMP_ORIENTATION)
    digit = tf.where(has_orientation, tf.strings.regex_replace(text, _XMP_ORIENTATION, r"\1"), str(_NO_ORIENTATION))
    return tf.strings.to_number(digit, tf.int64)


def _read_bytes(data: Tensor, offsets: Tensor, byte_count: int) -> Tensor:
    """Returns int64 (*offsets.shape, byte_count). Indices beyond `data` repeat its last byte."""
    indices = tf.expand_dims(tf.cast(offsets, tf.int64), -1) + np.arange(byte_count)
    return tf.cast(tf.gather(data, tf.minimum(indices, tf.size(data, tf.int64) - 1)), tf.int64)


def _read_integer(data: Tensor, offsets: Tensor, byte_count: int, is_big_endian: Tensor) -> Tensor:
    byte_weights = 256 ** np.arange(byte_count)
    byte_weights = tf.where(is_big_endian, byte_weights[::-1], byte_weights)
    return tf.reduce_sum(_read_bytes(data, offsets, byte_count) * byte_weights, axis=-1)


def _matches_bytes(data: Tensor, offset: Tensor, expected: bytes) -> Tensor:
    return tf.reduce_all(_read_bytes(data, offset, len(expected)) == list(expected))
