"""`SemanticRelations` against the logits of its classifier."""

import numpy as np
import pytest

from keras_align import layers as L
from support.formulas import build_with_random_weights, softmax

BOXES = np.sort(np.random.default_rng(0).random((1, 6, 2, 2), "float32") * 50, axis=2).reshape(1, 6, 4)


def make_classifier():
    return L.RelationClassifier(["a", "b"], ["on", "by"], 8, 4)


def test_edge_has_the_best_predicate_unless_no_relation_is_likely():
    classes = np.array([[1, 2, 3, 9, 0, 1]])
    classifier = make_classifier()
    layer = build_with_random_weights(L.SemanticRelations(classifier, [2, 0, 1]), BOXES, classes)
    logits = classifier(BOXES, np.array([[2, 0, 1, 0, 0, 2]])).numpy()[0]
    # Shift the "none" logit so that half of the pairs have an edge.
    edge_log_odds = np.log(np.exp(logits[..., 1:]).sum(-1)) - logits[..., 0]
    bias_shift = np.array([np.median(edge_log_odds), 0, 0], "float32")
    classifier.to_logits.bias.assign_add(bias_shift)
    probabilities = softmax(logits + bias_shift)
    has_edge = (probabilities[..., 0] < 0.5) & ~np.eye(6, dtype=bool)
    expected = np.where(has_edge, probabilities[..., 1:].argmax(-1) + 1, 0)
    np.testing.assert_array_equal(layer(BOXES, classes)[0], expected)
    assert not layer.trainable_weights


@pytest.mark.parametrize("class_id", [-1, 3])
def test_class_ids_outside_the_classifier_range_raise(class_id):
    with pytest.raises(ValueError, match=rf"class_ids\[1\]={class_id}"):
        L.SemanticRelations(make_classifier(), [1, class_id])
