"""Log messages, warnings and progress bars. They all go to standard error, so standard output holds only results."""

import contextlib
import logging
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

_logger = logging.getLogger(__name__)


class _StderrHandler(logging.Handler):
    """Prints this package's records, and other packages' errors, above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        is_relevant = record.name.startswith("keras_align") or record.levelno >= logging.ERROR
        if not is_relevant or sys.stderr is None:
            return
        from tqdm import tqdm

        with contextlib.suppress(OSError):  # an unwritable standard error must not stop the results
            tqdm.write(self.format(record), file=sys.stderr)


def _log_warning(message: Warning | str, *location: Any) -> None:
    _logger.warning("Warning: %s", message)


@contextlib.contextmanager
def log_to_stderr() -> Iterator[None]:
    """Prints the package's log from level INFO, and each warning without its source location."""
    handler = _StderrHandler()
    package_logger = logging.getLogger("keras_align")
    previous_level = package_logger.level
    package_logger.setLevel(logging.INFO)
    # With a handler on the root logger, TensorFlow and absl install none of their own.
    logging.root.addHandler(handler)
    previous_showwarning = warnings.showwarning
    warnings.showwarning = _log_warning  # type: ignore[assignment]
    try:
        yield
    finally:
        warnings.showwarning = previous_showwarning
        logging.root.removeHandler(handler)
        package_logger.setLevel(previous_level)


def is_terminal(stream: Any) -> bool:
    """Whether `stream`, which is `None` for a closed standard stream, is a terminal."""
    return stream is not None and stream.isatty()


class ProgressBar(contextlib.AbstractContextManager["ProgressBar"]):
    """A tqdm bar that appears only if standard error is a terminal, and is erased on exit.

    Args:
        description: The label of the bar.
        unit: The singular noun for an item.
        count_items: Returns the total number of items, or `None` if it is unknown. Called only if the bar appears.
        enabled: `False` hides the bar on a terminal too.
    """

    def __init__(
        self, description: str, unit: str, count_items: Callable[[], int | None], enabled: bool = True
    ) -> None:
        self._bar: Any = None
        if enabled and is_terminal(sys.stderr):
            from tqdm import tqdm

            self._bar = tqdm(desc=description, unit=unit, total=count_items(), leave=False, file=sys.stderr)

    def __exit__(self, *exception_info: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def advance(self, item_count: int = 1) -> None:
        """Adds `item_count` completed items."""
        if self._bar is not None:
            self._bar.update(item_count)

    def suspend(self) -> contextlib.AbstractContextManager[None]:
        """Returns a context in which a result can be written to a terminal without overlapping the bar."""
        if self._bar is not None and is_terminal(sys.stdout):
            return self._bar.external_write_mode()
        return contextlib.nullcontext()
