"""`keras-align translate`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from keras_align.cli.options import PATH, add_search_options, provider_option, seed_option, split_sentences_option
from keras_align.cli.plotting import LinePlot, add_plot_options
from keras_align.cli.reporting import ProgressBar, is_terminal
from keras_align.errors import UserError

if TYPE_CHECKING:
    from keras_align.runtime.translation import Translation


@click.command()
@click.argument("model_path", metavar="MODEL", type=PATH)
@click.option("--input", "input_path", type=PATH, help="A UTF-8 text file, plain or .gz.  [default: standard input]")
@add_search_options
@seed_option
@split_sentences_option
@provider_option
@add_plot_options
def translate(
    model_path: Path,
    input_path: Path | None,
    search: dict[str, Any],
    seed: int | None,
    split_sentences: bool | None,
    provider: str | None,
    plot_path: Path | None,
    plot_line: int | None,
) -> None:
    """Translate text, with one output line per input line.

    MODEL is a run directory, a .keras file, DIR/saved_model, DIR/model.onnx or DIR/model.tflite. An invalid line
    gives an empty output line, a message and exit status 1; all other lines are translated.
    """
    from keras_align.loading import load_translator
    from keras_align.runtime.console import read_input_chunks, terminate_on_interrupt, write_translation

    line_plot: LinePlot[Translation] = LinePlot(plot_path, plot_line)
    chunks = read_input_chunks(input_path)
    translator = load_translator(model_path, split_sentences=split_sentences, provider=provider, **search)

    def save_plot(translation: "Translation", path: Path) -> None:
        from keras_align.plots import plot_translation

        plot_translation(translation, translator.tokenizer, path)

    is_interactive = input_path is None and is_terminal(sys.stdin)
    with (
        line_plot.save_on_exit(save_plot),
        terminate_on_interrupt(),
        ProgressBar("Translating", "line", lambda: _count_lines(input_path), enabled=not is_interactive) as progress,
    ):
        for line_number, translation in enumerate(translator.stream_chunks(chunks, progress.advance, seed), start=1):
            with progress.suspend():
                write_translation(line_number, translation)
            if translation.outputs:
                line_plot.record_result(line_number, translation)


def _count_lines(path: Path | None) -> int | None:
    """Returns the line count of a regular file, and `None` for input that cannot be read twice."""
    from keras_align.runtime.lines import read_line_chunks

    if path is None or not path.is_file():
        return None
    try:
        return sum(map(len, read_line_chunks(path)))
    except UserError:  # reported when translation reaches the corrupt data
        return None
