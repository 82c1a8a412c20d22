"""Validates the edge lists of a batch of graphs, and flattens them into one graph."""

from typing import NamedTuple

from keras import ops

from keras_align.ops.masking import merge_masks
from keras_align.ops.validation import assert_valid, cast_indices, is_in_range
from keras_align.types import Tensor


class EdgeList(NamedTuple):
    """The edges of a batch, over one flat list of B·N nodes. Every index and label is in range."""

    sources: Tensor  # (B·E,)
    targets: Tensor  # (B·E,)
    labels: Tensor  # (B·E,), 0 for an edge that carries no message
    is_valid: Tensor  # (B,), false if the batch item had an index or a label out of range


def flatten_edges(
    edge_index: Tensor, edge_labels: Tensor | None, edge_mask: Tensor | None, nodes_mask: Tensor, num_relations: int
) -> EdgeList:
    """Validates and flattens edge lists. Self-loops, masked edges and the edges of masked nodes get the label 0.

    Args:
        edge_index: The source and the target of each edge, (B, E, 2) or (1, E, 2).
        edge_labels: (B, E) or (1, E), with 0 at padding. `None` gives every edge the label 1.
        edge_mask: Boolean (B, E) or (1, E), or `None`.
        nodes_mask: Boolean (B, N).
        num_relations: The largest valid label.
    """
    batch_size, node_count = ops.shape(nodes_mask)
    indices = cast_indices("edge_index", edge_index)
    labels = ops.ones_like(indices[:, :, 0]) if edge_labels is None else cast_indices("edge_labels", edge_labels)
    is_edge = merge_masks(ops.not_equal(labels, 0), edge_mask)

    indices = ops.where(ops.expand_dims(is_edge, 2), indices, 0)
    is_valid_index = is_in_range(indices, 0, node_count - 1)
    assert_valid("edge_index", indices, is_valid_index, "hold node indices from 0 to N - 1, where N is the node count")
    batch_offsets = ops.reshape(ops.arange(batch_size, dtype="int32") * node_count, (-1, 1, 1))
    flat_indices = ops.where(is_valid_index, indices, 0) + batch_offsets
    sources = flat_indices[:, :, 0]
    targets = flat_indices[:, :, 1]

    flat_nodes_mask = ops.reshape(ops.cast(nodes_mask, "int32"), (-1,))
    has_unmasked_nodes = ops.take(flat_nodes_mask, sources, axis=0) * ops.take(flat_nodes_mask, targets, axis=0) > 0
    labels = ops.where(merge_masks(is_edge, has_unmasked_nodes, ops.not_equal(sources, targets)), labels, 0)
    is_valid_label = is_in_range(labels, 0, num_relations)
    assert_valid("edge_labels", labels, is_valid_label, f"hold labels from 0 to num_relations={num_relations}")
    labels = ops.where(is_valid_label, labels, 0)

    is_valid = ops.logical_and(ops.all(is_valid_index, axis=(1, 2)), ops.all(is_valid_label, axis=1))
    return EdgeList(ops.reshape(sources, (-1,)), ops.reshape(targets, (-1,)), ops.reshape(labels, (-1,)), is_valid)
