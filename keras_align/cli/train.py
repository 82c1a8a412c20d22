"""`keras-align train`."""

import ast
import inspect
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from keras_align.cli.options import PATH
from keras_align.cli.training_options import add_training_options
from keras_align.errors import UserError

if TYPE_CHECKING:
    from keras_align.training.tasks.sentence_pairs import Pairs

_TRANSLATOR_OPTIONS = (
    "source",
    "target",
    "pairs",
    "source_column",
    "target_column",
    "valid_source",
    "valid_target",
    "valid_pairs",
    "split_sentences",
)
_CAPTIONER_OPTIONS = (
    "captions",
    "image_column",
    "caption_column",
    "images",
    "split",
    "backbone",
    "image_side",
    "regions",
    "relations",
    "self_critical",
)


class _TrainCommand(click.Command):
    """Lets one `--split` take several files, as a shell pattern expands to."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        expanded_arguments: list[str] = []
        for argument in args:
            follows_split_file = expanded_arguments[-2:-1] == ["--split"] and not argument.startswith("-")
            expanded_arguments += ["--split", argument] if follows_split_file else [argument]
        return super().parse_args(ctx, expanded_arguments)


@click.command(cls=_TrainCommand)
@click.option("--model", "architecture", help="The architecture, such as transformer or show-attend-tell.")
@click.option("--source", type=PATH, multiple=True, help="Source sentences, one per line; plain or .gz. Repeatable.")
@click.option("--target", type=PATH, multiple=True, help="Their translations, line by line; one per --source.")
@click.option("--pairs", type=PATH, multiple=True, help="Both in one TSV, CSV or JSON Lines file. Repeatable.")
@click.option("--source-column", metavar="COLUMN", help="The source column of a table of pairs: a name or a number.")
@click.option("--target-column", metavar="COLUMN", help="The target column of a table of pairs: a name or a number.")
@click.option("--valid-source", type=PATH, multiple=True, help="Validation sources, whose BLEU selects the model.")
@click.option("--valid-target", type=PATH, multiple=True, help="Their translations; one per --valid-source.")
@click.option("--valid-pairs", type=PATH, multiple=True, help="Both in one table. Repeatable.")
@click.option(
    "--split-sentences/--no-split-sentences",
    default=None,
    help="Whether the model translates each sentence of a line separately.  [default: inferred from the data]",
)
@click.option("--captions", type=PATH, help="COCO or Karpathy JSON, a Flickr token file, or a table.")
@click.option("--image-column", metavar="COLUMN", help="The image column of a captions table: a name or a number.")
@click.option("--caption-column", metavar="COLUMN", help="The caption column of a captions table: a name or a number.")
@click.option("--images", type=PATH, help="The directory of the captioned images.")
@click.option("--split", type=PATH, multiple=True, help="Lists of image names: train, validation, test.")
@click.option("--backbone", help="A KerasHub preset, a keras.applications name or a .keras file.  [default: ResNet-18]")
@click.option("--image-side", type=int, help="The height and width that images are resized to.")
@click.option(
    "--regions",
    type=PATH,
    multiple=True,
    help="COCO instances or detections, or bottom-up-attention features. Repeatable.",
)
@click.option("--relations", type=PATH, metavar="RUN", help="The output of train-relations, for the semantic graph.")
@click.option("--self-critical", is_flag=True, default=None, help="Fine-tune the --init-from captioner on CIDEr-D.")
@click.option("--out", "output_directory", type=PATH, required=True, help="The run directory: new or empty.")
@click.option("--init-from", type=PATH, metavar="RUN", help="A run to fine-tune, instead of --model.")
@click.option("--resume", is_flag=True, help="Continue an interrupted run of the same command.")
@click.option("--preset", help="The default sizes: tiny or base.  [default: tiny]")
@click.option("--width", type=int, help="Model width.")
@click.option("--num-layers", type=int, help="Layers in the encoder, and in the decoder.")
@click.option("--intermediate-dim", type=int, help="Feed-forward width.")
@click.option("--num-heads", type=int, help="Attention heads.")
@click.option("--dropout", type=float, help="Dropout rate.")
@click.option("--option", "assignments", multiple=True, metavar="NAME=VALUE", help="An option of the architecture.")
@click.option("--vocabulary-size", type=int, help="Maximum tokens to learn.  [default: 8000; for captions, 3000]")
@add_training_options
def train(architecture: str | None, output_directory: Path, assignments: tuple[str, ...], **arguments: Any) -> None:
    """Train a translator on parallel text, or a captioner on captioned images."""
    arguments = {name: value for name, value in arguments.items() if value is not None and value != ()}
    translator_flags = [_format_flag(name) for name in _TRANSLATOR_OPTIONS if name in arguments]
    captioner_flags = [_format_flag(name) for name in _CAPTIONER_OPTIONS if name in arguments]
    if bool(translator_flags) == bool(captioner_flags):
        conflict = f"{translator_flags[0]} cannot be combined with {captioner_flags[0]}. " if translator_flags else ""
        raise UserError(
            f"{conflict}Pass --source and --target (or --pairs) for a translator, or else --captions and --images."
        )
    train_model = _train_translator if translator_flags else _train_captioner
    train_model(architecture, output_directory, assignments, **arguments)
    click.echo(f"Saved the model in {output_directory}", err=True)


def _train_translator(
    architecture: str | None,
    output_directory: Path,
    assignments: Sequence[str],
    source: Sequence[Path] = (),
    target: Sequence[Path] = (),
    pairs: Sequence[Path] = (),
    valid_source: Sequence[Path] = (),
    valid_target: Sequence[Path] = (),
    valid_pairs: Sequence[Path] = (),
    source_column: str | None = None,
    target_column: str | None = None,
    **arguments: Any,
) -> None:
    from keras_align.data import ParallelTable, ParallelText
    from keras_align.training import train_translator
    from keras_align.training.tasks.sentence_pairs import ConcatenatedPairs, get_column_names, open_table_by_names

    arguments = _add_model_options(arguments, assignments, train_translator)
    _validate_corpus_paths("", source, target, pairs)
    if valid_source or valid_target:
        _validate_corpus_paths("valid-", valid_source, valid_target, valid_pairs)
    if (source_column is not None or target_column is not None) and not (pairs or valid_pairs):
        raise UserError("--source-column and --target-column apply only to --pairs and --valid-pairs.")
    opened_tables: list[Pairs] = []

    def open_corpora(sources: Sequence[Path], targets: Sequence[Path], tables: Sequence[Path]) -> ConcatenatedPairs:
        corpora: list[Pairs] = list(map(ParallelText, sources, targets))
        for path in tables:
            # The first header determines the column names of later tables, whose columns may be in another order.
            table = open_table_by_names(path, get_column_names(ConcatenatedPairs(opened_tables)))
            opened_tables.append(table or ParallelTable(path, source_column, target_column))
            corpora.append(opened_tables[-1])
        return ConcatenatedPairs(corpora)

    training_pairs = open_corpora(source, target, pairs)
    validation_pairs = open_corpora(valid_source, valid_target, valid_pairs)
    train_translator(architecture, training_pairs, output_directory, validation_pairs, **arguments)


def _train_captioner(
    architecture: str | None,
    output_directory: Path,
    assignments: Sequence[str],
    captions: Path | None = None,
    images: Path | None = None,
    split: Sequence[Path] = (),
    image_column: str | None = None,
    caption_column: str | None = None,
    **arguments: Any,
) -> None:
    from keras_align.data import read_captions, read_regions
    from keras_align.training import load_relations, train_captioner

    arguments = _add_model_options(arguments, assignments, train_captioner)
    if captions is None or images is None:
        raise UserError("Pass both --captions and --images.")
    splits = read_captions(captions, images, split, image_column=image_column, caption_column=caption_column)
    if "regions" in arguments:
        arguments["regions"] = read_regions(arguments["regions"])
    if "relations" in arguments:
        arguments["relations"] = load_relations(arguments["relations"])
    train_captioner(architecture, splits, output_directory, **arguments)


def _validate_corpus_paths(
    prefix: str, sources: Sequence[Path], targets: Sequence[Path], tables: Sequence[Path]
) -> None:
    if len(sources) != len(targets) or bool(sources) == bool(tables):
        raise UserError(
            f"Pass both --{prefix}source and --{prefix}target, equally often, or else --{prefix}pairs. Received: "
            f"{len(sources)} --{prefix}source, {len(targets)} --{prefix}target, {len(tables)} --{prefix}pairs"
        )


def _add_model_options(
    arguments: dict[str, Any], assignments: Iterable[str], train_function: Callable[..., Any]
) -> dict[str, Any]:
    """Returns `arguments` together with each `--option NAME=VALUE`, which must not override any of them."""
    # `image_side` is a parameter both of `train_captioner` and of an architecture.
    reserved_names = set(inspect.signature(train_function).parameters) - {"image_side"}
    arguments = dict(arguments)
    for assignment in assignments:
        name, value = _parse_assignment(assignment)
        if name in reserved_names:
            raise UserError(f"`{name}` is not an option of the architecture. Received: --option {assignment}")
        if name in arguments:
            raise UserError(f"`{name}` was passed more than once. Received: --option {assignment}")
        arguments[name] = value
    return arguments


def _parse_assignment(assignment: str) -> tuple[str, Any]:
    name, separator, text = assignment.partition("=")
    if not separator:
        raise UserError(f"--option takes NAME=VALUE. Received: --option {assignment}")
    try:
        value = ast.literal_eval(text.capitalize())  # so that true, false and none are Python literals
    except (ValueError, SyntaxError):
        value = text
    return name.replace("-", "_"), value


def _format_flag(parameter_name: str) -> str:
    return f"--{parameter_name.replace('_', '-')}"
