"""Graph optimizations that move computation and weights across loop boundaries. None changes the results."""

import onnx_ir as ir
from onnx_ir.passes import common

from keras_align.exporting.onnx.attention_fusion import OPSET as ATTENTION_OPSET
from keras_align.exporting.onnx.attention_fusion import fuse_attention
from keras_align.exporting.onnx.graph_utils import get_producer_inputs, get_subgraphs, is_movable
from keras_align.exporting.onnx.rewrites import apply_peephole_rewrites, transpose_before_row_selection
from keras_align.exporting.quantization import MIN_QUANTIZED_SIZE

_MAX_SMALL_CONSTANT_SIZE = 16  # elements; covers shapes, axes and scalars


def simplify(model: ir.Model, opset: int | None = None) -> None:
    """Optimizes `model`, and leaves every constant in the main graph, where all uses of a weight are visible.

    Args:
        model: The model to change.
        opset: The newest opset whose operators a fusion may introduce, or `None` for no limit.
    """
    _lift_constants(model)
    common.TopologicalSortPass()(model)
    _bypass_identities(model.graph)
    apply_peephole_rewrites(model.graph)
    _lift_constants(model)
    _hoist_loop_invariants(model.graph)
    common.RemoveUnusedNodesPass()(model)
    if opset is None or opset >= ATTENTION_OPSET:
        fuse_attention(model)
    common.RemoveUnusedNodesPass()(model)
    transpose_before_row_selection(model.graph)
    _lift_constants(model)
    common.TopologicalSortPass()(model)
    _hoist_loop_invariants(model.graph)
    _eliminate_common_subexpressions(model.graph)
    common.RemoveUnusedNodesPass()(model)


def move_constants_into_loops(model: ir.Model) -> None:
    """Moves each constant into the subgraph that uses it: ONNX Runtime prepacks and fuses only within one graph."""
    common.RemoveUnusedNodesPass()(model)
    _lift_constants(model)
    _move_constant_nodes(model.graph)
    _copy_initializers(model.graph)
    common.IdentityEliminationPass()(model)
    common.OutputFixPass()(model)
    common.NameFixPass()(model)
    common.RemoveUnusedNodesPass()(model)  # last, because it omits an optional output by clearing its name


def _move_constant_nodes(graph: ir.Graph) -> None:
    """Moves each node that depends only on initializers into the subgraph that holds all of its consumers."""
    constants = set(graph.initializers.values())
    constant_nodes = []
    for node in graph:
        if node.inputs and all(value in constants for value in node.inputs) and is_movable(node):
            constants.update(node.outputs)
            constant_nodes.append(node)
    for node in reversed(constant_nodes):
        subgraph, *other_graphs = {consumer.graph for output in node.outputs for consumer in output.consumers()}
        if not other_graphs and subgraph is not graph and subgraph is not None:
            graph.remove(node)
            subgraph.insert_before(subgraph[0], node)


def _copy_initializers(graph: ir.Graph) -> None:
    """Gives each subgraph a local copy of its initializers, except for large ones that several graphs use."""
    for name, value in list(graph.initializers.items()):
        assert value.const_value is not None
        consumer_graphs = list(dict.fromkeys(consumer.graph for consumer in value.consumers()))
        if len(consumer_graphs) > 1 and value.const_value.size > _MAX_SMALL_CONSTANT_SIZE:
            continue
        for graph_index, subgraph in enumerate(consumer_graphs):
            if subgraph is graph or subgraph is None:
                continue
            local_value = ir.val(f"{name}/{graph_index}", value.dtype, value.shape, const_value=value.const_value)
            subgraph.register_initializer(local_value)
            for consumer, input_index in tuple(value.uses()):
                if consumer.graph is subgraph:
                    consumer.replace_input_with(input_index, local_value)


def _lift_constants(model: ir.Model) -> None:
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    common.LiftSubgraphInitializersToMainGraphPass()(model)
    # Merges tables too, such as each layer's position buckets, but no weight that may be quantized.
    common.DeduplicateInitializersPass(size_limit=MIN_QUANTIZED_SIZE - 1)(model)


def _bypass_identities(graph: ir.Graph) -> None:
    """Leaves in use only the `Identity` nodes that produce graph outputs."""
    for node in graph.all_nodes():
        if node.op_type == "Identity":
            for consumer, input_index in tuple(node.outputs[0].uses()):
                consumer.replace_input_with(input_index, node.inputs[0])


def _hoist_loop_invariants(graph: ir.Graph) -> None:
    """Moves out of each loop the nodes whose inputs no iteration changes.

    tf2onnx makes even the weights loop-carried variables. Read from the outer scope instead, they are constants that
    the runtime prepacks once, and computations on them or on the decoder's context run once.
    """
    for loop in list(graph):
        for subgraph in get_subgraphs(loop):
            _hoist_loop_invariants(subgraph)
        if loop.op_type != "Loop":
            continue
        (body,) = get_subgraphs(loop)
        loop = _remove_invariant_loop_variables(graph, loop, body)
        for node in list(body):
            if is_movable(node) and not any(value is not None and value.graph is body for value in node.inputs):
                body.remove(node)
                graph.insert_before(loop, node)


def _remove_invariant_loop_variables(graph: ir.Graph, loop: ir.Node, body: ir.Graph) -> ir.Node:
    """Replaces `loop` with one that lacks the variables that its body returns unchanged, and returns that."""
    # Variable i is the loop's input i + 2 and output i, and the body's input i + 2 and output i + 1.
    invariant_indices = [
        index
        for index in range(len(loop.inputs) - 2)
        if body.inputs[index + 2]
        in (body.outputs[index + 1], *get_producer_inputs(body.outputs[index + 1], "Identity"))
    ]
    inputs = list(loop.inputs)
    outputs = list(loop.outputs)
    for index in reversed(invariant_indices):
        initial_value = inputs.pop(index + 2)
        assert initial_value is not None
        body.outputs.pop(index + 1)
        body.inputs.pop(index + 2).replace_all_uses_with(initial_value)
        outputs.pop(index).replace_all_uses_with(initial_value)
    new_loop = ir.node("Loop", inputs, loop.attributes, num_outputs=len(outputs), name=loop.name)
    ir.convenience.replace_nodes_and_values(graph, loop, [loop], [new_loop], outputs, new_loop.outputs)
    return new_loop


def _eliminate_common_subexpressions(graph: ir.Graph) -> None:
    """Computes equal expressions once, such as the shapes and masks that every layer derives, in subgraphs too."""
    first_nodes: dict[tuple[object, ...], ir.Node] = {}
    for node in graph:
        for subgraph in get_subgraphs(node):
            _eliminate_common_subexpressions(subgraph)
        if not is_movable(node):
            continue
        attributes = [ir.to_proto(node.attributes[name]).SerializeToString() for name in sorted(node.attributes)]
        key = (node.op_type, len(node.outputs), *map(id, node.inputs), *attributes)
        first_node = first_nodes.setdefault(key, node)
        if first_node is not node:
            ir.convenience.replace_all_uses_with(node.outputs, first_node.outputs)
