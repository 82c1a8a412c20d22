"""Classifies the relation between two regions from their boxes and classes."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_align.arguments import require_positive
from keras_align.layers.base import Layer, declare_inputs, register
from keras_align.ops.boxes import compute_iou_from_areas, compute_signed_overlap
from keras_align.ops.masking import zero_padding
from keras_align.ops.validation import assert_valid, cast_indices, fill_invalid_with_nan, is_in_range
from keras_align.types import Shape, Tensor

_GEOMETRY_WIDTH = 19
_MIN_RELATIVE_SIZE = 1e-3  # the lower bound on a box's side, as a fraction of the union box's


@register
class RelationClassifier(Layer):
    """Computes logits over `predicates` and "none" for each ordered pair of regions.

    `logits[i, j] = W₃·relu(W₂·relu(W₁·[s_i; o_j; s_i ⊙ o_j; g_ij] + b₁) + b₂) + b₃`, where s and o embed the classes of
    the subject i and the object j. The geometry g is relative to the union box of the pair, so the logits are invariant
    to translation and scale, and independent of the other regions.
    (After Yao et al., 2018, "Exploring Visual Relationship for Image Captioning", whose classifier uses visual features
    instead of classes and boxes.)

    Args:
        class_names: The object classes. Class 0 is unknown, and class k is `class_names[k - 1]`.
        predicates: The relation names. Label 0 is "none", and label k is `predicates[k - 1]`.
        width: The width of the hidden layers.
        embedding_width: The width of the class embeddings.
        **kwargs: Base layer arguments, such as `name` and `dtype`.

    Call arguments:
        boxes: The boxes, as x0, y0, x1, y1.
        classes: Integer class ids from 0 to `len(class_names)`. Any other id raises an error; under XLA, ONNX and
            LiteRT, which cannot raise, the logits of that region's pairs are NaN.
        boxes_mask: Boolean (B, N), false at padding. Defaults to the Keras mask of `boxes`.

    Returns:
        The logits, with the subject on axis 1 and the object on axis 2, without a Keras mask.

    Shapes: `boxes` (B, N, 4), `classes` (B, N) -> (B, N, N, len(predicates) + 1).

    >>> boxes = np.array([[[40, 10, 80, 90], [20, 50, 110, 120]]], "float32")
    >>> ka.layers.RelationClassifier(["person", "horse"], ["ride", "near"])(boxes, np.array([[1, 2]])).shape
    TensorShape([1, 2, 2, 3])
    """

    def __init__(
        self,
        class_names: Sequence[str],
        predicates: Sequence[str],
        width: int = 128,
        embedding_width: int = 32,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        require_positive(predicates=len(predicates), width=width, embedding_width=embedding_width)
        self.class_names = list(class_names)
        self.predicates = list(predicates)
        self.width = width
        self.embedding_width = embedding_width
        self.autocast = False  # boxes stay in float32

    def build(self, boxes_shape: Shape = (), classes_shape: Shape = ()) -> None:
        table_shape = (len(self.class_names) + 1, self.embedding_width)
        initializer = keras.initializers.RandomNormal(stddev=0.1)
        self.subjects = self.add_weight(table_shape, initializer, name="subjects")
        self.objects = self.add_weight(table_shape, initializer, name="objects")
        self.from_subject = self.build_dense(self.embedding_width, self.width, "from_subject", use_bias=False)
        self.from_object = self.build_dense(self.embedding_width, self.width, "from_object", use_bias=False)
        self.from_pair = self.build_dense(self.embedding_width + _GEOMETRY_WIDTH, self.width, "from_pair")
        self.hidden = self.build_dense(self.width, self.width, "hidden", activation="relu")
        self.to_logits = self.build_dense(self.width, len(self.predicates) + 1, "to_logits")

    @declare_inputs(boxes="B N 4", classes="B N: int32")
    def call(self, boxes: Tensor, classes: Tensor, boxes_mask: Tensor | None = None) -> Tensor:
        classes = zero_padding(classes, boxes_mask)
        return self.score_pairs(
            ops.expand_dims(boxes, 2),
            ops.expand_dims(classes, 2),
            ops.expand_dims(boxes, 1),
            ops.expand_dims(classes, 1),
        )

    def score_pairs(
        self, subject_box: Tensor, subject_class: Tensor, object_box: Tensor, object_class: Tensor
    ) -> Tensor:
        """Computes the logits of selected pairs. The leading axes of the subject and the object are broadcast.

        Args:
            subject_box: The boxes of the subjects, (..., 4).
            subject_class: The class ids of the subjects, (...).
            object_box: The boxes of the objects, (..., 4).
            object_class: The class ids of the objects, (...).

        Returns:
            The logits, (..., len(predicates) + 1).
        """
        subject_embedding, is_valid_subject = self._embed_classes(self.subjects, subject_class)
        object_embedding, is_valid_object = self._embed_classes(self.objects, object_class)
        geometry = _compute_pair_geometry(ops.cast(subject_box, "float32"), ops.cast(object_box, "float32"))
        geometry = ops.cast(geometry, self.compute_dtype)
        pair_features = ops.concatenate([subject_embedding * object_embedding, geometry], axis=-1)
        x = self.from_pair(pair_features) + self.from_subject(subject_embedding) + self.from_object(object_embedding)
        logits = self.to_logits(self.hidden(ops.relu(x)))
        return fill_invalid_with_nan(logits, ops.logical_and(is_valid_subject, is_valid_object))

    def compute_mask(self, boxes: Tensor, previous_mask: Tensor | None = None) -> None:
        return None  # a mask over regions does not apply to pairs

    def _embed_classes(self, table: Tensor, classes: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the rows of `table` for `classes`, and whether each class id is in range."""
        classes = cast_indices("classes", classes)
        class_count = len(self.class_names)
        is_valid = is_in_range(classes, 0, class_count)
        assert_valid("classes", classes, is_valid, f"hold ids from 0 to len(class_names)={class_count}")
        embeddings = ops.take(table, ops.where(is_valid, classes, 0), axis=0)
        return ops.cast(embeddings, self.compute_dtype), is_valid


def _compute_pair_geometry(subject_box: Tensor, object_box: Tensor) -> Tensor:
    """Returns the geometry features (..., `_GEOMETRY_WIDTH`) of two boxes (..., 4), relative to their union box."""
    subject_min, subject_max = ops.split(subject_box, 2, axis=-1)
    object_min, object_max = ops.split(object_box, 2, axis=-1)
    union_min = ops.minimum(subject_min, object_min)
    union_size = ops.maximum(subject_max, object_max) - union_min
    longest_side = ops.maximum(ops.max(union_size, axis=-1, keepdims=True), 1e-6)
    union_size = ops.maximum(union_size, _MIN_RELATIVE_SIZE * longest_side)

    corners = [(corner - union_min) / union_size for corner in (subject_min, subject_max, object_min, object_max)]
    subject_min, subject_max, object_min, object_max = corners
    subject_size = ops.maximum(subject_max - subject_min, _MIN_RELATIVE_SIZE)
    object_size = ops.maximum(object_max - object_min, _MIN_RELATIVE_SIZE)
    signed_overlap = compute_signed_overlap(subject_min, subject_max, object_min, object_max)
    subject_area = _compute_area(subject_size)
    object_area = _compute_area(object_size)
    intersection_area = _compute_area(ops.relu(signed_overlap))

    centered_corners = [2 * corner - 1 for corner in corners]
    iou = compute_iou_from_areas(intersection_area, subject_area, object_area)
    area_ratios = [intersection_area / subject_area, intersection_area / object_area, iou]
    log_sizes = [ops.log(subject_size), ops.log(object_size), ops.log(union_size / longest_side)]
    return ops.concatenate([*centered_corners, signed_overlap, *area_ratios, *log_sizes], axis=-1)


def _compute_area(size: Tensor) -> Tensor:
    width, height = ops.split(size, 2, axis=-1)
    return width * height
