"""Showing the training log on stderr."""

import contextlib
import logging
import sys
from collections.abc import Iterator

from tqdm import tqdm


class _ConsoleHandler(logging.Handler):
    """Writes each message to the current `sys.stderr`, above the progress bar if there is one."""

    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(self.format(record), file=sys.stderr)


@contextlib.contextmanager
def log_to_stderr(enabled: bool) -> Iterator[None]:
    """Temporarily sends the `keras_align.training` logger's messages to stderr, from level INFO.

    Args:
        enabled: If false, the application's logging configuration applies unchanged.
    """
    logger = logging.getLogger("keras_align.training")
    with contextlib.ExitStack() as restore:
        if enabled and not any(isinstance(handler, _ConsoleHandler) for handler in logger.handlers):
            console_handler = _ConsoleHandler()
            restore.callback(logger.removeHandler, console_handler)
            restore.callback(logger.setLevel, logger.level)
            restore.callback(setattr, logger, "propagate", logger.propagate)
            logger.addHandler(console_handler)
            logger.setLevel(logging.INFO)
            logger.propagate = False  # a handler of the root logger would print each message again
        yield
