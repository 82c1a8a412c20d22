"""The files of a run, and loading its model. This module does not import the training loop."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from keras_align.errors import UserError
from keras_align.files import atomic_write, read_versioned_json, write_versioned_json
from keras_align.models import Seq2Seq
from keras_align.models.saving import load_model
from keras_align.training.progress import Progress
from keras_align.types import FilePath

if TYPE_CHECKING:
    from keras_align.data import Lexicon

RUN_FORMAT_VERSION = 1
# A manifest need not record these settings. One that does not can be resumed with any value.
_OPTIONAL_SETTINGS = ("validation_data", "split_sentences", "image_side", "relation_classifier")


@dataclasses.dataclass(frozen=True)
class RunManifest:
    """The contents of `run.json`.

    Attributes:
        settings: The task's settings, the fixed training options and the digest of the training data.
        relative_loss: The initial model's loss, if it set the default learning rate of a fine-tuning run.
        result: The final progress, or `None` until the run has finished.
    """

    settings: dict[str, Any]
    relative_loss: float | None = None
    result: Progress | None = None

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """Inverts `to_dict`."""
        result = Progress.from_dict(values["result"]) if "result" in values else None
        relative_loss = values.get("relative_loss")
        return cls(dict(values["settings"]), None if relative_loss is None else float(relative_loss), result)

    def to_dict(self) -> dict[str, Any]:
        """Returns the JSON object that is stored, without its format version."""
        values = {"settings": self.settings, "relative_loss": self.relative_loss}
        return values if self.result is None else {**values, "result": self.result.to_dict()}

    def find_changed_settings(self, settings: Mapping[str, Any]) -> list[str]:
        """Returns the names in `settings` whose values differ from the recorded ones."""
        json_settings = json.loads(json.dumps(settings))  # tuples become lists, as in the recorded values
        names = [name for name in json_settings if name in self.settings or name not in _OPTIONAL_SETTINGS]
        return [name for name in names if self.settings.get(name) != json_settings[name]]


class RunDirectory:
    """The paths of a run's files.

    Args:
        path: The directory, which need not exist.
    """

    def __init__(self, path: FilePath) -> None:
        self.path = Path(path)
        self.manifest_path = self.path / "run.json"
        self.model_path = self.path / "model.keras"
        self.checkpoint_path = self.path / "checkpoint.keras"
        self.lexicon_path = self.path / "lexicon.npz"
        self.log_directory = self.path / "logs"

    def read_manifest(self) -> RunManifest:
        """Returns the parsed `run.json`. Raises `UserError` if it is missing, corrupt or of a newer format."""
        if not self.manifest_path.is_file():
            raise UserError(f"{self.path} is not a run directory: it has no run.json.")
        values = read_versioned_json(self.manifest_path, RUN_FORMAT_VERSION)
        try:
            return RunManifest.from_dict(values)
        except (KeyError, TypeError, ValueError) as error:
            raise UserError(f"{self.manifest_path} is corrupt: {error!r}") from None

    def write_manifest(self, manifest: RunManifest) -> None:
        """Replaces `run.json` atomically."""
        write_versioned_json(self.manifest_path, manifest.to_dict(), RUN_FORMAT_VERSION)

    def save_model(self, model: Seq2Seq) -> None:
        """Replaces `model.keras` atomically."""
        with atomic_write(self.model_path) as temporary_path:
            model.save(temporary_path)


def load_run(folder: FilePath) -> Seq2Seq:
    """Loads the best model of a run.

    Args:
        folder: The run directory.

    Returns:
        The uncompiled model, with its tokenizer and search options.
    """
    run = RunDirectory(folder)
    run.read_manifest()
    if not run.model_path.exists():
        raise UserError(f"{run.path} has no model yet; resume its training.")
    return load_model(run.model_path)


def load_lexicon(folder: FilePath) -> "Lexicon":
    """Loads the token statistics that a translator's training saved.

    Args:
        folder: The run directory.

    Returns:
        The lexicon, whose fields are the arguments of `ka.models.with_shortlist`.
    """
    from keras_align.data import Lexicon

    path = RunDirectory(folder).lexicon_path
    if not path.is_file():
        raise UserError(
            f"{folder} has no {path.name}, which a translator's training writes, as does `import` with --source and "
            "--target. "
            "Create one with ka.data.learn_lexicon(corpus).save(path)."
        )
    return Lexicon.load(path)


def open_model(path: Path) -> Any:
    """Loads the best model of a run directory, or any model in a .keras file."""
    return load_model(path) if path.is_file() or path.suffix == ".keras" else load_run(path)
