"""`GCNRelationEncoder` against a loop over edges."""

import numpy as np
import pytest
import tensorflow as tf

from keras_align import layers as L
from support.execution_modes import assert_second_batch_item_is_rejected
from support.formulas import build_with_random_weights, draw_normal, sigmoid

OUTGOING, INCOMING, SELF_LOOP = range(3)


@pytest.mark.parametrize("residual", [True, False])
def test_matches_loop_over_edges(residual):
    regions = draw_normal(1, 5, 3)
    relations = np.random.default_rng(0).integers(0, 5, (1, 5, 5))
    layer = build_with_random_weights(L.GCNRelationEncoder(4, residual=residual), regions, relations)
    message_kernels = np.split(layer.messages.kernel.numpy(), 3, axis=1)
    gate_kernels = layer.gates.kernel.numpy().T

    def compute_message(direction, sender, label):
        gate = sigmoid(gate_kernels[direction] @ sender + layer.gate_bias.numpy()[label])
        return gate * (sender @ message_kernels[direction] + layer.label_bias.numpy()[label])

    valid_regions = regions[0, :4]
    expected = np.array([compute_message(SELF_LOOP, region, 0) + residual * region for region in valid_regions])
    for source, target in np.argwhere(relations[0, :4, :4] * ~np.eye(4, dtype=bool)):
        expected[source] += compute_message(OUTGOING, valid_regions[target], relations[0, source, target])
        expected[target] += compute_message(INCOMING, valid_regions[source], relations[0, source, target])

    # The masked region, its edges and the diagonal may hold any value.
    regions[0, 4] = np.nan
    relations[0, 4] = 99
    np.fill_diagonal(relations[0], -1)
    actual = layer(regions, relations, regions_mask=np.arange(5)[None] < 4)
    np.testing.assert_allclose(actual[0, :4], np.maximum(expected, 0), atol=1e-5)


def test_forward_and_backward_passes_allocate_no_feature_vector_per_pair():
    layer = L.GCNRelationEncoder(11)
    layer.build((2, 50, 64), (2, 50, 50))

    @tf.function(autograph=False)
    def compute_gradients(regions, relations):
        return tf.gradients(layer(regions, relations), [regions, *(weight.value for weight in layer.weights)])

    graph = compute_gradients.get_concrete_function(tf.zeros((2, 50, 64)), tf.zeros((2, 50, 50), "int32")).graph
    tensors = [tensor for operation in graph.get_operations() for tensor in operation.outputs]
    assert max(tensor.shape.num_elements() or 0 for tensor in tensors) <= 2 * 50 * 50 * 12


def test_float_adjacency_raises():
    with pytest.raises(ValueError, match="`relations` must.*relations.dtype=float32"):
        L.GCNRelationEncoder(1)(draw_normal(1, 4, 3), np.full((1, 4, 4), 0.25, "float32"))


def test_boolean_adjacency_equals_label_one():
    layer = L.GCNRelationEncoder(1)
    regions = draw_normal(1, 4, 3)
    adjacency = draw_normal(1, 4, 4) > 0
    np.testing.assert_array_equal(layer(regions, adjacency), layer(regions, adjacency.astype("int32")))


@pytest.mark.parametrize("label", [-1, 5])
@pytest.mark.integration
def test_out_of_range_label_is_rejected(label):
    relations = np.array([[[0, 4], [1, 0]], [[0, label], [1, 0]]], "int32")
    assert_second_batch_item_is_rejected(L.GCNRelationEncoder(4), (draw_normal(2, 2, 3), relations), "`relations` must")
