"""`keras-align train-relations`."""

from pathlib import Path
from typing import Any

import click

from keras_align.cli.options import PATH
from keras_align.cli.training_options import SEED


@click.command("train-relations")
@click.option("--annotations", type=PATH, required=True, help="Relations in the JSON layout of the VRD dataset.")
@click.option("--out", "output_directory", type=PATH, required=True, help="The output directory: new or empty.")
@click.option("--epochs", type=int, help="Passes over the relations.  [default: 20]")
@click.option("--num-predicates", type=int, help="Number of most frequent predicates to learn.  [default: 20]")
@click.option("--none-ratio", type=float, help="Unrelated pairs per relation; more gives fewer edges.  [default: 2]")
@click.option("--seed", type=SEED, help="Seed of the split, the initial weights and the sampling.  [default: 0]")
def train_relations(annotations: Path, output_directory: Path, **options: Any) -> None:
    """Train the classifier of semantic relations."""
    from keras_align import training

    passed_options = {name: value for name, value in options.items() if value is not None}
    training.train_relations(annotations, output_directory, **passed_options)
    click.echo(f"Saved the classifier in {output_directory}", err=True)
