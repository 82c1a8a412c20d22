"""Geometry of boxes (B, N, 4), each x0, y0, x1, y1 in pixels. It is computed in float32: areas overflow float16."""

from typing import NamedTuple

from keras import ops

from keras_align.types import Tensor


class BoxCoordinates(NamedTuple):
    """The four coordinates of boxes, as separate tensors of one shape."""

    left: Tensor
    top: Tensor
    right: Tensor
    bottom: Tensor

    @property
    def area(self) -> Tensor:
        """The area of each box."""
        return (self.right - self.left) * (self.bottom - self.top)


def split_coordinates(boxes: Tensor) -> BoxCoordinates:
    """Splits `boxes` (B, N, 4) into four float32 tensors of shape (B, N, 1)."""
    return BoxCoordinates(*ops.split(ops.cast(boxes, "float32"), 4, axis=-1))


def split_pairwise_coordinates(boxes: Tensor) -> tuple[BoxCoordinates, BoxCoordinates]:
    """Returns the coordinates of `boxes` (B, N, 4) as (B, N, 1) and as (B, 1, N), which broadcast to all pairs."""
    row_boxes = split_coordinates(boxes)
    column_boxes = BoxCoordinates(*(ops.transpose(coordinate, (0, 2, 1)) for coordinate in row_boxes))
    return row_boxes, column_boxes


def normalize_boxes(boxes: Tensor, image_size: Tensor) -> Tensor:
    """Divides `boxes` (B, N, 4) by `image_size` (B, 2), given as width and height, and clips them to [0, 1]."""
    image_size = ops.maximum(ops.cast(image_size, "float32"), 1e-6)
    divisor = ops.expand_dims(ops.concatenate([image_size, image_size], axis=1), 1)
    normalized_boxes = ops.cast(boxes, "float32") / divisor
    return ops.minimum(ops.maximum(normalized_boxes, 0.0), 1.0)


def compute_signed_overlap(start: Tensor, end: Tensor, other_start: Tensor, other_end: Tensor) -> Tensor:
    """Returns the length of the intersection of two intervals, or minus their distance if they are disjoint."""
    return ops.minimum(end, other_end) - ops.maximum(start, other_start)


def compute_intersection_area(boxes: BoxCoordinates, other_boxes: BoxCoordinates) -> Tensor:
    """Returns the area of the intersection of `boxes` and `other_boxes`, which broadcast against each other."""
    width = compute_signed_overlap(boxes.left, boxes.right, other_boxes.left, other_boxes.right)
    height = compute_signed_overlap(boxes.top, boxes.bottom, other_boxes.top, other_boxes.bottom)
    return ops.relu(width) * ops.relu(height)


def compute_iou(boxes: BoxCoordinates, other_boxes: BoxCoordinates) -> Tensor:
    """Returns the intersection over union of `boxes` and `other_boxes`, which broadcast against each other."""
    return compute_iou_from_areas(compute_intersection_area(boxes, other_boxes), boxes.area, other_boxes.area)


def compute_iou_from_areas(intersection_area: Tensor, area: Tensor, other_area: Tensor) -> Tensor:
    """Returns the intersection over union of two boxes with the given areas, or 0 if their union is empty."""
    return intersection_area / ops.maximum(area + other_area - intersection_area, 1e-12)


def compute_pair_mask(mask: Tensor) -> Tensor:
    """Expands a boolean `mask` (B, N) to (B, N, N), true at [b, i, j] if i and j are both valid and i ≠ j."""
    indices = ops.arange(ops.shape(mask)[1], dtype="int32")
    is_off_diagonal = ops.not_equal(ops.reshape(indices, (1, -1, 1)), ops.reshape(indices, (1, 1, -1)))
    are_both_valid = ops.logical_and(ops.expand_dims(mask, 2), ops.expand_dims(mask, 1))
    return ops.logical_and(is_off_diagonal, are_both_valid)
