"""`keras-align align`."""

import itertools
import logging
from pathlib import Path
from typing import TYPE_CHECKING

import click

from keras_align.cli.options import PATH
from keras_align.cli.plotting import LinePlot, add_plot_options
from keras_align.cli.reporting import ProgressBar
from keras_align.errors import UserError

if TYPE_CHECKING:
    from keras_align.aligning import WordAlignment

_logger = logging.getLogger(__name__)


@click.command()
@click.argument("model_path", metavar="MODEL", type=PATH)
@click.option("--source", "source_path", type=PATH, required=True, help="Source sentences, one per line; plain or .gz.")
@click.option("--target", "target_path", type=PATH, required=True, help="Their translations, line by line.")
@click.option("--layer", type=int, help="The decoder layer's index, from 0; -1 is the last.  [default: their mean]")
@click.option(
    "--offset",
    type=click.IntRange(0, 1),
    default=0,
    show_default=True,
    help="0 uses the step that predicts a target token, 1 the step that takes it as input.",
)
@add_plot_options
def align(
    model_path: Path,
    source_path: Path,
    target_path: Path,
    layer: int | None,
    offset: int,
    plot_path: Path | None,
    plot_line: int | None,
) -> None:
    """Align the words of sentence pairs: one line of zero-based SOURCE-TARGET word indices per pair.

    MODEL is a run directory or a .keras file; an export does not support forced decoding. An invalid pair gives an
    empty output line, a message and exit status 1; all other pairs are aligned.
    """
    line_plot: LinePlot[WordAlignment] = LinePlot(plot_path, plot_line)
    _require_keras_model(model_path)

    from keras_align.aligning import align_words
    from keras_align.data.text.parallel_text import validate_parallel_files
    from keras_align.runtime.console import terminate_on_interrupt, write_line
    from keras_align.runtime.lines import read_line_chunks
    from keras_align.training.run_directory import open_model

    pair_count = validate_parallel_files(source_path, target_path, allow_invalid_lines=True)
    source_lines = itertools.chain.from_iterable(read_line_chunks(source_path))
    target_lines = itertools.chain.from_iterable(read_line_chunks(target_path))
    alignments = align_words(open_model(model_path), zip(source_lines, target_lines, strict=False), layer, offset)
    with (
        line_plot.save_on_exit(_save_plot),
        terminate_on_interrupt(),
        ProgressBar("Aligning", "pair", lambda: pair_count) as progress,
    ):
        for line_number, alignment in enumerate(alignments, start=1):
            links = alignment.pharaoh()
            with progress.suspend():
                write_line(links.encode())
            progress.advance()
            if alignment.error is not None:
                _logger.error("%s", alignment.error)
            elif links:
                line_plot.record_result(line_number, alignment)


def _require_keras_model(model_path: Path) -> None:
    if not model_path.exists():
        raise UserError(f"{model_path} does not exist.")
    if model_path.suffix != ".keras" and not (model_path / "run.json").exists():
        raise UserError(
            f"{model_path} is neither a run directory nor a .keras file. An export contains only the search, so it "
            "cannot decode a given translation: pass the run that it was exported from, or use `translate --plot`."
        )


def _save_plot(alignment: "WordAlignment", path: Path) -> None:
    from keras_align.plots import plot_alignment

    plot_alignment(alignment.weights, alignment.source, alignment.target, path, alignment.links)
