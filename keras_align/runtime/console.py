"""Standard streams, signals and error reporting, shared by `keras-align` and an export's `runner.py`."""

import contextlib
import io
import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator
from typing import cast

from .captioner import Caption
from .errors import InvalidItemsError, UserError
from .lines import Line, decode_line_chunks, read_line_chunks
from .translation import Translation

_logger = logging.getLogger(__name__)


def format_user_error(error: BaseException) -> str | None:
    """Returns a one-line message for an error that the user can fix, and `None` for a bug."""
    if isinstance(error, InvalidItemsError):
        return error.summary  # each item's message was logged with its result
    if isinstance(error, MemoryError):
        return "Out of memory; use smaller files, batches or beams."
    is_missing_package = isinstance(error, ImportError) and not (error.name or "").startswith("keras_align")
    if is_missing_package or isinstance(error, UserError | OSError):
        return " ".join(str(error).split())
    return None


def read_input_chunks(path: str | os.PathLike[str] | None) -> Iterator[list[Line]]:
    """Returns the chunks of lines of the file at `path`, or of standard input if `path` is `None`."""
    if path is not None:
        return read_line_chunks(path)
    if sys.stdin is None:
        raise UserError("Standard input is closed; pass a file with --input.")
    return decode_line_chunks(cast(io.BufferedIOBase, sys.stdin.buffer), "standard input")


def require_stdout() -> None:
    """Raises `UserError` if the process was started without standard output."""
    if sys.stdout is None:
        raise UserError("Standard output is closed, so the results cannot be written.")


def write_line(line: bytes) -> None:
    """Writes `line` to standard output and flushes it, since a client may be waiting for it."""
    try:
        sys.stdout.buffer.write(line + b"\n")
        sys.stdout.buffer.flush()
    except OSError as error:
        # Otherwise the interpreter would report the same error again when it flushes the buffer at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        error.filename = "standard output"
        raise


def write_translation(line_number: int, translation: Translation) -> None:
    """Writes the text of `translation` to standard output, and logs its error or truncation."""
    write_line(translation.text.encode())
    if translation.error is not None:
        _logger.error("%s", translation.error)
    elif not translation.finished:
        _logger.warning("Line %d: the translation was stopped at its length limit.", line_number)


def write_caption(path: str | os.PathLike[str], caption: Caption) -> None:
    """Writes `path`, a tab and the text of `caption` to standard output, and logs its error or truncation."""
    write_line(os.fsencode(path) + b"\t" + caption.text.replace("\t", " ").encode())
    if caption.error is not None:
        _logger.error("%s", caption.error)
    elif not caption.finished:
        _logger.warning("%s: the caption was stopped at its length limit.", path)


@contextlib.contextmanager
def terminate_on_interrupt() -> Iterator[None]:
    """Lets Ctrl-C end the process at once. Python's own handler would wait for a native search to return."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
