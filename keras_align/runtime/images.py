"""Decoding image files into the pixels that a captioner takes. Pillow is imported only when it is needed."""

import contextlib
import os
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from .errors import UserError

MAX_PIXELS = 100_000_000
_IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")  # not all of Pillow's: EPS would run a program
_ORIENTATION_TAG = 0x0112
_TIFF_WIDTH_TAG = 256
_TIFF_HEIGHT_TAG = 257
_TRANSPOSE_METHODS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}


@contextlib.contextmanager
def open_image(path: str | os.PathLike[str]) -> Iterator[Any]:
    """Opens a Pillow image without decoding it. A read error in the block becomes a `UserError` that names `path`."""
    from PIL import Image

    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=_IMAGE_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise UserError(f"{path} has more than {MAX_PIXELS:,} pixels; scale it down.") from None
    except Image.UnidentifiedImageError:
        raise UserError(f"{path} is not an image in any of these formats: {', '.join(_IMAGE_FORMATS)}.") from None
    except (OSError, SyntaxError, ValueError) as error:  # Pillow raises all three for damaged files
        raise UserError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}") from None


def read_image(path: str | os.PathLike[str]) -> Any:
    """Decodes an image file as an image viewer displays it.

    Args:
        path: A JPEG, PNG, WebP, GIF, BMP or TIFF file.

    Returns:
        An RGB Pillow image with its EXIF orientation applied, composited over white if it has transparency.
    """
    from PIL import Image

    with open_image(path) as stored_image:
        # `ImageOps.exif_transpose` also rewrites the EXIF data, and fails on a tag of the wrong type.
        stored_image.load()  # for a TIFF, this applies the orientation and removes its tag
        method = _TRANSPOSE_METHODS.get(stored_image.getexif().get(_ORIENTATION_TAG))
        image = stored_image.transpose(Image.Transpose[method]) if method else stored_image
        if image.mode.startswith("I;16"):  # `convert` would clip 16-bit values to 255
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        elif image.mode in ("I", "F"):
            raise UserError("it has 32 bits per pixel, whose range is undefined; save it with 8 or 16.")
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")


def read_image_size(path: str | os.PathLike[str]) -> tuple[int, int]:
    """Returns the width and height of `read_image(path)`, from the file's header."""
    with open_image(path) as image:
        size = image.size
        if image.format == "TIFF":  # Pillow swaps the `size` of a rotated TIFF itself
            size = (image.tag_v2[_TIFF_WIDTH_TAG], image.tag_v2[_TIFF_HEIGHT_TAG])
        width, height = size
        is_transposed = image.getexif().get(_ORIENTATION_TAG) in (5, 6, 7, 8)
        return (height, width) if is_transposed else (width, height)


def resize_to_pixels(image: Any, side: int) -> np.ndarray:
    """Resizes a Pillow `image` to uint8 (side, side, 3), without cropping or keeping its aspect ratio."""
    from PIL import Image

    return np.asarray(image.resize((side, side), Image.Resampling.BILINEAR))
