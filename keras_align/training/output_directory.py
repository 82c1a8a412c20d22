"""Exclusive use of the directory that a training writes to."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

import filelock

from keras_align.errors import UserError
from keras_align.files import STAGING_PREFIX, hold_lock

_LOCK_FILE_NAME = ".training.lock"


@contextlib.contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Creates `directory` and locks it, or raises `UserError` if another training holds the lock.

    The operating system releases the lock of a killed process, so a leftover lock file blocks nothing. On exit,
    the lock file is deleted, as are the directories that were created here and are still empty.
    """
    new_directories = [path for path in (directory, *directory.parents) if not path.exists()]
    directory.mkdir(parents=True, exist_ok=True)
    lock = contextlib.ExitStack()
    try:
        lock.enter_context(hold_lock(directory / _LOCK_FILE_NAME, blocking=False))
    except filelock.Timeout:
        raise UserError(
            f"Another training is writing to {directory}; wait for it to finish, or choose another directory."
        ) from None
    try:
        yield
    finally:
        lock.close()
        with contextlib.suppress(OSError):
            for path in new_directories:
                path.rmdir()


def require_empty_directory(directory: Path) -> None:
    """Raises `UserError` if `directory` holds anything but the lock file and incomplete temporary files."""
    paths = directory.iterdir() if directory.exists() else ()
    if any(not path.name.startswith((STAGING_PREFIX, _LOCK_FILE_NAME)) for path in paths):
        raise UserError(f"{directory} already holds files; choose another directory, or resume the run in it.")


def delete_staging_directories(directory: Path) -> None:
    """Deletes the temporary files that a killed process left in `directory`. The caller must hold the lock."""
    for staging_directory in directory.glob(f"{STAGING_PREFIX}*"):
        shutil.rmtree(staging_directory)
