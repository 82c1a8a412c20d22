"""Encodes an image as a tree of its regions and their instances."""

from typing import Any

from keras import ops

from keras_align.arguments import require_range
from keras_align.layers.base import Layer, declare_inputs, register
from keras_align.layers.graph.tree_lstm import TreeLSTM
from keras_align.ops.boxes import compute_iou, compute_pair_mask, split_pairwise_coordinates
from keras_align.ops.masking import get_mask_or_ones, masked_mean
from keras_align.types import Nest, Shape, Tensor


def compute_parents(boxes: Tensor, mask: Tensor, min_overlap: float) -> Tensor:
    """Computes the tree of a `HierarchyEncoder`. Node 0 is the image, followed by N regions and their N instances.

    Args:
        boxes: The boxes of the regions, (B, N, 4).
        mask: Boolean (B, N), false at padding.
        min_overlap: The IoU that a region and its parent region must exceed.

    Returns:
        The index of each node's parent, (B, 2N + 1), which is −1 for the image.
    """
    child_boxes, parent_boxes = split_pairwise_coordinates(boxes)
    region_indices = ops.arange(ops.shape(boxes)[1], dtype="int32")
    # Equal areas are ordered by index, so that there is no cycle.
    has_lower_index = ops.reshape(region_indices, (1, 1, -1)) < ops.reshape(region_indices, (1, -1, 1))
    wins_tie = ops.logical_and(parent_boxes.area >= child_boxes.area, has_lower_index)
    is_larger = ops.logical_or(parent_boxes.area > child_boxes.area, wins_tie)
    is_candidate = ops.logical_and(is_larger, compute_pair_mask(mask))
    best_iou, best_index = ops.top_k(ops.where(is_candidate, compute_iou(child_boxes, parent_boxes), 0.0), 1)

    image_parent = ops.zeros((ops.shape(boxes)[0], 1), "int32") - 1
    region_parents = ops.squeeze(ops.where(best_iou > min_overlap, ops.cast(best_index, "int32") + 1, 0), -1)
    instance_parents = ops.zeros_like(region_parents) + region_indices + 1
    return ops.concatenate([image_parent, region_parents, instance_parents], axis=1)


@register
class HierarchyEncoder(Layer):
    """Runs a `TreeLSTM` over an image, its regions r and the segmented instance m of each region.

    A region's parent is the larger region with the highest IoU, if that exceeds `min_overlap`, and otherwise the image,
    whose input is `W·[r̄; m̄]` for the means r̄ and m̄. An instance is a leaf under its region.
    (Yao et al., 2019, "Hierarchy Parsing for Image Captioning".)

    Args:
        units: The state width of the `TreeLSTM`.
        min_overlap: The IoU that a region and its parent region must exceed, at least 0.
        return_image: Whether to also return the image vector.

    Call arguments:
        regions: The region features r.
        instances: The instance features m.
        boxes: The boxes of the regions, as x0, y0, x1, y1.
        regions_mask: Boolean (B, N), false at padding. Defaults to the Keras mask of `regions`.

    Returns:
        `[h_i; r_i; m_i]` for each region i. With `return_image`, a tuple of that and the image vector
        `[h_image; r̄; m̄]`, which is the `memory` of an `UpDownDecoder`.

    Shapes: `regions` and `instances` (B, N, D), `boxes` (B, N, 4) -> (B, N, units + 2D); image vector (B, units + 2D).

    >>> features = np.ones((1, 2, 8), "float32")
    >>> boxes = np.array([[[0, 0, 9, 9], [1, 1, 6, 6]]], "float32")
    >>> ka.layers.HierarchyEncoder(units=3)(features, features, boxes).shape
    TensorShape([1, 2, 19])
    """

    def __init__(self, units: int, min_overlap: float = 0.1, return_image: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        require_range("min_overlap", min_overlap, minimum=0)
        self.units = units
        self.min_overlap = min_overlap
        self.return_image = return_image
        self.autocast = False  # boxes stay in float32
        self.tree_lstm = TreeLSTM(units, dtype=self.dtype_policy, name="tree_lstm")

    def build(self, regions_shape: Shape) -> None:
        width = regions_shape[-1]
        self.image = self.build_dense(2 * width, width, "image", use_bias=False)
        self.tree_lstm.build(regions_shape)

    @declare_inputs(regions="B N D", instances="B N D", boxes="B N 4")
    def call(self, regions: Tensor, instances: Tensor, boxes: Tensor, regions_mask: Tensor | None = None) -> Nest:
        regions = ops.cast(regions, self.compute_dtype)
        instances = ops.cast(instances, self.compute_dtype)
        regions_mask = get_mask_or_ones(regions, regions_mask)
        features = ops.concatenate([regions, instances], axis=-1)
        mean_features = masked_mean(features, regions_mask)
        image_node = ops.expand_dims(self.image(mean_features), 1)

        nodes = ops.concatenate([image_node, regions, instances], axis=1)
        nodes_mask = ops.concatenate([get_mask_or_ones(image_node, None), regions_mask, regions_mask], axis=1)
        parents = compute_parents(boxes, regions_mask, self.min_overlap)
        node_states = self.tree_lstm(nodes, parents, nodes_mask=nodes_mask)

        region_node_indices = ops.arange(ops.shape(regions)[1], dtype="int32") + 1
        encoded_regions = ops.concatenate([ops.take(node_states, region_node_indices, axis=1), features], axis=-1)
        if not self.return_image:
            return encoded_regions
        image_vector = ops.concatenate([ops.take(node_states, 0, axis=1), mean_features], axis=-1)
        return encoded_regions, image_vector
