"""A disk cache of a frozen backbone's features."""

import hashlib
import itertools
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

import keras
import numpy as np
from tqdm import tqdm

from keras_align.errors import UserError
from keras_align.files import atomic_write
from keras_align.runtime.images import open_image, read_image, resize_to_pixels
from keras_align.types import FilePath

_BATCH_SIZE = 16
_MAX_LISTED_ERRORS = 5


class FeatureCache:
    """Computes each image's features once, and stores them in one file per image.

    A file's path depends on the image's bytes, the backbone's weights and the backbone's output for a test image, so
    an entry is never stale. A damaged file is recomputed. The directory can be deleted whenever nothing is running.

    Args:
        backbone: A model from `load_backbone`.
        folder: The cache directory. Defaults to `$XDG_CACHE_HOME/keras-align/features`.

    Attributes:
        fingerprint: Identifies the backbone. It is part of the data digest that a run records.
    """

    def __init__(self, backbone: keras.Model, folder: FilePath | None = None) -> None:
        self.backbone = backbone
        self.side = backbone.input_shape[1]
        cache_home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        self.directory = self._find_backbone_directory(Path(folder or cache_home / "keras-align" / "features"))
        self.fingerprint = self.directory.name

    def features(self, paths: Iterable[FilePath]) -> np.ndarray:
        """Returns the features of the images at `paths`. For more than fit in memory, use `prepare` and `read`."""
        return self.read(self.prepare(paths))

    def prepare(self, paths: Iterable[FilePath], verbose: bool = False) -> list[str]:
        """Computes and stores the features that are not cached yet.

        Args:
            paths: The image files. A `UserError` names the unreadable ones.
            verbose: Whether to draw a progress bar if stderr is a terminal.

        Returns:
            The key of each image, for `read`.
        """
        paths = list(paths)
        keys = [hash_image_file(path) for path in paths]
        paths_by_key = dict(zip(keys, paths, strict=True))
        uncached_items = [(key, path) for key, path in paths_by_key.items() if not _is_intact(self._get_path(key))]
        progress = tqdm(
            uncached_items, "Features", unit=" images", disable=None if verbose and uncached_items else True
        )
        remaining_items = iter(progress)
        while batch := list(itertools.islice(remaining_items, _BATCH_SIZE)):
            try:
                pixels = np.stack([resize_to_pixels(read_image(path), self.side) for _, path in batch])
            except UserError:
                unprocessed_paths = (path for _, path in itertools.chain(batch, remaining_items))
                raise UserError(describe_unreadable_images(unprocessed_paths)) from None
            for (key, _), features in zip(batch, self._compute_features(pixels), strict=True):
                _save_array(self._get_path(key), features)
        return keys

    def read(self, keys: Sequence[str]) -> np.ndarray:
        """Returns the features (B, rows, columns, C) of the images with these `keys`, which `prepare` returned."""
        features = np.stack([np.load(self._get_path(key)) for key in keys])
        return features.astype(self.backbone.output.dtype, copy=False)

    def _compute_features(self, pixels: np.ndarray) -> np.ndarray:
        features = np.asarray(self.backbone.predict_on_batch(pixels))
        fits_float16 = features.dtype == np.float32 and 1e-2 < np.abs(features).max() < np.finfo(np.float16).max
        return features.astype(np.float16) if fits_float16 else features

    def _get_path(self, key: str) -> Path:
        return self.directory / f"{key}.npy"

    def _find_backbone_directory(self, parent: Path) -> Path:
        """Different architectures can have equal weights, so their outputs for a test image tell them apart."""
        digest = hashlib.sha256(str(self.side).encode())
        for weight in self.backbone.get_weights():
            digest.update(weight.tobytes())
        test_image = np.random.default_rng(0).integers(0, 256, (1, self.side, self.side, 3), np.uint8)
        output = np.asarray(self.backbone.predict_on_batch(test_image), np.float32)
        tolerance = 1e-4 * np.abs(output).max()
        for index in itertools.count():
            probe_path = parent / f"{digest.hexdigest()[:16]}-{index}" / "probe.npy"
            if not _is_intact(probe_path):
                if probe_path.exists():  # the architecture that computed these features is now unknown
                    for path in probe_path.parent.glob("*.npy"):
                        path.unlink(missing_ok=True)
                _save_array(probe_path, output)
            stored = np.load(probe_path)
            if stored.shape == output.shape and np.allclose(stored, output, rtol=0, atol=tolerance, equal_nan=True):
                break
        return probe_path.parent


def hash_image_file(path: FilePath) -> str:
    """Returns the SHA-256 digest of a file, after checking its image header."""
    with open_image(path), open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def describe_unreadable_images(paths: Iterable[FilePath]) -> str:
    """Decodes all images and returns their errors, so that one run reports every damaged file."""
    messages = []
    for path in paths:
        try:
            read_image(path)
        except UserError as error:
            messages.append(str(error))
    omitted_count = len(messages) - _MAX_LISTED_ERRORS
    suffix = f" {omitted_count} more cannot be read." if omitted_count > 0 else ""
    return " ".join(messages[:_MAX_LISTED_ERRORS]) + suffix


def _is_intact(path: Path) -> bool:
    """Returns whether `path` is a complete .npy file. Memory-mapping checks its size without reading its data."""
    try:
        np.lib.format.open_memmap(path, mode="r")
    except (FileNotFoundError, EOFError, ValueError):
        return False
    return True


def _save_array(path: Path, array: np.ndarray) -> None:
    with atomic_write(path) as temporary_path:
        np.save(temporary_path, array)
