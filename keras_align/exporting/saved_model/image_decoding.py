"""Decodes and resizes image files inside a graph, with the arithmetic that Pillow uses in `runtime/images.py`."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_align.exporting.saved_model.image_orientation import (
    JPEG_MAGIC,
    PNG_MAGIC,
    apply_orientation,
    read_orientation,
)
from keras_align.runtime.images import MAX_PIXELS
from keras_align.types import Tensor

MAX_SIDE = 65_535  # JPEG's own limit; it bounds the memory between the two passes of a resize
_HEADER_BYTES = 32
_PNG_COLOR_TYPE_OFFSET = 25
_FIXED_POINT_BITS = 22  # of Pillow's resampling weights


class DecodedImages(NamedTuple):
    """The result of `decode_images`.

    Attributes:
        pixels: uint8 (B, height, width, 3), all zeros for a file that is unreadable or too large.
        is_readable: bool (B,), false for a file without a known header or whose decoding fails.
        is_within_limit: bool (B,), false for a file whose header exceeds `MAX_PIXELS` or `MAX_SIDE`.
    """

    pixels: Tensor
    is_readable: Tensor
    is_within_limit: Tensor


def decode_images(files: Tensor, height: int, width: int) -> DecodedImages:
    """Decodes each file to upright RGB pixels of one size. An invalid file does not affect the others.

    Args:
        files: Encoded images, string (B,).
        height: The output height in pixels.
        width: The output width in pixels.

    Returns:
        The pixels and the validity of each file.
    """
    sizes, has_header = _map_ignoring_errors(_read_header_size, files, tf.zeros([2], tf.int64))
    is_within_limit = tf.reduce_all(sizes <= MAX_SIDE, axis=1) & (tf.reduce_prod(sizes, axis=1) <= MAX_PIXELS)

    def read_pixels(file: Tensor) -> Tensor:
        upright = apply_orientation(_decode_rgb(file), read_orientation(file))
        return tf.ensure_shape(_resize_image(upright, height, width), [height, width, 3])

    accepted_files = tf.where(has_header & is_within_limit, files, "")
    pixels, is_decoded = _map_ignoring_errors(read_pixels, accepted_files, tf.zeros([height, width, 3], tf.uint8))
    return DecodedImages(pixels, is_decoded | ~is_within_limit, is_within_limit)


def _map_ignoring_errors(function: Callable[[Tensor], Tensor], files: Tensor, default: Tensor) -> tuple[Tensor, Tensor]:
    """Returns `function` of each file, with `default` where it raises, and whether each call succeeded.

    Only a dataset can catch an error inside a graph.
    """

    @tf.autograph.experimental.do_not_convert
    def map_file(row_number: Tensor, file: Tensor) -> tuple[Tensor, Tensor]:
        return row_number, function(file)

    file_count = tf.size(files, tf.int64)
    numbered_files = tf.data.Dataset.from_tensor_slices((tf.range(1, file_count + 1), files))
    default_result = tf.data.Dataset.from_tensors((tf.constant(0, tf.int64), default))
    results = default_result.concatenate(numbered_files.map(map_file).ignore_errors())
    row_numbers, values = results.batch(file_count + 1).get_single_element()
    value_indices = tf.math.unsorted_segment_sum(tf.range(tf.size(row_numbers)), row_numbers, file_count + 1)[1:]
    return tf.gather(values, value_indices), value_indices > 0


def _has_magic(file: Tensor, magic: bytes, offset: int = 0) -> Tensor:
    return tf.equal(tf.strings.substr(file, offset, len(magic)), magic)


def _read_header_size(file: Tensor) -> Tensor:
    """Returns the two side lengths that the header declares, without decoding. Raises for an unknown header."""
    header = tf.cast(tf.io.decode_raw(file, tf.uint8, fixed_length=_HEADER_BYTES), tf.int64)

    def read_pair(offset: int, byte_count: int, is_big_endian: bool = False) -> Tensor:
        digits = tf.reshape(header[offset : offset + 2 * byte_count], [2, byte_count])
        byte_weights = 256 ** np.arange(byte_count)
        return tf.reduce_sum(digits * (byte_weights[::-1] if is_big_endian else byte_weights), axis=1)

    # TensorFlow misreads a BMP of other than 24 bits per pixel. A top-down BMP has a negative height.
    is_supported_bmp = _has_magic(file, b"BM") & tf.equal(header[28], 24)
    bmp_size = read_pair(18, 4)
    packed_webp_size = read_pair(21, 4)[0]
    formats = [
        (_has_magic(file, PNG_MAGIC), read_pair(16, 4, is_big_endian=True)),
        (_has_magic(file, b"GIF8"), read_pair(6, 2)),
        (is_supported_bmp, tf.minimum(bmp_size, 2**32 - bmp_size)),
        (_has_magic(file, b"WEBPVP8X", 8), read_pair(24, 3) + 1),
        (_has_magic(file, b"WEBPVP8L", 8), tf.stack([packed_webp_size, packed_webp_size // 2**14]) % 2**14 + 1),
        (_has_magic(file, b"WEBPVP8 ", 8), read_pair(26, 2) % 2**14),
    ]
    is_format = tf.stack([is_match for is_match, _ in formats])
    sizes = tf.stack([size for _, size in formats])
    return tf.cond(
        tf.reduce_any(is_format),
        lambda: tf.boolean_mask(sizes, is_format)[0],
        lambda: tf.io.extract_jpeg_shape(file, tf.int64)[:2],
    )


def _decode_rgb(file: Tensor) -> Tensor:
    """Returns RGB pixels (height, width, 3), with transparency composited over white."""

    def decode_png() -> Tensor:
        # If an alpha channel is requested from a file of under 8 bits that has none, TensorFlow fills it with
        # nearly transparent values.
        color_type = tf.io.decode_raw(file, tf.uint8, fixed_length=_HEADER_BYTES)[_PNG_COLOR_TYPE_OFFSET]
        has_transparency_chunk = tf.size(tf.strings.split(file, "tRNS", maxsplit=1)) > 1
        has_alpha = (color_type >= 4) | has_transparency_chunk
        return tf.cond(has_alpha, lambda: tf.io.decode_png(file, 4), lambda: tf.io.decode_png(file, 3))

    def decode_non_jpeg() -> Tensor:
        is_png = _has_magic(file, PNG_MAGIC)
        return tf.cond(is_png, decode_png, lambda: tf.io.decode_image(file, expand_animations=False))

    is_jpeg = _has_magic(file, JPEG_MAGIC)
    pixels = tf.cond(is_jpeg, lambda: tf.io.decode_jpeg(file, 3, dct_method="INTEGER_ACCURATE"), decode_non_jpeg)
    return tf.cond(tf.shape(pixels)[2] == 4, lambda: _composite_over_white(pixels), lambda: pixels)


def _composite_over_white(pixels: Tensor) -> Tensor:
    inverted_color = tf.cast(255 - pixels[..., :3], tf.uint16)
    alpha = tf.cast(pixels[..., 3:], tf.uint16)
    return 255 - tf.cast((inverted_color * alpha + 127) // 255, tf.uint8)


def _resize_image(pixels: Tensor, height: int, width: int) -> Tensor:
    """The order of the two passes affects rounding. Pillow 13 resamples a tall image vertically first."""
    is_tall = tf.shape(pixels)[0] - height > 2 * tf.maximum(tf.shape(pixels)[1] - width, 0)
    pixels = tf.cond(is_tall, lambda: tf.transpose(pixels, [1, 0, 2]), lambda: pixels)
    pixels = _resample_axis(pixels, tf.where(is_tall, height, width), axis=1)
    pixels = _resample_axis(pixels, tf.where(is_tall, width, height), axis=0)
    return tf.cond(is_tall, lambda: tf.transpose(pixels, [1, 0, 2]), lambda: pixels)


def _resample_axis(pixels: Tensor, output_size: Tensor, axis: int) -> Tensor:
    """One pass of an antialiased bilinear resize: a triangle filter of radius `scale`, rounded to 8 bits."""
    input_size = tf.shape(pixels)[axis]
    scale = input_size / output_size
    radius = tf.maximum(scale, 1.0)
    centers = (tf.cast(tf.range(output_size), tf.float64) + 0.5) * scale
    taps = tf.expand_dims(tf.range(2 * tf.math.ceil(radius) + 1), 1)
    positions = tf.maximum(tf.floor(centers - radius + 0.5), 0.0) + taps
    weights = tf.maximum(1.0 - tf.abs(positions - centers + 0.5) / radius, 0.0)
    weights = tf.where(positions < tf.cast(input_size, tf.float64), weights, tf.zeros_like(weights))
    weights = tf.cast(weights / tf.reduce_sum(weights, axis=0) * 2**_FIXED_POINT_BITS + 0.5, tf.int32)
    indices = tf.minimum(tf.cast(positions, tf.int32), input_size - 1)

    def compute_tap_term(tap: Tensor) -> Tensor:
        tap_weights = tf.reshape(weights[tap], [-1] + [1] * (2 - axis))
        return tf.cast(tf.gather(pixels, indices[tap], axis=axis), tf.int32) * tap_weights

    # Accumulates one tap at a time, so that the full-size image is never held in int32.
    _, weighted_sum = tf.while_loop(
        lambda tap, weighted_sum: tap < tf.size(taps),
        lambda tap, weighted_sum: (tap + 1, weighted_sum + compute_tap_term(tap)),
        (1, compute_tap_term(0) + 2 ** (_FIXED_POINT_BITS - 1)),
        parallel_iterations=1,
    )
    return tf.cast(tf.minimum(tf.bitwise.right_shift(weighted_sum, _FIXED_POINT_BITS), 255), tf.uint8)
