"""Pools region features from a backbone's feature grid."""

from typing import Any

import numpy as np
from keras import ops

from keras_align.errors import UserError
from keras_align.layers.base import Layer, declare_inputs, register
from keras_align.ops.boxes import BoxCoordinates, compute_intersection_area, normalize_boxes, split_coordinates
from keras_align.types import Shape, Tensor

_BOX_MARGIN = 1e-3  # a fraction of the image size, so that an empty box still overlaps the cell that contains it


@register
class RegionPooling(Layer):
    """Averages a grid of features over each box: `r_n = Σ_c w_nc·f_c / Σ_c w_nc`.

    The weight w_nc is the area of the intersection of box n and grid cell c, or the value of `masks` there.
    (Dai et al., 2015, "Convolutional Feature Masking for Joint Object and Stuff Segmentation".)

    Args:
        **kwargs: Base layer arguments, such as `name` and `dtype`.

    Call arguments:
        boxes: The boxes, as x0, y0, x1, y1 in pixels.
        image_size: The width and height of each image, in pixels.
        features: A feature grid that covers the whole image. Its rows, columns and channels must be static.
        masks: Optional instance masks: the fraction of each grid cell that the region's instance covers. A region
            whose instance mask is empty is pooled over its box.
        boxes_mask: Boolean (B, N), false at padding. Defaults to the Keras mask of `boxes`.

    Returns:
        The region features r.

    Shapes: `boxes` (B, N, 4), `image_size` (B, 2), `features` (B, rows, columns, C), `masks` (B, N, rows, columns)
    -> (B, N, C).

    >>> features = np.array([[[[1.0], [3.0]]]], "float32")
    >>> boxes = np.array([[[0, 0, 5, 9], [0, 0, 10, 9]]], "float32")
    >>> ka.layers.RegionPooling()(boxes, np.array([[10, 9]], "float32"), features).numpy().round(2).ravel()
    array([1., 2.], dtype=float32)
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.autocast = False  # boxes stay in float32

    def build(self, boxes_shape: Shape, features_shape: Shape) -> None:
        if None in features_shape[1:]:
            raise UserError(
                f"`features` must have static rows, columns and channels. Received: features.shape={features_shape}"
            )

    @declare_inputs(boxes="B N 4", image_size="B? 2", features="B? rows columns C", masks="B N rows columns")
    def call(
        self,
        boxes: Tensor,
        image_size: Tensor,
        features: Tensor,
        masks: Tensor | None = None,
        boxes_mask: Tensor | None = None,
    ) -> Tensor:
        _, row_count, column_count, channels = features.shape
        left, top, right, bottom = split_coordinates(normalize_boxes(boxes, image_size))
        enlarged_boxes = BoxCoordinates(
            left - _BOX_MARGIN, top - _BOX_MARGIN, right + _BOX_MARGIN, bottom + _BOX_MARGIN
        )
        weights = compute_intersection_area(enlarged_boxes, _compute_cell_boxes(row_count, column_count))
        if masks is not None:
            mask_weights = ops.reshape(ops.cast(masks, "float32"), ops.shape(weights))
            has_instance = ops.sum(mask_weights, axis=2, keepdims=True) > 0.0
            weights = ops.where(has_instance, mask_weights, weights)
        weights = weights / ops.maximum(ops.sum(weights, axis=2, keepdims=True), 1e-12)
        cell_features = ops.reshape(features, (-1, row_count * column_count, channels))
        return ops.matmul(ops.cast(weights, self.compute_dtype), ops.cast(cell_features, self.compute_dtype))


def _compute_cell_boxes(row_count: int, column_count: int) -> BoxCoordinates:
    """Returns the normalized boxes of the grid cells in row-major order. Each coordinate is (rows·columns,)."""
    rows, columns = np.indices((row_count, column_count), "float32").reshape(2, -1)
    return BoxCoordinates(
        columns / column_count, rows / row_count, (columns + 1) / column_count, (rows + 1) / row_count
    )
