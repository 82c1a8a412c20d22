"""The manifest of an export directory: which files `ka.export` wrote, and which model each format contains."""

import contextlib
import dataclasses
import hashlib
from pathlib import Path
from typing import Self

from keras_align.errors import ExportError, UserError
from keras_align.exporting.requirements import build_requirements, get_requirements_path
from keras_align.exporting.runner_files import RUNNER_FILE_NAME, read_runner_files
from keras_align.files import read_versioned_json, write_versioned_json
from keras_align.runtime.manifest import (
    DIRECTORY_MANIFEST_NAME,
    FORMAT_VERSION,
    Manifest,
    compute_sha256,
    get_manifest_path,
)

_VERSION_1_RUNNER_SHA256 = "d5e71cf36ef55be9fe326d0363d453b2f2f3c05a31751c1dd8940a626bc1ade3"


@dataclasses.dataclass(frozen=True)
class FormatEntry:
    """The current export of one format. Paths are relative to the directory.

    Attributes:
        model_path: The model file, or the newest SavedModel version.
        paths: Everything that this format needs, including the files that it shares with other formats.
        model_id: Identifies the weights, graph and tokenizer. `None` if that is unknown, as in format version 1.
    """

    model_path: str
    paths: list[str]
    model_id: str | None


@dataclasses.dataclass(frozen=True)
class DirectoryManifest:
    """The content of `keras_align_export.json`.

    Attributes:
        formats: The current export of each format.
        files: The SHA-256 of each file that an export wrote, by relative path.
        incomplete_formats: The formats whose files are being replaced, or whose replacement was interrupted.
        previous_files: During a replacement, the hashes of the files that are being replaced.
    """

    formats: dict[str, FormatEntry] = dataclasses.field(default_factory=dict)
    files: dict[str, str] = dataclasses.field(default_factory=dict)
    incomplete_formats: list[str] = dataclasses.field(default_factory=list)
    previous_files: dict[str, str] = dataclasses.field(default_factory=dict)

    @classmethod
    def read(cls, directory: Path) -> Self:
        """Reads the manifest of `directory`, or returns an empty one if the directory has none."""
        path = directory / DIRECTORY_MANIFEST_NAME
        if not path.exists():
            return cls()
        try:
            values = read_versioned_json(path, FORMAT_VERSION)
            formats = {name: FormatEntry(**entry) for name, entry in values["formats"].items()}
            manifest = cls(formats, dict(values["files"]), values["incomplete_formats"], dict(values["previous_files"]))
        except (UserError, KeyError, TypeError, AttributeError, ValueError) as error:
            raise ExportError(
                f"{path} is not a valid directory manifest; delete it or export to another directory. Cause: {error}"
            ) from None
        for name in (*manifest.files, *manifest.previous_files):
            if Path(name).is_absolute() or ".." in Path(name).parts:
                raise ExportError(f"{path} must list only files inside its directory. Received: {name}")
        return manifest

    def write(self, directory: Path) -> None:
        """Atomically writes the manifest into `directory`."""
        write_versioned_json(directory / DIRECTORY_MANIFEST_NAME, dataclasses.asdict(self), FORMAT_VERSION)

    def find_unmodified_files(self, directory: Path) -> dict[str, str]:
        """Returns the hash of each file in `directory` that an export wrote and that has not been modified since."""
        runner_hashes = {path.as_posix(): hashlib.sha256(x).hexdigest() for path, x in read_runner_files().items()}
        known_files = {
            *self.files.items(),
            *self.previous_files.items(),
            *runner_hashes.items(),
            (RUNNER_FILE_NAME, _VERSION_1_RUNNER_SHA256),
        }
        names = {name for name, _ in known_files if _is_regular_file(directory / name)}
        hashes = {name: compute_sha256(directory / name) for name in names}
        return {name: sha256 for name, sha256 in hashes.items() if (name, sha256) in known_files}


def find_unlisted_export(model_path: Path) -> dict[str, str]:
    """Recognizes an ONNX or LiteRT export by its own manifest, for a directory that has no directory manifest.

    Args:
        model_path: The model file.

    Returns:
        The hash of each file of that export, by name. Empty if `model_path` was not written by `ka.export`.
    """
    manifest_path = get_manifest_path(model_path)
    paths = [manifest_path, model_path]
    try:
        manifest = Manifest.read(manifest_path)
        if model_path.is_file():
            manifest.verify_model_file(model_path)
    except UserError:
        return {}
    with contextlib.suppress(UserError):
        if manifest.load_tokenizer(model_path.parent).file_name == manifest.tokenizer:
            paths.append(model_path.with_name(manifest.tokenizer))
    requirements_path = get_requirements_path(model_path)
    if requirements_path.is_file() and requirements_path.read_bytes() == build_requirements(model_path, manifest):
        paths.append(requirements_path)
    return {path.name: compute_sha256(path) for path in paths if _is_regular_file(path)}


def _is_regular_file(path: Path) -> bool:
    return path.is_file() and not path.is_symlink()
