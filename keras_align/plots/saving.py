"""Saving figures, and recognizing the files that this package saved."""

from pathlib import Path

from matplotlib.figure import Figure

from keras_align.files import atomic_write
from keras_align.types import FilePath

_CREATOR = "keras-align plot"
_CREATOR_KEYS = {".png": "Software", ".svg": "Creator", ".pdf": "Creator"}


def save_figure(figure: Figure, path: FilePath) -> None:
    """Writes `figure` atomically, in the format of the suffix of `path`."""
    creator_key = _CREATOR_KEYS.get(Path(path).suffix.lower())
    metadata = {creator_key: _CREATOR} if creator_key else None
    with atomic_write(Path(path)) as temporary_path:
        figure.savefig(temporary_path, dpi=110, bbox_inches="tight", metadata=metadata)


def is_saved_plot(path: Path) -> bool:
    """Returns whether `save_figure` wrote the PNG, SVG or PDF file at `path`."""
    return _CREATOR.encode() in path.read_bytes()
