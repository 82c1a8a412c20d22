"""Embeds a detector's outputs for each region as one vector."""

from typing import Any

import keras
from keras import ops

from keras_align.arguments import require_positive, require_range
from keras_align.layers.base import Layer, declare_inputs, register
from keras_align.ops.boxes import normalize_boxes, split_coordinates
from keras_align.ops.validation import cast_indices, is_in_range
from keras_align.types import Shape, Tensor

_GEOMETRY_WIDTH = 5  # four coordinates and the area


@register
class RegionEmbedding(Layer):
    """Combines a region's features, box and class: `v = ReLU(W·[f; box; area] + b + p·E[class])`.

    The box and its area are normalized by the image size.
    (Anderson et al., 2018, "Bottom-Up and Top-Down Attention for Image Captioning", for the regions;
    Yao et al., 2017, "Boosting Image Captioning with Attributes", for the probabilities.)

    Args:
        width: The output width.
        num_classes: The number of detector classes. With 0, `classes` and `confidences` are ignored.
        **kwargs: Base layer arguments, such as `name` and `dtype`.

    Call arguments:
        features: The region features f.
        boxes: The boxes, as x0, y0, x1, y1 in pixels.
        image_size: The width and height of each image, in pixels.
        classes: Integer class ids from 1 to `num_classes`. 0 and any other id are the unknown class, which adds no
            class embedding.
        confidences: The detector's probability p of each class.
        features_mask: Boolean (B, N), false at padding. Defaults to the Keras mask of `features`.

    Returns:
        The region embeddings v.

    Shapes: `features` (B, N, C), `boxes` (B, N, 4), `image_size` (B, 2), `classes` and `confidences` (B, N)
    -> (B, N, width).

    >>> features, boxes, image_size = (np.ones(shape, "float32") for shape in [(2, 3, 5), (2, 3, 4), (2, 2)])
    >>> classes = np.ones((2, 3), "int32")
    >>> confidences = np.ones((2, 3), "float32")
    >>> ka.layers.RegionEmbedding(width=8, num_classes=80)(features, boxes, image_size, classes, confidences).shape
    TensorShape([2, 3, 8])
    """

    def __init__(self, width: int, num_classes: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        require_positive(width=width)
        require_range("num_classes", num_classes, minimum=0)
        self.width = width
        self.num_classes = num_classes
        self.autocast = False  # boxes stay in float32

    def build(self, features_shape: Shape) -> None:
        self.projection = self.build_dense(features_shape[-1] + _GEOMETRY_WIDTH, self.width, "projection")
        if self.num_classes:
            initializer = keras.initializers.RandomNormal(stddev=1.0)
            self.table = self.add_weight((self.num_classes, self.width), initializer, name="table")

    @declare_inputs(features="B N C", boxes="B N 4", image_size="B? 2", classes="B N: int32", confidences="B N")
    def call(
        self,
        features: Tensor,
        boxes: Tensor,
        image_size: Tensor,
        classes: Tensor,
        confidences: Tensor,
        features_mask: Tensor | None = None,
    ) -> Tensor:
        normalized_boxes = normalize_boxes(boxes, image_size)
        areas = split_coordinates(normalized_boxes).area
        inputs = [ops.cast(tensor, self.compute_dtype) for tensor in (features, normalized_boxes, areas)]
        output = self.projection(ops.concatenate(inputs, axis=-1))
        if self.num_classes:
            classes = cast_indices("classes", classes)
            is_known_class = is_in_range(classes, 1, self.num_classes)
            class_weights = ops.expand_dims(ops.where(is_known_class, ops.cast(confidences, "float32"), 0.0), -1)
            class_embeddings = ops.take(self.table, ops.where(is_known_class, classes - 1, 0), axis=0)
            output = output + ops.cast(class_weights, output.dtype) * ops.cast(class_embeddings, output.dtype)
        return ops.relu(output)
