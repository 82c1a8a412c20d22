"""Resized images for a model without a backbone, stored only for the lifetime of the process."""

import hashlib
import os
import tempfile
import weakref
from collections.abc import Iterable, Sequence

import numpy as np
from tqdm import tqdm

from keras_align.errors import UserError
from keras_align.runtime.images import read_image, resize_to_pixels
from keras_align.types import FilePath
from keras_align.vision.cache import describe_unreadable_images, hash_image_file


class PixelCache:
    """`FeatureCache`'s `prepare` and `read` for pixels.

    Pixels are copies of the user's photos, so they go to a temporary file without a name, which the operating system
    deletes even if the process is killed.

    Args:
        side: The height and width that images are resized to.

    Attributes:
        fingerprint: Identifies the preprocessing. It is part of the data digest that a run records.
    """

    def __init__(self, side: int) -> None:
        self.side = side
        self.fingerprint = f"{hashlib.sha256(str(side).encode()).hexdigest()[:16]}-0"
        self._offsets: dict[str, int] = {}
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._finalizer = weakref.finalize(self, self._file.close)

    def prepare(self, paths: Iterable[FilePath], verbose: bool = False) -> list[str]:
        """Resizes and stores the images that are not stored yet.

        Args:
            paths: The image files. A `UserError` names the unreadable ones.
            verbose: Whether to draw a progress bar if stderr is a terminal.

        Returns:
            The key of each image, for `read`.
        """
        paths = list(paths)
        keys = [hash_image_file(path) for path in paths]
        uncached_paths = {key: path for key, path in zip(keys, paths, strict=True) if key not in self._offsets}
        for key, path in tqdm(uncached_paths.items(), "Resizing", unit=" images", disable=None if verbose else True):
            try:
                pixels = resize_to_pixels(read_image(path), self.side)
            except UserError:
                unstored_paths = (path for key, path in uncached_paths.items() if key not in self._offsets)
                raise UserError(describe_unreadable_images(unstored_paths)) from None
            self._offsets[key] = self._file.seek(0, os.SEEK_END)
            self._file.write(pixels.tobytes())
        return keys

    def read(self, keys: Sequence[str]) -> np.ndarray:
        """Returns the uint8 pixels (B, side, side, 3) of the images with these keys."""
        batch = np.empty((len(keys), self.side, self.side, 3), np.uint8)
        for pixels, key in zip(batch, keys, strict=True):
            self._file.seek(self._offsets[key])
            pixels[:] = np.frombuffer(self._file.read(pixels.nbytes), np.uint8).reshape(pixels.shape)
        return batch

    def close(self) -> None:
        """Deletes the stored pixels."""
        self._finalizer()
