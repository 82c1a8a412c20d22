"""The spatial graph of an image's regions."""

from typing import Any

from keras import ops

from keras_align.layers.base import Layer, declare_inputs, register
from keras_align.ops.boxes import BoxCoordinates, compute_iou, compute_pair_mask, split_pairwise_coordinates
from keras_align.ops.masking import get_mask_or_ones
from keras_align.types import Tensor

_NO_EDGE = 0
_CONTAINS = 1
_INSIDE = 2
_OVERLAPS = 3  # the labels of the eight directions follow


@register
class SpatialRelations(Layer):
    """Labels the edge i → j by the first of these rules that boxes i and j satisfy.

    - 1: i strictly contains j.
    - 2: j strictly contains i.
    - 3: their IoU is at least 0.5, or their centers coincide.
    - `3 + ⌈θ / 45°⌉`, from 4 to 11: their centers are less than half the image's diagonal apart. θ in (0°, 360°] is the
      angle of `center_j − center_i`, with the y axis pointing down.
    - 0: otherwise.

    `NAMES[label - 1]` describes i relative to j.
    (Yao et al., 2018, "Exploring Visual Relationship for Image Captioning", section 3.3.)

    Args:
        **kwargs: Base layer arguments, such as `name` and `dtype`.

    Call arguments:
        boxes: The boxes, as x0, y0, x1, y1 in pixels.
        image_size: The width and height of each image, in pixels.
        boxes_mask: Boolean (B, N), false at padding. Defaults to the Keras mask of `boxes`.

    Returns:
        The int32 edge labels for a `GCNRelationEncoder`, which are 0 on the diagonal and for masked regions.

    Shapes: `boxes` (B, N, 4), `image_size` (B, 2) -> (B, N, N).

    >>> boxes = np.array([[[0, 0, 50, 50], [10, 10, 20, 20]]], "float32")
    >>> ka.layers.SpatialRelations()(boxes, np.array([[100, 100]], "float32")).numpy().tolist()
    [[[0, 1], [2, 0]]]
    """

    NAMES = ("contains", "inside", "overlaps", "left of", *["above"] * 2, *["right of"] * 2, *["below"] * 2, "left of")

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.autocast = False  # boxes stay in float32

    @declare_inputs(boxes="B N 4", image_size="B? 2")
    def call(self, boxes: Tensor, image_size: Tensor, boxes_mask: Tensor | None = None) -> Tensor:
        source, target = split_pairwise_coordinates(boxes)
        # Twice the offset between the centers, so it is compared with the whole diagonal.
        dx = (target.left + target.right) - (source.left + source.right)
        dy = (target.top + target.bottom) - (source.top + source.bottom)
        squared_distance = ops.square(dx) + ops.square(dy)
        squared_diagonal = ops.reshape(ops.sum(ops.square(ops.cast(image_size, "float32")), axis=1), (-1, 1, 1))
        is_overlapping = ops.logical_or(compute_iou(source, target) >= 0.5, squared_distance <= 0.0)

        # The rules are applied from the lowest priority to the highest.
        labels = ops.where(squared_distance < squared_diagonal, _OVERLAPS + _compute_octant(dx, dy), _NO_EDGE)
        labels = ops.where(is_overlapping, _OVERLAPS, labels)
        labels = ops.where(_contains_box(target, source), _INSIDE, labels)
        labels = ops.where(_contains_box(source, target), _CONTAINS, labels)
        labels = ops.where(compute_pair_mask(get_mask_or_ones(boxes, boxes_mask)), labels, _NO_EDGE)
        return ops.cast(labels, "int32")

    def compute_mask(self, boxes: Tensor, previous_mask: Tensor | None = None) -> None:
        return None


def _contains_box(outer: BoxCoordinates, inner: BoxCoordinates) -> Tensor:
    contains_horizontally = ops.logical_and(outer.left < inner.left, inner.right < outer.right)
    contains_vertically = ops.logical_and(outer.top < inner.top, inner.bottom < outer.bottom)
    return ops.logical_and(contains_horizontally, contains_vertically)


def _compute_octant(dx: Tensor, dy: Tensor) -> Tensor:
    """Returns `⌈θ / 45°⌉`. Comparisons, unlike an arctangent, give the same result on a boundary in every runtime."""
    exceeds_180_degrees = ops.logical_or(dy < 0.0, ops.logical_and(dy <= 0.0, dx > 0.0))
    dx = ops.where(exceeds_180_degrees, -dx, dx)
    dy = ops.where(exceeds_180_degrees, -dy, dy)
    exceeds_boundaries = (dy > dx, dx < 0.0, -dx > dy)  # 45°, 90° and 135°
    boundary_count = sum(ops.cast(exceeds_boundary, "int32") for exceeds_boundary in exceeds_boundaries)
    return 1 + 4 * ops.cast(exceeds_180_degrees, "int32") + boundary_count
