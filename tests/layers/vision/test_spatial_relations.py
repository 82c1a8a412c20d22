"""`SpatialRelations` against a scalar implementation of its rules."""

import math

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import keras_align as ka
from keras_align import layers as L

EXAMPLE_BOXES = {
    "reference": [0, 0, 40, 40],
    "nested": [9, 9, 20, 20],
    "overlapping": [0, 0, 40, 30],
    "distant": [180, 180, 199, 199],
    "point": [60, 20, 60, 20],
}
BOXES = np.array([list(EXAMPLE_BOXES.values())], "float32")
IMAGE_SIZE = np.array([[200, 200]], "float32")
REVERSE_EDGE_LABELS = np.array([0, 2, 1, 3, 8, 9, 10, 11, 4, 5, 6, 7])


def contains_box(outer, inner):
    return (outer[:2] < inner[:2]).all() and (inner[2:] < outer[2:]).all()


def compute_area(box):
    return max(0, box[2] - box[0]) * max(0, box[3] - box[1])


def compute_expected_label(source, target, image_diagonal):
    if contains_box(source, target):
        return 1
    if contains_box(target, source):
        return 2
    intersection = compute_area([*np.maximum(source, target)[:2], *np.minimum(source, target)[2:]])
    union = compute_area(source) + compute_area(target) - intersection
    dx, dy = (target[:2] + target[2:] - source[:2] - source[2:]) / 2
    if (intersection and intersection / union >= 0.5) or dx == dy == 0:
        return 3
    angle = round(math.degrees(math.atan2(dy, dx)) % 360, 9) or 360
    return 3 + math.ceil(angle / 45) if math.hypot(dx, dy) < image_diagonal / 2 else 0


@given(st.lists(st.tuples(*[st.integers(0, 6)] * 4), min_size=2, max_size=6))
def test_labels_match_reference_and_reverse_edges_are_consistent(corners_and_sizes):
    boxes = np.array([[x, y, x + width, y + height] for x, y, width, height in corners_and_sizes], "float32")
    labels = L.SpatialRelations()(boxes[None], np.array([[6, 8]], "float32")).numpy()[0]
    expected = np.array([[compute_expected_label(source, target, 10) for target in boxes] for source in boxes])
    np.fill_diagonal(expected, 0)
    np.testing.assert_array_equal(labels, expected)
    np.testing.assert_array_equal(REVERSE_EDGE_LABELS[labels], labels.T)


def test_labels_and_names_of_example_boxes():
    labels = L.SpatialRelations()(BOXES, IMAGE_SIZE).numpy()[0]
    assert labels[0].tolist() == [0, 1, 3, 0, 11]
    assert labels[:, 0].tolist() == [0, 2, 3, 0, 7]
    assert L.SpatialRelations.NAMES[labels[0, 4] - 1] == "left of"
    assert L.SpatialRelations.NAMES[labels[4, 0] - 1] == "right of"


@pytest.mark.integration
def test_graph_encoder_composes_with_a_transformer_decoder():
    boxes = keras.Input((None, 4))
    image_size = keras.Input((2,))
    memory = L.GCNRelationEncoder(11)(keras.layers.Masking()(boxes), L.SpatialRelations()(boxes, image_size))
    decoder = L.TransformerDecoder(L.TokenEmbedding(9, 4), [L.TransformerDecoderBlock(1, 4)], L.SinusoidalEncoding())
    captioner = ka.Seq2Seq(keras.Model([boxes, image_size], memory), decoder)
    caption = captioner.generate([BOXES, np.array([[200, 200]])], beam_size=1, max_length=3)
    assert np.isfinite(caption["scores"]).all()
    assert caption["alignment"][0, 0, 0].sum() == pytest.approx(1)
