"""A figure of a captioner's attention over the image, with one panel per word."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image

from keras_align.errors import UserError
from keras_align.plots.caption_panels import Relation, draw_image, draw_overview, draw_region_attention, set_title
from keras_align.plots.fonts import prepare_labels
from keras_align.plots.saving import save_figure
from keras_align.types import FilePath

MAX_WORDS = 100
_MAX_COLUMNS = 5
_PANEL_INCHES = 1.9
_TITLE_INCHES = 0.32
_THUMBNAIL_SIDE = 480


def plot_caption(
    image: Image.Image,
    words: Sequence[str],
    weights: np.ndarray,
    path: FilePath,
    boxes: np.ndarray | None = None,
    names: Sequence[str] | None = None,
    relations: Sequence[Relation] | None = None,
) -> Figure:
    """Plots one panel per word, highlighted where the word's attention is high relative to its maximum.

    Args:
        image: The captioned image.
        words: The caption's words, at most 100.
        weights: (words, rows, columns) for a grid over the whole image, or (words, N) with `boxes`.
        path: The output file.
        boxes: (N, 4) as x0, y0, x1, y1 in the image's pixels. They are also drawn in a larger overview panel.
        names: The label of each box.
        relations: `(subject's box index, object's box index, label)`, most important first. Five pairs are drawn.

    Returns:
        The saved figure.
    """
    weights = np.asarray(weights, np.float32)
    relations = relations or ()
    _validate_arguments(words, weights, boxes, names, relations)
    if names is None:
        names = [] if boxes is None else ["region"] * len(boxes)
    labels, text_style = prepare_labels([*words, *names, *(label for _, _, label in relations)])
    remaining_labels = iter(labels)
    words = [next(remaining_labels) for _ in words]
    names = [next(remaining_labels) for _ in names]
    relations = [(subject, object_, next(remaining_labels)) for subject, object_, _ in relations]
    scale = _THUMBNAIL_SIDE / max(image.size)
    width = max(1, round(scale * image.width))
    height = max(1, round(scale * image.height))
    thumbnail = np.asarray(image.convert("RGB").resize((width, height), Image.Resampling.LANCZOS)) / 255
    figure, panels, overview = _create_layout(len(words), height / width, has_overview=boxes is not None)
    for panel, word in zip(panels, words, strict=True):
        set_title(panel, word)

    if boxes is None:
        for panel, grid in zip(panels, weights, strict=True):
            heat_map = Image.fromarray(grid).resize((width, height), Image.Resampling.BICUBIC)
            draw_image(panel, thumbnail, np.asarray(heat_map))
    else:
        assert overview is not None
        boxes = np.clip(np.reshape(boxes, (-1, 4)) * scale, 0, (width, height, width, height))
        for panel, word_weights in zip(panels, weights, strict=True):
            draw_region_attention(panel, thumbnail, word_weights, boxes, names)
        draw_overview(overview, thumbnail, weights.sum(axis=0), boxes, names, relations)
    for axes in figure.axes:
        for text in (axes.title, *axes.texts):
            text.set(**text_style)
    save_figure(figure, path)
    return figure


def _validate_arguments(
    words: Sequence[str],
    weights: np.ndarray,
    boxes: np.ndarray | None,
    names: Sequence[str] | None,
    relations: Sequence[Relation],
) -> None:
    box_count = 0 if boxes is None else len(boxes)
    if boxes is None and (weights.ndim != 3 or len(weights) != len(words)):
        raise UserError(f"`weights` must have shape ({len(words)}, h, w). Received: weights.shape={weights.shape}")
    if boxes is not None and weights.shape != (len(words), box_count):
        raise UserError(f"`weights` must have shape {len(words), box_count}. Received: weights.shape={weights.shape}")
    if not 0 < len(words) <= MAX_WORDS:
        raise UserError(f"`words` must have 1 to {MAX_WORDS} entries. Received: len(words)={len(words)}")
    if names is not None and len(names) != box_count:
        raise UserError(f"`names` must have one entry per box, {box_count}. Received: len(names)={len(names)}")
    for relation in relations:
        if not all(0 <= box_index < box_count for box_index in relation[:2]):
            raise UserError(f"`relations` has a box index outside [0, {box_count}). Received: {relation}")


def _create_layout(panel_count: int, aspect_ratio: float, has_overview: bool) -> tuple[Figure, list[Axes], Axes | None]:
    """Returns the figure, its word panels in reading order, and the wider overview panel to their left."""
    row_count = max(math.ceil(panel_count / _MAX_COLUMNS), 2 if has_overview else 1)
    panel_columns = math.ceil(panel_count / row_count)
    overview_columns = min(row_count, 3) if has_overview else 0
    column_count = overview_columns + panel_columns
    aspect_ratio = min(max(aspect_ratio, 0.4), 1.6)
    panel_width = _PANEL_INCHES / max(1, aspect_ratio) ** 0.5
    panel_height = panel_width * aspect_ratio + _TITLE_INCHES
    figure = Figure(figsize=(panel_width * column_count, panel_height * row_count), layout="constrained")
    grid = figure.add_gridspec(row_count, column_count)
    panels = [
        figure.add_subplot(grid[index // panel_columns, overview_columns + index % panel_columns])
        for index in range(panel_count)
    ]
    overview = figure.add_subplot(grid[:, :overview_columns], anchor="N") if has_overview else None
    return figure, panels, overview
