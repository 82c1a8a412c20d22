"""Small gradient images, for tests of image decoding."""

import io

import numpy as np
from PIL import Image

GRADIENT = np.broadcast_to(np.linspace(30, 220, 32).astype(np.uint8)[None, :, None], (24, 32, 3))
COLOR_IMAGE = Image.fromarray(GRADIENT * np.array([1, 1, 0], np.uint8))
GRAY_IMAGE = Image.fromarray(GRADIENT[..., 0])


def encode_image(format_name):
    buffer = io.BytesIO()
    COLOR_IMAGE.save(buffer, format_name)
    return buffer.getvalue()
