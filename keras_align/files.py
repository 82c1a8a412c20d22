"""File locks, and atomic writes: a reader sees the old content or the new content, even after a crash."""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock

from keras_align.runtime.manifest import read_versioned_json

__all__ = [
    "STAGING_PREFIX",
    "atomic_write",
    "hold_lock",
    "read_versioned_json",
    "staging_directory",
    "sync_file",
    "write_versioned_json",
]

STAGING_PREFIX = ".partial-"


@contextlib.contextmanager
def staging_directory(parent: Path) -> Iterator[Path]:
    """Yields a temporary directory inside `parent`, so that moving a file from it to `parent` is one atomic rename."""
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=STAGING_PREFIX, dir=parent) as directory:
        yield Path(directory)


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yields a temporary path to write to, and renames it to `path` if the block succeeds."""
    with staging_directory(path.parent) as directory:
        temporary_path = directory / path.name
        try:
            yield temporary_path
            sync_file(temporary_path)
        except OSError as error:
            if error.errno and not error.filename:  # ENOSPC from a write carries no file name
                error.filename = str(path)
            raise
        temporary_path.replace(path)


@contextlib.contextmanager
def hold_lock(lock_path: Path, blocking: bool = True) -> Iterator[None]:
    """Locks the file `lock_path`, which exists only during the block.

    The operating system releases the lock of a killed process, so a leftover lock file blocks nothing.

    Args:
        lock_path: The lock file.
        blocking: Whether to wait while another process holds the lock, instead of raising `filelock.Timeout`.
    """
    with filelock.FileLock(lock_path).acquire(blocking=blocking):
        try:
            yield
        finally:
            # Deleted before the release, when no other process can hold it. Windows does not allow that.
            with contextlib.suppress(OSError):
                lock_path.unlink()


def sync_file(path: Path) -> None:
    """Flushes a file's content to the storage device."""
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def write_versioned_json(path: Path, values: Mapping[str, Any], version: int) -> None:
    """Atomically writes `values` as a JSON object whose `format_version` is `version`."""
    with atomic_write(path) as temporary_path:
        temporary_path.write_text(json.dumps({**values, "format_version": version}, indent=2) + "\n", "utf-8")
