"""The checkpoint file: a .keras archive with two additional members."""

import dataclasses
import io
import json
import zipfile
from pathlib import Path
from typing import Self

import numpy as np

from keras_align.files import atomic_write
from keras_align.models import Seq2Seq
from keras_align.models.saving import load_model
from keras_align.training import adam  # noqa: F401 (registers the optimizer's class)
from keras_align.training.progress import Progress

_PROGRESS_MEMBER = "progress.json"
_AVERAGE_MEMBER = "average.npz"


@dataclasses.dataclass
class TrainingState:
    """Everything that changes during training. It is saved in one file, so that its parts are always consistent.

    Attributes:
        model: The compiled model, with its optimizer's state.
        progress: The position in the run.
        average_weights: The running mean of the trainable weights; empty before the first snapshot.
    """

    model: Seq2Seq
    progress: Progress = dataclasses.field(default_factory=Progress)
    average_weights: list[np.ndarray] = dataclasses.field(default_factory=list)

    @classmethod
    def load(cls, path: Path) -> Self:
        """Reads the checkpoint at `path`, creating the variables under the current distribution strategy."""
        model = load_model(path, compile=True)
        with zipfile.ZipFile(path) as archive:
            progress = Progress.from_dict(json.loads(archive.read(_PROGRESS_MEMBER)))
            average_arrays = np.load(io.BytesIO(archive.read(_AVERAGE_MEMBER)), allow_pickle=False)
        return cls(model, progress, list(average_arrays.values()))

    def save(self, path: Path) -> None:
        """Replaces the checkpoint at `path` atomically."""
        with atomic_write(path) as temporary_path:
            self.model.save(temporary_path)
            with zipfile.ZipFile(temporary_path, "a") as archive:
                archive.writestr(_PROGRESS_MEMBER, json.dumps(self.progress.to_dict()))
                with archive.open(_AVERAGE_MEMBER, "w", force_zip64=True) as member:
                    np.savez(member, *self.average_weights)
