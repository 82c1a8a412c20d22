"""`keras-align import`."""

import dataclasses
from pathlib import Path

import click

from keras_align.cli.options import PATH
from keras_align.errors import UserError


@click.command("import")
@click.argument("name_or_directory")
@click.option("--out", "output_directory", type=PATH, required=True, help="The run directory: new or empty.")
@click.option(
    "--source-prefix", default="", metavar="TEXT", help='Put before every source, such as "summarize: " or ">>fra<<".'
)
@click.option(
    "--source", "sources", type=PATH, multiple=True, help="Source sentences for `export --shortlist`. Repeatable."
)
@click.option("--target", "targets", type=PATH, multiple=True, help="Their translations; one per --source.")
def import_checkpoint(
    name_or_directory: str,
    output_directory: Path,
    source_prefix: str,
    sources: tuple[Path, ...],
    targets: tuple[Path, ...],
) -> None:
    """Import a pretrained T5 or Marian model as a run, from a directory or by its Hugging Face name."""
    if len(sources) != len(targets):
        raise UserError(
            f"Pass --source and --target equally often. Received: {len(sources)} --source, {len(targets)} --target"
        )

    from keras_align.data import ParallelText
    from keras_align.training import import_run
    from keras_align.training.tasks.sentence_pairs import ConcatenatedPairs

    pairs = ConcatenatedPairs(list(map(ParallelText, sources, targets))) if sources else None
    model = import_run(name_or_directory, output_directory, source_prefix, pairs)
    options = ", ".join(f"{name}={value}" for name, value in dataclasses.asdict(model.search).items() if value)
    click.echo(f"Search defaults: {options}", err=True)
    click.echo(f"Saved the {model.name} model, of {model.count_params():,} parameters, in {output_directory}", err=True)
