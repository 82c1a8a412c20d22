"""Applies the lowering rules to a traced function. It edits a copy of the graph, and patches nothing in Keras."""

import uuid
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from keras_align.exporting.lowering.nodes import Node, NodeList, list_node_lists
from keras_align.exporting.lowering.rules import Rule, get_rules

_GRADIENT_ATTRIBUTE = "_gradient_op_type"
_XLA_ATTRIBUTE = "_XlaMustCompile"


def lower_operations(traced: Any, format_name: str) -> Any:
    """Replaces the operations that a format's converter lacks or converts incorrectly, in loops and branches too.

    Args:
        traced: A concrete function of tensor arguments.
        format_name: "onnx" or "litert".

    Returns:
        A concrete function with the same signature and results, or `traced` itself if no rule applies. It is for a
        converter: its loop bodies are not registered for eager execution.
    """
    rules = get_rules(format_name)
    graph_def = traced.graph.as_graph_def(add_shapes=True)
    is_modified = _remove_compilation_requests(traced.graph, graph_def)
    if format_name == "litert":
        is_modified |= _remove_custom_gradients(traced.graph, graph_def)
    # A replacement may contain operations that another rule replaces.
    while _apply_rules(traced.graph, graph_def, rules):
        is_modified = True
    if not is_modified:
        return traced
    _rename_functions(traced.graph, graph_def)
    return _import_function(traced, graph_def)


def _remove_compilation_requests(graph: tf.Graph, graph_def: Any) -> bool:
    """Keras compiles a grouped convolution with XLA, which prevents inlining. Returns whether there was any."""
    owners = list(graph_def.library.function)
    owners += [node_def for node_list in list_node_lists(graph, graph_def) for node_def in node_list.node_defs]
    compiled_owners = [x for x in owners if _XLA_ATTRIBUTE in x.attr and x.attr[_XLA_ATTRIBUTE].b]
    for owner in compiled_owners:
        del owner.attr[_XLA_ATTRIBUTE]
        owner.attr.pop("_noinline", None)
    return bool(compiled_owners)


def _remove_custom_gradients(graph: tf.Graph, graph_def: Any) -> bool:
    """LiteRT's converter saves the function, and drops its signature if a gradient cannot be saved with it."""
    node_defs = [node_def for node_list in list_node_lists(graph, graph_def) for node_def in node_list.node_defs]
    custom_nodes = [x for x in node_defs if x.op == "IdentityN" and _GRADIENT_ATTRIBUTE in x.attr]
    for node_def in custom_nodes:
        del node_def.attr[_GRADIENT_ATTRIBUTE]
    return bool(custom_nodes)


def _apply_rules(graph: tf.Graph, graph_def: Any, rules: Mapping[str, Sequence[Rule]]) -> bool:
    """Makes one pass over all nodes, and returns whether it replaced any."""
    matches = []
    for node_list in list_node_lists(graph, graph_def):
        for node in node_list.nodes.values():
            rule = next((rule for rule in rules.get(node.op_type, ()) if rule.applies_to(node)), None)
            if rule is not None:
                reader = node.get_producer(0) if rule.replaces_producer else node
                assert reader is not None
                matches.append((node, reader, _trace_replacement(node, reader, rule)))
    for node, reader, replacement in matches:
        _splice_replacement(node, reader.input_references, replacement, graph_def.library)
    return bool(matches)


def _trace_replacement(node: Node, reader: Node, rule: Rule) -> Any:
    """Traces the computation of the output of `node` from the inputs of `reader`."""

    def compute_output(*inputs: tf.Tensor) -> tf.Tensor:
        operands = list(inputs)
        for index, operand in enumerate(inputs):
            # Axes and sizes must remain constants, for shape inference and for the converters.
            value = reader.get_constant_input(index) if operand.dtype.is_integer else None
            if value is not None:
                operands[index] = tf.constant(value)
        return rule.compute(node, *operands)

    return tf.function(compute_output, autograph=False).get_concrete_function(*reader.input_specs)


def _splice_replacement(node: Node, input_references: Sequence[str], replacement: Any, library: Any) -> None:
    """Inserts the replacement's nodes in the name scope of `node`, which becomes an `Identity` of their result."""
    node_list = node.node_list
    replacement_def = replacement.graph.as_graph_def(add_shapes=True)
    library.function.extend(replacement_def.library.function)
    scope = f"{node.node_def.name}/lowered"
    arguments = {x.op.name: reference for x, reference in zip(replacement.inputs, input_references, strict=True)}
    source = NodeList(replacement.graph, replacement_def.node)

    def translate_reference(reference: str) -> str:
        if reference.startswith("^"):
            return f"^{scope}/{reference[1:]}"
        name, _, suffix = reference.partition(":")
        if name in arguments:
            return arguments[name]
        if node_list.function_def is None:
            return f"{scope}/{reference}"
        index = int(suffix or 0)
        output_arguments = source.nodes[name].list_output_arguments()
        argument = output_arguments[index]
        return f"{scope}/{name}:{argument}:{index - output_arguments.index(argument)}"

    for node_def in replacement_def.node:
        if node_def.name not in arguments:
            inserted = node_list.node_defs.add()
            inserted.CopyFrom(node_def)
            inserted.name = f"{scope}/{node_def.name}"
            inserted.input[:] = map(translate_reference, node_def.input)
    (output,) = replacement.outputs
    _convert_to_identity(node, translate_reference(output.name), output.dtype)


def _convert_to_identity(node: Node, input_reference: str, dtype: tf.DType) -> None:
    node_def = node.node_def
    function_def = node.node_list.function_def
    if function_def is not None:
        renamed = {f"{node_def.name}:{node.list_output_arguments()[0]}:0": f"{node_def.name}:output:0"}
        for consumer in function_def.node_def:
            consumer.input[:] = [renamed.get(reference, reference) for reference in consumer.input]
        for name, reference in list(function_def.ret.items()):
            function_def.ret[name] = renamed.get(reference, reference)
    control_inputs = [reference for reference in node_def.input if reference.startswith("^")]
    node_def.op = "Identity"
    node_def.input[:] = [input_reference, *control_inputs]
    for name in [name for name in node_def.attr if name != "_output_shapes"]:
        del node_def.attr[name]
    node_def.attr["T"].type = dtype.as_datatype_enum


def _rename_functions(graph: tf.Graph, graph_def: Any) -> None:
    """TensorFlow registers functions by name for the whole process, so an edited function needs a new one."""
    suffix = f"_{uuid.uuid4().hex[:8]}"
    for function in graph_def.library.function:
        function.signature.name += suffix
    for node_list in list_node_lists(graph, graph_def):
        for node_def in node_list.node_defs:
            for attribute in node_def.attr.values():
                references = [attribute.func] if attribute.HasField("func") else attribute.list.func
                for reference in references:
                    reference.name += suffix


def _import_function(traced: Any, graph_def: Any) -> Any:
    specs, _ = traced.structured_input_signature
    output_names = [output.name for output in tf.nest.flatten(traced.structured_outputs)]

    def call_graph(*arguments: tf.Tensor) -> Any:
        for variable in traced.variables:
            variable.read_value()  # registers the variable with this function, so that the converters freeze it
        inputs = [*arguments, *map(tf.compat.v1.get_default_graph().capture, traced.captured_inputs)]
        input_map = {placeholder.name: x for placeholder, x in zip(traced.inputs, inputs, strict=True)}
        outputs = tf.graph_util.import_graph_def(graph_def, input_map, output_names, name="lowered")
        return tf.nest.pack_sequence_as(traced.structured_outputs, outputs)

    # The import also creates the mapped placeholders, which nothing uses but which a function may not contain.
    placeholder_names = {placeholder.op.name for placeholder in traced.inputs}
    for node_def in graph_def.node:
        if node_def.name in placeholder_names:
            _convert_to_constant(node_def)
    return tf.function(call_graph, list(specs), autograph=False).get_concrete_function()


def _convert_to_constant(node_def: Any) -> None:
    dtype = node_def.attr["dtype"].type
    node_def.op = "Const"
    node_def.attr.clear()
    node_def.attr["dtype"].type = dtype
    node_def.attr["value"].tensor.dtype = dtype
    node_def.attr["value"].tensor.tensor_shape.dim.add(size=0)
