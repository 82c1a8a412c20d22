"""The semantic graph of an image's regions."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from keras import ops

from keras_align.arguments import require_range
from keras_align.layers.base import Layer, declare_inputs, register
from keras_align.layers.vision.relation_classifier import RelationClassifier
from keras_align.ops.boxes import compute_pair_mask
from keras_align.ops.masking import get_mask_or_ones
from keras_align.ops.validation import cast_indices, is_in_range
from keras_align.types import Shape, Tensor


@register
class SemanticRelations(Layer):
    """Labels the edge i → j with a trained classifier's most probable predicate if `P(none) < 0.5`, and else with 0.

    (Yao et al., 2018, "Exploring Visual Relationship for Image Captioning", section 3.2.)

    Args:
        classifier: A trained `RelationClassifier`. This layer freezes it.
        class_ids: The classifier's class id for each detector class 1, 2, ..., as `ka.data.relation_class_ids` returns.
        **kwargs: Base layer arguments, such as `name` and `dtype`.

    Call arguments:
        boxes: The boxes, as x0, y0, x1, y1.
        classes: Integer detector class ids from 1 to `len(class_ids)`. 0 and any other id are the unknown class.
        boxes_mask: Boolean (B, N), false at padding. Defaults to the Keras mask of `boxes`.

    Returns:
        The int32 edge labels for a `GCNRelationEncoder`, which are 0 on the diagonal and for masked regions.

    Shapes: `boxes` (B, N, 4), `classes` (B, N) -> (B, N, N).

    >>> classifier = ka.layers.RelationClassifier(["person", "horse"], ["ride", "near"])
    >>> ka.layers.SemanticRelations(classifier, [2, 0, 1])(np.ones((1, 2, 4), "float32"), np.array([[3, 1]])).shape
    TensorShape([1, 2, 2])
    """

    def __init__(self, classifier: RelationClassifier, class_ids: Sequence[int], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        for index, class_id in enumerate(class_ids):
            require_range(f"class_ids[{index}]", class_id, minimum=0, maximum=len(classifier.class_names))
        self.classifier = classifier
        self.class_ids = [int(class_id) for class_id in class_ids]
        self.autocast = False  # boxes stay in float32

    def build(self, boxes_shape: Shape, classes_shape: Shape) -> None:
        if not self.classifier.built:
            self.classifier.build(boxes_shape, classes_shape)
        self.classifier.trainable = False

    @declare_inputs(boxes="B N 4", classes="B N: int32")
    def call(self, boxes: Tensor, classes: Tensor, boxes_mask: Tensor | None = None) -> Tensor:
        classes = cast_indices("classes", classes)
        classes = ops.where(is_in_range(classes, 1, len(self.class_ids)), classes, 0)
        classifier_classes = ops.take(np.array([0, *self.class_ids], "int32"), classes, axis=0)
        probabilities = ops.softmax(ops.cast(self.classifier(boxes, classifier_classes), "float32"))
        none_probability, predicate_probabilities = ops.split(probabilities, [1], axis=-1)
        _, best_predicate = ops.top_k(predicate_probabilities, 1)
        labels = ops.squeeze(ops.where(none_probability < 0.5, ops.cast(best_predicate, "int32") + 1, 0), -1)
        return ops.where(compute_pair_mask(get_mask_or_ones(boxes, boxes_mask)), labels, 0)

    def compute_mask(self, boxes: Tensor, previous_mask: Tensor | None = None) -> None:
        return None
