"""`GCNRelationEncoder` on edge lists, against its matrix form and a loop over edges."""

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import ops

import keras_align as ka
from keras_align import layers as L
from support.autodiff import compute_gradients, convert_to_numpy
from support.conformance.parametrize import requires_tensorflow
from support.formulas import draw_normal, randomize_weights, sigmoid

RELATION_COUNT = 4
WIDTH = 6
NARROW_WIDTH = 3  # With fewer features than labels, the layer sums the label biases differently.


def build_layer(width=WIDTH, **options):
    layer = L.GCNRelationEncoder(RELATION_COUNT, **options)
    layer.build((None, None, width))
    randomize_weights(layer)
    return layer


def compute_reference(layer, nodes, edge_index, edge_labels):
    """Returns the output for one graph, whose edges all carry messages."""
    outgoing, incoming, self_loop = range(3)
    label_bias, gate_bias, message_kernel, gate_kernel = layer.get_weights()

    def compute_message(direction, sender, label):
        gate = sigmoid(sender @ gate_kernel[:, direction] + gate_bias[label])
        return gate * (sender @ np.split(message_kernel, 3, axis=1)[direction] + label_bias[label])

    total = np.array([node + compute_message(self_loop, node, 0) for node in nodes], "float64")
    for (source, target), label in zip(edge_index, edge_labels, strict=True):
        total[source] += compute_message(outgoing, nodes[target], label)
        total[target] += compute_message(incoming, nodes[source], label)
    return np.maximum(total, 0)


@pytest.mark.parametrize("width", [WIDTH, NARROW_WIDTH])
@settings(max_examples=6)
@given(batch_size=st.integers(1, 3), node_count=st.integers(1, 5), shares_graph=st.booleans(), seed=st.integers(0, 99))
def test_outputs_and_gradients_equal_the_matrix_form(width, batch_size, node_count, shares_graph, seed):
    rng = np.random.default_rng(seed)
    layer = build_layer(width)
    nodes = draw_normal(batch_size, node_count, width, seed=seed)
    nodes_mask = rng.random((batch_size, node_count)) < 0.8
    relations = rng.integers(0, RELATION_COUNT + 1, (1 if shares_graph else batch_size, node_count, node_count))
    pairs = rng.permutation(np.argwhere(np.ones((node_count, node_count))))
    edge_labels = relations[:, pairs[:, 0], pairs[:, 1]]
    edge_index = np.where(edge_labels[..., None] > 0, pairs, -7)  # The indices of padding may have any value.

    def compute_output_and_gradient(**graph):
        def encode(x):
            return layer(x, regions_mask=nodes_mask, **graph)

        return convert_to_numpy([encode(nodes), *compute_gradients(lambda x: encode(x) ** 2, nodes)])

    actual = compute_output_and_gradient(edge_index=edge_index, edge_labels=edge_labels)
    np.testing.assert_allclose(actual, compute_output_and_gradient(relations=relations), atol=1e-5, rtol=1e-5)


def test_each_repeated_edge_sends_a_message_and_self_loops_send_none():
    layer = build_layer()
    nodes = draw_normal(1, 3, WIDTH)
    edge_index = np.array([[[0, 1], [0, 1], [0, 1], [2, 1], [2, 2]]])
    edge_labels = np.array([[3, 3, 1, 4, 2]])
    expected = compute_reference(layer, nodes[0], edge_index[0, :4], edge_labels[0, :4])
    actual = convert_to_numpy(layer(nodes, edge_index=edge_index, edge_labels=edge_labels))
    np.testing.assert_allclose(actual[0], expected, atol=1e-5)


def test_empty_edge_list_leaves_only_the_self_loops():
    layer = build_layer()
    nodes = draw_normal(1, 3, WIDTH)
    actual = layer(nodes, edge_index=np.zeros((1, 0, 2), "int32"), edge_labels=np.zeros((1, 0), "int32"))
    np.testing.assert_allclose(convert_to_numpy(actual)[0], compute_reference(layer, nodes[0], [], []), atol=1e-5)


def test_labels_default_to_the_only_relation():
    layer = L.GCNRelationEncoder(1)
    nodes = draw_normal(1, 2, WIDTH)
    actual, expected = convert_to_numpy(
        [layer(nodes, edge_index=np.array([[[0, 1]]])), layer(nodes, np.array([[[0, 1], [0, 0]]]))]
    )
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_half_precision_sums_all_messages_of_a_high_degree_node():
    nodes = np.ones((1, 2, WIDTH), "float32")
    graph = {"edge_index": np.tile([0, 1], (1, 4000, 1)), "edge_labels": np.ones((1, 4000), "int32")}
    expected = convert_to_numpy(build_layer()(nodes, **graph))
    actual = convert_to_numpy(ops.cast(build_layer(dtype="mixed_bfloat16")(nodes, **graph), "float32"))
    np.testing.assert_allclose(actual, expected, atol=0.02 * expected.max())


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        ({}, r"either `relations`, or `edge_index`.*\[\]"),
        ({"edge_labels": [[1]]}, r"either.*\['edge_labels'\]"),
        ({"relations": [[[0, 1], [0, 0]]], "edge_index": [[[0, 1]]]}, r"either.*\['relations', 'edge_index'\]"),
        ({"edge_index": [[[0, 1]]]}, "`edge_labels` is required for num_relations=4"),
        ({"edge_index": [[[0.0, 1.0]]], "edge_labels": [[1]]}, "`edge_index` must have an integer dtype"),
        ({"edge_index": [[[0, 1, 0], [1, 0, 1]]], "edge_labels": [[1, 1, 1]]}, r"edge_index.shape=\(1, 2, 3\)"),
        ({"edge_index": [[[0, 1]]], "edge_labels": [[1, 1]]}, r"edge_labels.shape=\(1, 2\)"),
        ({"edge_index": [[[0, 2]]], "edge_labels": [[1]]}, r"edge_index\[0, 0, 1\]=2"),
    ],
)
def test_invalid_graph_raises(graph, message):
    with pytest.raises(ValueError, match=message):
        build_layer()(draw_normal(1, 2, WIDTH), **{name: np.array(value) for name, value in graph.items()})


@requires_tensorflow
def test_forward_and_backward_passes_allocate_no_tensor_per_node_pair():
    import tensorflow as tf

    layer = build_layer()

    @tf.function(autograph=False)
    def differentiate(nodes, edge_index, edge_labels):
        output = layer(nodes, edge_index=edge_index, edge_labels=edge_labels)
        return tf.gradients(output, [nodes, *(weight.value for weight in layer.weights)])

    specs = (tf.TensorSpec((1, 500, WIDTH)), tf.TensorSpec((1, 2000, 2), "int32"), tf.TensorSpec((1, 2000), "int32"))
    operations = differentiate.get_concrete_function(*specs).graph.get_operations()
    assert max(x.shape.num_elements() or 0 for operation in operations for x in operation.outputs) <= 2 * 2000 * WIDTH


@requires_tensorflow
@pytest.mark.parametrize(
    ("edge", "label", "name"),
    [
        pytest.param([0, -1], 1, "edge_index", marks=pytest.mark.integration),
        pytest.param([2, 0], 1, "edge_index", marks=pytest.mark.slow),
        pytest.param([0, 1], 5, "edge_labels", marks=pytest.mark.slow),
    ],
)
def test_out_of_range_value_is_rejected(edge, label, name):
    from support.execution_modes import assert_second_batch_item_is_rejected

    layer = build_layer()

    def encode(nodes, edge_index, edge_labels):
        return layer(nodes, edge_index=edge_index, edge_labels=edge_labels)

    inputs = (draw_normal(2, 2, WIDTH), np.array([[[0, 1]], [edge]]), np.array([[1], [label]]))
    assert_second_batch_item_is_rejected(encode, inputs, f"`{name}` must")


@requires_tensorflow
@pytest.mark.integration
def test_exports_accept_any_graph_size(tmp_path):
    from support.runtimes import FORMATS, load_export

    nodes = keras.Input((None, WIDTH), name="nodes")
    edge_index = keras.Input((None, 2), dtype="int32", name="edge_index")
    edge_labels = keras.Input((None,), dtype="int32", name="edge_labels")
    graph = {"edge_index": edge_index, "edge_labels": edge_labels}
    narrow_output = build_layer(NARROW_WIDTH)(nodes[..., :NARROW_WIDTH], **graph)
    output = ops.concatenate([build_layer()(nodes, **graph), narrow_output], axis=-1)
    model = keras.Model({x.name: x for x in (nodes, edge_index, edge_labels)}, {"output": output})
    ka.export(model, tmp_path)

    rng = np.random.default_rng(0)
    for format_name in FORMATS:
        run = load_export(tmp_path, format_name)
        for edge_count in (0, 300):
            inputs = {
                "nodes": draw_normal(2, 20, WIDTH),
                "edge_index": rng.integers(0, 20, (2, edge_count, 2), "int32"),
                "edge_labels": rng.integers(0, RELATION_COUNT + 1, (2, edge_count), "int32"),
            }
            expected = model(inputs)["output"]
            np.testing.assert_allclose(run(inputs)["output"], expected, atol=1e-5, rtol=1e-5, err_msg=format_name)
        if format_name != "saved_model":
            inputs["edge_index"][1, :, 0] = 20
            invalid_output = run(inputs)["output"]
            np.testing.assert_allclose(invalid_output[0], expected[0], atol=1e-5, rtol=1e-5)
            assert np.isnan(invalid_output[1]).all()
