"""The `--plot` option of `align`, `caption` and `translate`."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Generic, TypeVar

import click

from keras_align.errors import InvalidItemsError, UserError

PLOT_SUFFIXES = (".png", ".svg", ".pdf")
_Result = TypeVar("_Result")


def add_plot_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds `--plot` and `--plot-line` to a command, which receives them as `plot_path` and `plot_line`."""
    plot_option = click.option(
        "--plot",
        "plot_path",
        type=click.Path(path_type=Path, dir_okay=False),
        help=f"Plot one line's attention to this file: {', '.join(PLOT_SUFFIXES)}.",
    )
    line_option = click.option(
        "--plot-line", type=click.IntRange(1), help="The line to plot, from 1.  [default: the first non-blank line]"
    )
    return plot_option(line_option(command))


def require_replaceable(plot_path: Path) -> None:
    """Raises `UserError` for an existing file that this package did not plot, such as a.png in `--plot a.png b.png`."""
    from keras_align.plots.saving import is_saved_plot

    if plot_path.is_file() and not is_saved_plot(plot_path):
        raise UserError(f"--plot would overwrite {plot_path}, which is not an earlier plot; name a new file.")


class LinePlot(Generic[_Result]):
    """Retains one line's result and plots it after all results are written, so a failed plot loses no output.

    Args:
        path: The value of `--plot`.
        line_number: The value of `--plot-line`.
    """

    def __init__(self, path: Path | None, line_number: int | None) -> None:
        if path is None and line_number is not None:
            raise UserError("--plot-line needs --plot FILE.")
        if path is not None:
            if path.suffix.lower() not in PLOT_SUFFIXES:
                raise UserError(f"The file for --plot must end in one of {', '.join(PLOT_SUFFIXES)}. Received: {path}")
            require_replaceable(path)
        self._path = path
        self._line_number = line_number
        self._result: _Result | None = None

    def record_result(self, line_number: int, result: _Result) -> None:
        """Retains `result`, which must not be empty, if it is the one to plot."""
        if self._result is None and self._line_number in (None, line_number):
            self._result = result

    @contextlib.contextmanager
    def save_on_exit(self, save_plot: Callable[[_Result, Path], object]) -> Iterator[None]:
        """Calls `save_plot(result, path)` after a block that processed every line, even if some were invalid."""
        try:
            yield
        except InvalidItemsError:
            self._save(save_plot)
            raise
        self._save(save_plot)

    def _save(self, save_plot: Callable[[_Result, Path], object]) -> None:
        if self._path is None:
            return
        if self._result is None:
            cause = f"line {self._line_number} is blank or past the end" if self._line_number else "no line has text"
            raise UserError(f"There is nothing to plot: {cause}.")
        save_plot(self._result, self._path)
