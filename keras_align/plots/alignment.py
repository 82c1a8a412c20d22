"""A heat map of an attention matrix."""

from collections.abc import Collection, Sequence

import numpy as np
from matplotlib.figure import Figure

from keras_align.errors import UserError
from keras_align.plots.fonts import prepare_labels
from keras_align.plots.saving import save_figure
from keras_align.runtime.tokenizer import Tokenizer
from keras_align.runtime.translation import Translation
from keras_align.text.piece_groups import group_byte_pieces
from keras_align.types import FilePath

MAX_LABELS = 200  # per axis; the image's memory grows with the product of both counts
_INCHES_PER_TOKEN = 0.3


def plot_alignment(
    alignment: np.ndarray,
    source: Sequence[str],
    target: Sequence[str],
    path: FilePath,
    links: Collection[tuple[int, int]] = (),
) -> Figure:
    """Plots an attention matrix.

    Args:
        alignment: Weights (T, S) from 0 to 1, which may be padded.
        source: The column labels, at most 200.
        target: The row labels, at most 200.
        path: The output file.
        links: `(source index, target index)` pairs to mark with a dot.

    Returns:
        The saved figure.
    """
    if max(len(source), len(target)) > MAX_LABELS:
        raise UserError(f"Cannot plot {len(source)} by {len(target)} tokens; the limit is {MAX_LABELS} per axis.")
    labels, text_style = prepare_labels([*source, *target])
    source_labels = labels[: len(source)]
    target_labels = labels[len(source) :]
    figure = Figure(figsize=_INCHES_PER_TOKEN * np.array([len(source), len(target)]))
    axes = figure.add_axes((0, 0, 1, 1))  # the labels lie outside the figure, so long ones cannot shrink the cells
    image = axes.imshow(alignment[: len(target), : len(source)], cmap="Blues", vmin=0, vmax=1)
    axes.set_xticks(range(len(source)), source_labels, rotation=60, ha="left", rotation_mode="anchor", **text_style)
    axes.set_yticks(range(len(target)), target_labels, **text_style)
    axes.xaxis.tick_top()
    if links:
        columns, rows = zip(*links, strict=True)
        axes.scatter(columns, rows, s=14, color="darkorange")
    colorbar_axes = axes.inset_axes((len(source), -0.5, 0.5, len(target)), transform=axes.transData)
    figure.colorbar(image, colorbar_axes, label="attention")
    save_figure(figure, path)
    return figure


def plot_translation(translation: Translation, tokenizer: Tokenizer, path: FilePath) -> Figure:
    """Plots the alignment of a translation.

    Args:
        translation: A result of `Translator.stream`.
        tokenizer: The translator's tokenizer.
        path: The output file.

    Returns:
        The saved figure.
    """
    if not translation.outputs:
        raise UserError("A blank line has no alignment.")
    target_ids = translation.outputs["ids"][: translation.outputs["lengths"]].tolist()
    alignment = translation.outputs["alignment"][: len(target_ids), : len(translation.source_ids)]
    if not alignment.any():
        raise UserError("This model's decoder has no attention, so there is nothing to plot.")
    source = group_byte_pieces(translation.source_ids, tokenizer.source)
    target = group_byte_pieces(target_ids, tokenizer.target)
    merged_alignment = target.compute_mean_matrix() @ alignment @ source.compute_sum_matrix().T
    return plot_alignment(merged_alignment, source.labels, target.labels, path)
