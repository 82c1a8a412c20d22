"""`keras-align demo`."""

import logging
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from keras_align.cli.options import PATH

if TYPE_CHECKING:
    from keras_align.models import Seq2Seq

_TRAINING_PAIR_COUNT = 8000
_TEST_PAIR_COUNT = 200
_PRINTED_ROW_COUNT = 6

_logger = logging.getLogger(__name__)


@click.command()
@click.option(
    "--out", "output_directory", type=PATH, default="exports/demo", show_default=True, help="The export directory."
)
def demo(output_directory: Path) -> None:
    """Train a small date normalizer, export it to all three formats, and compare their outputs."""
    from keras_align.data.dates import date_pairs
    from keras_align.exporting import export
    from keras_align.loading import load_translator
    from keras_align.plots import plot_translation

    pairs = date_pairs(_TRAINING_PAIR_COUNT + _TEST_PAIR_COUNT)
    sources, references = zip(*pairs[_TRAINING_PAIR_COUNT:], strict=True)
    output_directory.mkdir(parents=True, exist_ok=True)
    _logger.info("Training a Transformer to convert dates to ISO 8601...")
    model = _train_model(pairs[:_TRAINING_PAIR_COUNT])
    _logger.info("Exporting it with its beam search, and verifying each export...")
    paths = export(model, output_directory, verbose=False)

    translators = {"keras": model.translator(), **{name: load_translator(path) for name, path in paths.items()}}
    outputs = {name: translator.translate(sources) for name, translator in translators.items()}
    _print_comparison(sources, references, outputs)

    longest_source = max(sources[:_PRINTED_ROW_COUNT], key=len)
    (translation,) = translators["onnx"].stream([longest_source])
    plot_translation(translation, translators["onnx"].tokenizer, output_directory / "attention.png")
    click.echo(f"\nThe exports and attention.png are in {output_directory}. Try:")
    click.echo(f"  echo '4 July 1976' | {Path(sys.argv[0])} translate {paths['onnx']}")


def _train_model(pairs: Sequence[tuple[str, str]]) -> "Seq2Seq":
    from keras_align.training import TrainingOptions, train_translator

    with tempfile.TemporaryDirectory() as run_directory:
        return train_translator(
            "transformer",
            pairs,
            run_directory,
            options=TrainingOptions(epochs=8, batch_tokens=640, learning_rate=5e-3),
            vocabulary_size=400,
            width=64,
            num_layers=1,
            intermediate_dim=128,
            dropout=0.0,
        )


def _print_comparison(sources: Sequence[str], references: Sequence[str], outputs: Mapping[str, list[str]]) -> None:
    """Prints a table with one column per runtime: its first outputs, and how many of all are correct."""
    rows = [["input", *outputs]]
    for index in range(_PRINTED_ROW_COUNT):
        rows.append([sources[index], *(texts[index] for texts in outputs.values())])
    correct_counts = [sum(map(str.__eq__, texts, references)) for texts in outputs.values()]
    rows.append(["correct, of unseen dates", *(f"{count}/{len(references)}" for count in correct_counts)])
    for label, *cells in rows:
        click.echo(f"{label:32}" + "".join(f"{cell:14}" for cell in cells).rstrip())
