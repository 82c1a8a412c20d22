"""`keras-align export`."""

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

from keras_align.cli.options import PATH, SEARCH_OPTIONS, add_search_options, split_sentences_option
from keras_align.errors import UserError


@click.command()
@click.argument("model_path", metavar="RUN", type=PATH)
@click.option("--out", "output_directory", type=PATH, required=True, help="The export directory.")
@click.option("--format", "formats", multiple=True, metavar="saved_model|onnx|litert", help="[default: all three]")
@click.argument("extra_formats", nargs=-1, metavar="")  # so that `--format a b` equals `--format a --format b`
@click.option(
    "--sample", "sample_path", type=PATH, help="Real inputs to verify on: a .npy file, or a .npz file by input name."
)
@click.option("--quantize", metavar="int8|float16", help="Store ONNX and LiteRT weights in 8 or 16 bits.")
@click.option(
    "--tolerance", type=float, help="The largest accepted difference from Keras.  [default: depends on --quantize]"
)
@click.option("--opset", type=int, help="The ONNX opset, from 18 to 23; 18 suits older runtimes.  [default: 18 or 23]")
@click.option(
    "--static-shape",
    type=(int, int),
    metavar="BATCH LENGTH",
    help="Fix the batch size and the size of every other dynamic axis; longer input is rejected.",
)
@click.option(
    "--input-shape",
    "input_shapes",
    type=(str, str),
    multiple=True,
    metavar="NAME SIZE,SIZE,...",
    help="Like --static-shape, for inputs of different lengths. Repeat it for each input.",
)
@click.option(
    "--ids-only", is_flag=True, help="Omit the tokenizer from the SavedModel, which then needs no tensorflow-text."
)
@add_search_options
@click.option("--shortlist", is_flag=True, help="Score only the tokens that the run's lexicon lists for each source.")
@split_sentences_option
def export(
    model_path: Path,
    output_directory: Path,
    formats: tuple[str, ...],
    extra_formats: tuple[str, ...],
    sample_path: Path | None,
    quantize: str | None,
    tolerance: float | None,
    opset: int | None,
    static_shape: tuple[int, int] | None,
    input_shapes: tuple[tuple[str, str], ...],
    ids_only: bool,
    search: dict[str, Any],
    shortlist: bool,
    split_sentences: bool | None,
) -> None:
    """Export a run directory, or any model in a .keras file, and verify each export against Keras."""
    formats += extra_formats
    if formats and "saved_model" not in formats:
        _reject_options("the saved_model format", {"--ids-only": ids_only or None})
    if formats and "onnx" not in formats:
        _reject_options("the onnx format", {"--opset": opset})
    if set(formats) == {"saved_model"}:
        _reject_options("the onnx and litert formats", {"--quantize": quantize})
    if static_shape and input_shapes:
        raise UserError("Pass either --static-shape or --input-shape, not both.")
    shapes_by_name = {name: _parse_shape(sizes) for name, sizes in input_shapes}
    sample = None if sample_path is None else _read_sample(sample_path)

    from keras_align import exporting
    from keras_align.models import Seq2Seq, with_shortlist
    from keras_align.training.run_directory import load_lexicon, open_model

    model = open_model(model_path)
    if not isinstance(model, Seq2Seq):
        search_options = {SEARCH_OPTIONS[name][0]: value for name, value in search.items()}
        _reject_options("a Seq2Seq", {**search_options, "--ids-only": ids_only or None})
    if not isinstance(model, Seq2Seq) or not model.source_spec.is_text or model.tokenizer is None:
        text_options = {"--split-sentences/--no-split-sentences": split_sentences, "--shortlist": shortlist or None}
        _reject_options("a translator with a tokenizer", text_options)
    if shortlist:
        model = with_shortlist(model, *load_lexicon(model_path))
    paths = exporting.export(
        model,
        output_directory,
        formats or exporting.FORMATS,
        sample=sample,
        quantize=quantize,
        static_shape=shapes_by_name or static_shape,
        ids_only=ids_only,
        tolerance=tolerance,
        verbose=True,
        split_sentences=split_sentences,
        opset=opset,
        **search,
    )
    for path in paths.values():
        click.echo(path)


def _read_sample(path: Path) -> Any:
    import numpy as np

    with path.open("rb") as file:
        try:
            content = np.load(file, allow_pickle=False)
            return content if isinstance(content, np.ndarray) else dict(content)
        except (ValueError, EOFError, zipfile.BadZipFile):
            raise UserError(f"--sample must be a .npy or .npz file without Python objects. Received: {path}") from None


def _parse_shape(sizes: str) -> tuple[int, ...]:
    try:
        return tuple(int(size) for size in sizes.split(","))
    except ValueError:
        raise UserError(f"--input-shape takes sizes separated by commas, such as 8,64. Received: {sizes}") from None


def _reject_options(scope: str, values: Mapping[str, object]) -> None:
    """Raises `UserError` for an option in `values` that was given, meaning not `None`."""
    for option, value in values.items():
        if value is not None:
            raise UserError(f"{option} applies only to {scope}.")
