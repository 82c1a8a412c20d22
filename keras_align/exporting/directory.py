"""Updates an export directory as one unit, without overwriting a file that `ka.export` did not write."""

import contextlib
import dataclasses
import os
import shutil
import tempfile
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from keras_align.errors import ExportError
from keras_align.exporting.directory_manifest import DirectoryManifest, FormatEntry, find_unlisted_export
from keras_align.files import STAGING_PREFIX, hold_lock, sync_file
from keras_align.runtime.manifest import DIRECTORY_MANIFEST_NAME, compute_sha256

_STAGING_PREFIX = f"{STAGING_PREFIX}export-"
_LOCK_FILE_NAME = ".export.lock"


class StagedExport(NamedTuple):
    """The verified files of one format.

    Attributes:
        staging_directory: The directory that contains them.
        model_path: The relative path of the model.
        paths: The relative paths of all its files and directories, in the order in which they are moved.
    """

    staging_directory: Path
    model_path: Path
    paths: list[Path]


@contextlib.contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Creates `directory` and locks it. A concurrent export into it waits until the block ends."""
    directory.mkdir(parents=True, exist_ok=True)
    with hold_lock(directory / _LOCK_FILE_NAME):
        yield


class ExportDirectory:
    """A locked export directory, into which one model is being exported.

    Args:
        path: The directory.
        model_id: Identifies the model that is being exported.
        existing_models: The relative path of the model that the directory contains for each format, if any.
    """

    def __init__(self, path: Path, model_id: str, existing_models: Mapping[str, Path]) -> None:
        self.path = path
        self.model_id = model_id
        self._existing_models = existing_models
        self._read_state()

    def require_replaceable(self, paths: Iterable[Path]) -> None:
        """Raises `ExportError` if writing these relative paths would overwrite a file that no export wrote."""
        conflicts = set()
        for path in paths:
            if os.path.lexists(self.path / path) and path.as_posix() not in self._owned_files:
                conflicts.add(path)
            conflicts.update(x for x in path.parents if os.path.lexists(self.path / x) and not (self.path / x).is_dir())
        if conflicts:
            raise ExportError(
                f"The export would overwrite {', '.join(map(str, sorted(conflicts)))} in {self.path}, which "
                "keras_align did not write, or which was modified since. Move it, or export to another directory."
            )

    def require_single_model(self, formats: Collection[str]) -> None:
        """Raises `ExportError` if replacing only `formats` would leave a different model in another format."""
        stale_formats = [
            name
            for name, entry in self._formats.items()
            if name not in formats and (name in self._incomplete_formats or entry.model_id not in (None, self.model_id))
        ]
        if stale_formats:
            raise ExportError(
                f"{self.path} contains a different model or an interrupted export as {self._describe(stale_formats)}. "
                "Export these formats too, delete them, or export to another directory."
            )

    def has_other_model(self, formats: Collection[str]) -> bool:
        """Returns whether any of `formats` exists and is not known to contain the model that is being exported."""
        entries = {name: entry for name, entry in self._formats.items() if name in formats}
        return any(x.model_id != self.model_id or name in self._incomplete_formats for name, x in entries.items())

    @contextlib.contextmanager
    def create_staging_directory(self) -> Iterator[Path]:
        """Yields a temporary directory on the same file system."""
        with tempfile.TemporaryDirectory(prefix=_STAGING_PREFIX, dir=self.path) as directory:
            yield Path(directory)

    def commit(self, exports: Mapping[str, StagedExport]) -> None:
        """Moves the staged formats into the directory.

        An exception restores the previous files. If the process is killed, the directory manifest continues to list
        the formats as incomplete, so that they fail to load until they are exported again.
        """
        sources = {path: export.staging_directory / path for export in exports.values() for path in export.paths}
        self._read_state()  # the user may have changed a file during the conversion
        self.require_replaceable(sources)
        for source in sources.values():
            for file_path in filter(Path.is_file, (source, *source.rglob("*"))):
                sync_file(file_path)
        manifest = self._create_manifest(exports, sources)
        pending_manifest = dataclasses.replace(
            manifest, incomplete_formats=list(exports), previous_files=self._owned_files
        )
        manifest_path = self.path / DIRECTORY_MANIFEST_NAME
        with self.create_staging_directory() as backup_directory, contextlib.ExitStack() as rollback:
            if manifest_path.exists():
                manifest_backup = shutil.copy2(manifest_path, backup_directory)
                rollback.callback(os.replace, manifest_backup, manifest_path)
            else:
                rollback.callback(manifest_path.unlink, missing_ok=True)
            pending_manifest.write(self.path)
            # A SavedModel version is moved last, because a server may load it before a rollback could remove it.
            for index, path in enumerate(sorted(sources, key=lambda path: sources[path].is_dir())):
                _replace_with_rollback(sources[path], self.path / path, backup_directory / str(index), rollback)
            manifest.write(self.path)
            rollback.pop_all()
        self._remove_obsolete_files(manifest)
        unknown_formats = [name for name, entry in manifest.formats.items() if entry.model_id is None]
        if unknown_formats:
            warnings.warn(
                f"{self.path} also contains {self._describe(unknown_formats)} from an earlier export that does not "
                "identify its model, so it may be a different model. Export these formats too, or delete them.",
                stacklevel=5,
            )

    def _read_state(self) -> None:
        manifest = DirectoryManifest.read(self.path)
        self._owned_files = manifest.find_unmodified_files(self.path)
        self._incomplete_formats = manifest.incomplete_formats
        self._formats = {}
        for name, model_path in self._existing_models.items():
            entry = manifest.formats.get(name)
            if entry is not None and (entry.model_path == model_path.as_posix() or name in self._incomplete_formats):
                self._formats[name] = entry
            elif (self.path / model_path).is_dir():
                self._formats[name] = FormatEntry(model_path.as_posix(), [model_path.as_posix()], model_id=None)
            elif files := find_unlisted_export(self.path / model_path):
                self._owned_files.update(files)
                self._formats[name] = FormatEntry(model_path.as_posix(), sorted(files), model_id=None)

    def _create_manifest(self, exports: Mapping[str, StagedExport], sources: Mapping[Path, Path]) -> DirectoryManifest:
        formats = {name: entry for name, entry in self._formats.items() if name not in exports}
        retained_paths = {path for entry in formats.values() for path in entry.paths}
        # An export of format version 1 does not list `runner.py`, so unlisted files are kept while it remains.
        keeps_unlisted_files = any(entry.model_id is None for entry in formats.values())
        files = {
            name: sha256 for name, sha256 in self._owned_files.items() if keeps_unlisted_files or name in retained_paths
        }
        files.update({path.as_posix(): compute_sha256(source) for path, source in sources.items() if source.is_file()})
        for name, export in exports.items():
            paths = [path.as_posix() for path in export.paths]
            formats[name] = FormatEntry(export.model_path.as_posix(), paths, self.model_id)
        return DirectoryManifest(formats, dict(sorted(files.items())))

    def _remove_obsolete_files(self, manifest: DirectoryManifest) -> None:
        """Deletes the exported files that no format needs, and the staging directories of killed exports."""
        for name in self._owned_files.keys() - manifest.files.keys():
            (self.path / name).unlink()
        for staging_directory in self.path.glob(f"{_STAGING_PREFIX}*"):
            shutil.rmtree(staging_directory, ignore_errors=True)

    def _describe(self, formats: Iterable[str]) -> str:
        return ", ".join(f"{name} ({self._formats[name].model_path})" for name in formats)


def _replace_with_rollback(source: Path, destination: Path, backup: Path, rollback: contextlib.ExitStack) -> None:
    """Renames `source` to `destination`. Each step registers its inverse first, so that an interrupt cannot skip it."""
    if not destination.parent.exists():
        rollback.callback(shutil.rmtree, destination.parent, ignore_errors=True)
        destination.parent.mkdir()
    for old_path, new_path in ((destination, backup), (source, destination)):
        if old_path.exists():
            rollback.callback(_rename_if_exists, new_path, old_path)
            old_path.replace(new_path)


def _rename_if_exists(source: Path, destination: Path) -> None:
    with contextlib.suppress(FileNotFoundError):
        source.replace(destination)
