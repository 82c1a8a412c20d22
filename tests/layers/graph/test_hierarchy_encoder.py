"""The tree that `HierarchyEncoder` derives from boxes."""

import numpy as np

from keras_align import layers as L
from keras_align.layers.graph.hierarchy_encoder import compute_parents
from support.formulas import draw_normal

EXAMPLE_BOXES = {
    "hand": [0, 0, 2, 3],
    "person": [0, 0, 9, 9],
    "distant": [20, 20, 30, 30],
    "arm": [0, 0, 3, 6],
    "below_min_overlap": [25, 25, 26, 26],
}
BOXES = np.array([list(EXAMPLE_BOXES.values())], "float32")


def test_parents_of_nested_and_distant_boxes():
    parents = compute_parents(BOXES, np.ones((1, 5), bool), min_overlap=0.1).numpy()[0]
    assert parents.tolist() == [-1, 4, 0, 0, 2, 0, 1, 2, 3, 4, 5]


def test_output_is_equivariant_to_region_order():
    regions = draw_normal(1, 5, 3)
    instances = draw_normal(1, 5, 3, seed=1)
    order = [3, 0, 4, 2, 1]
    layer = L.HierarchyEncoder(2, return_image=True)
    expected_regions, expected_image = layer(regions, instances, BOXES)
    actual_regions, actual_image = layer(regions[:, order], instances[:, order], BOXES[:, order])
    np.testing.assert_allclose(actual_regions, expected_regions.numpy()[:, order], atol=1e-5)
    np.testing.assert_allclose(actual_image, expected_image, atol=1e-5)
