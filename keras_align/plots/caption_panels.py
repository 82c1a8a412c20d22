"""Drawing the panels of `plot_caption`. Images are RGB arrays from 0 to 1, and boxes are in their pixels."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle

Relation = tuple[int, int, str]  # subject's box index, object's box index, label

_HIGHLIGHT_RGB = np.array([1.0, 0.84, 0.04])
_MAX_RELATIONS = 5
_MAX_LABELED_BOXES = 6  # unless more take part in the drawn relations
_COLORS = "#ffd60a #4cc9f0 #ff7aa8 #80ed99 #ff9f45 #c8b6ff #5eead4 #f1faa0 #ffb4a2 #a9c5ff".split()  # noqa: SIM905
_UNLABELED_COLOR = "#ffffff70"


def set_title(axes: Axes, title: str) -> None:
    axes.set_title(title, fontsize=13, pad=4)


def draw_image(axes: Axes, image: np.ndarray, heat_map: np.ndarray | None = None, opacity: float = 0.55) -> None:
    """Draws `image`, with a highlight of this `opacity` where `heat_map` is near its maximum."""
    if heat_map is not None:
        intensity = np.clip(heat_map / max(heat_map.max(), 1e-9), 0, 1)[..., None]
        # Yellow on dimmed gray is visible on both bright and dark images.
        background = 0.08 + 0.5 * image.mean(axis=-1, keepdims=True)
        highlight = (1 - opacity) * image + opacity * _HIGHLIGHT_RGB
        image = (1 - intensity) * background + intensity * highlight
    axes.imshow(np.clip(image, 0, 1), extent=(0, image.shape[1], image.shape[0], 0))
    axes.set_axis_off()


def draw_region_attention(
    axes: Axes, image: np.ndarray, weights: np.ndarray, boxes: np.ndarray, names: Sequence[str]
) -> None:
    """Highlights each box by its weight, and outlines and labels the box with the largest weight."""
    heat_map = np.zeros(image.shape[:2])
    for weight, (x0, y0, x1, y1) in zip(weights, boxes.round().astype(int), strict=True):
        heat_map[y0:y1, x0:x1] += weight
    draw_image(axes, image, heat_map, opacity=0.15)
    if weights.any():
        top_index = int(weights.argmax())
        _draw_box(axes, boxes[top_index], _COLORS[0], line_width=1.6)
        label = f"{names[top_index]} {weights[top_index]:.0%}"
        _draw_label(axes, (0.02, 0.02), label, _COLORS[0], transform=axes.transAxes, va="bottom")


def draw_overview(
    axes: Axes,
    image: np.ndarray,
    weights: np.ndarray,
    boxes: np.ndarray,
    names: Sequence[str],
    relations: Sequence[Relation],
) -> None:
    """Outlines every box, and colors and labels those that are in a relation or have the largest `weights`."""
    relations = _select_relations(relations)
    related_indices = list(dict.fromkeys(index for relation in relations for index in relation[:2]))
    other_indices = [int(index) for index in np.argsort(-weights, kind="stable") if index not in related_indices]
    labeled_indices = [*related_indices, *other_indices][: max(len(related_indices), _MAX_LABELED_BOXES)]
    labels = {}
    for index in labeled_indices:
        same_name_indices = [other for other in labeled_indices if names[other] == names[index]]
        suffix = f" {same_name_indices.index(index) + 1}" if len(same_name_indices) > 1 else ""
        labels[index] = names[index] + suffix
    colors = dict(zip(labeled_indices, _COLORS, strict=False))

    draw_image(axes, image)
    set_title(axes, "regions and relations" if relations else "regions" if labels else "no regions")
    for index, box in enumerate(boxes):
        _draw_box(axes, box, colors.get(index, _UNLABELED_COLOR), line_width=1.8 if index in colors else 0.7)
    positions = _compute_label_positions(boxes[labeled_indices], *image.shape[:2])
    for index, position in zip(labeled_indices, positions, strict=True):
        _draw_label(axes, tuple(position), labels[index], colors[index], va="top")

    centers = (boxes[:, :2] + boxes[:, 2:]) / 2
    for subject, object_, _ in relations:
        geometry = {"arrowstyle": "simple,head_length=0.7,head_width=0.7", "connectionstyle": "arc3,rad=0.25"}
        style = {"facecolor": colors[subject], "edgecolor": "black", "linewidth": 0.5, "shrinkA": 0, "shrinkB": 0}
        axes.annotate("", centers[object_], centers[subject], arrowprops=geometry | style, fontsize=13)
    # Labels on the arrows would overlap where boxes are nested, so they are listed below the image.
    legend = [f"{labels[subject]}  →  {label}  →  {labels[object_]}" for subject, object_, label in relations]
    axes.text(0, -0.02, "\n".join(legend), transform=axes.transAxes, va="top", fontsize=10)


def _select_relations(relations: Sequence[Relation]) -> list[Relation]:
    """Returns the first relation of each of the first few pairs of different boxes."""
    relation_by_pair: dict[frozenset[int], Relation] = {}
    for relation in relations:
        if relation[0] != relation[1] and len(relation_by_pair) < _MAX_RELATIONS:
            relation_by_pair.setdefault(frozenset(relation[:2]), relation)
    return list(relation_by_pair.values())


def _compute_label_positions(boxes: np.ndarray, height: int, width: int) -> list[np.ndarray]:
    """Returns a position above each box's top left corner, moved down until it overlaps no earlier label."""
    label_height = 0.045 * max(height, width)
    positions: list[np.ndarray] = []
    for box in boxes:
        position = np.clip(box[:2] - (0, 0.8 * label_height), 2, (0.86 * width, height))
        while any((np.abs(position - other) < (3 * label_height, 0.8 * label_height)).all() for other in positions):
            position = position + (0, label_height)
        positions.append(position)
    return positions


def _draw_box(axes: Axes, box: np.ndarray, color: str, line_width: float) -> None:
    x0, y0, x1, y1 = box
    axes.add_patch(Rectangle((x0, y0), x1 - x0, y1 - y0, fill=False, edgecolor=color, linewidth=line_width))


def _draw_label(axes: Axes, position: tuple[float, ...], text: str, color: str, **text_properties: Any) -> None:
    background = {"facecolor": color, "edgecolor": "none", "pad": 1.2}
    axes.text(position[0], position[1], text, fontsize=8.5, bbox=background, zorder=4, **text_properties)
