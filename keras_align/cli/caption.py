"""`keras-align caption`."""

import collections
import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from keras_align.cli.options import PATH, add_search_options, provider_option, seed_option
from keras_align.cli.plotting import PLOT_SUFFIXES, require_replaceable
from keras_align.cli.reporting import ProgressBar
from keras_align.errors import UserError

if TYPE_CHECKING:
    from keras_align.runtime.captioner import Caption, Captioner

_logger = logging.getLogger(__name__)


@click.command()
@click.argument("model_path", metavar="MODEL", type=PATH)
@click.argument("image_paths", metavar="IMAGE...", nargs=-1, required=True)
@click.option(
    "--regions",
    "region_paths",
    type=PATH,
    multiple=True,
    help="For a region model: a file with the images' regions. Repeat the option for several files.",
)
@add_search_options
@seed_option
@provider_option
@click.option("--plot", "plot_path", type=PATH, help="Plot the attention to this directory, or one image's to a file.")
def caption(
    model_path: Path,
    image_paths: tuple[str, ...],
    region_paths: tuple[Path, ...],
    search: dict[str, Any],
    seed: int | None,
    provider: str | None,
    plot_path: Path | None,
) -> None:
    """Print each image's path, a tab and its caption.

    MODEL is a run, a .keras file or an export, as for `translate`. An invalid image gives an empty caption, a message
    and exit status 1; all other images are captioned.
    """
    from keras_align.loading import load_captioner
    from keras_align.runtime.console import terminate_on_interrupt, write_caption

    plot_paths = _choose_plot_paths(plot_path, image_paths) if plot_path else {}
    captioner = load_captioner(model_path, provider=provider, **search)
    region_inputs = None
    if region_paths:
        from keras_align.data import RegionInputs, read_regions

        region_inputs = RegionInputs(read_regions(region_paths), captioner.inputs, captioner.metadata)
    failed_plot_count = 0
    with terminate_on_interrupt(), ProgressBar("Captioning", "image", lambda: len(image_paths)) as progress:
        for index, result in enumerate(captioner.stream(image_paths, region_inputs, seed)):
            image_path = image_paths[index]
            with progress.suspend():
                write_caption(image_path, result)
            progress.advance()
            if result.error is not None:
                continue
            if region_inputs and not region_inputs.file.covers(image_path):
                _logger.warning("--regions has no regions for %s, so the whole image is one region.", image_path)
            if plot_paths:
                try:
                    _save_plot(image_path, result, captioner, plot_paths[image_path])
                except (UserError, OSError) as error:  # the remaining images still get their captions
                    _logger.error("%s was not plotted: %s", image_path, error)
                    failed_plot_count += 1
    if failed_plot_count:
        raise UserError(f"--plot failed for {failed_plot_count} of {len(image_paths)} images.")


def _save_plot(image_path: str, result: "Caption", captioner: "Captioner", plot_path: Path) -> None:
    from keras_align.plots import plot_caption_result
    from keras_align.runtime.images import read_image

    if not result.text:
        _logger.warning("The caption of %s is empty, so there is nothing to plot.", image_path)
        return
    plot_caption_result(read_image(image_path), result, captioner, plot_path)


def _choose_plot_paths(plot_path: Path, image_paths: tuple[str, ...]) -> dict[str, Path]:
    """Returns the output file for each image's plot. Images with the same file name get a numeric suffix."""
    require_replaceable(plot_path)
    if plot_path.suffix.lower() in PLOT_SUFFIXES:
        if len(image_paths) > 1:
            raise UserError(f"For several images, --plot must be a directory. Received: {plot_path}")
        return {image_paths[0]: plot_path}
    if plot_path.suffix.lower() in (".jpg", ".jpeg"):
        raise UserError(
            f"--plot must be a directory, or end in one of {', '.join(PLOT_SUFFIXES)}. Received: {plot_path}"
        )
    name_counts = collections.Counter(Path(image_path).name for image_path in image_paths)
    plot_paths = {}
    for position, image_path in enumerate(image_paths, start=1):
        name = Path(image_path).name
        unique_name = f"{name}.{position}" if name_counts[name] > 1 else name
        plot_paths[image_path] = plot_path / f"{unique_name}.attention.png"
        require_replaceable(plot_paths[image_path])
    return plot_paths
