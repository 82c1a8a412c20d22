"""Replaces the placeholders that `exporting/recurrent/native.py` traces with `LSTM` and `GRU` nodes."""

import json

import onnx_ir as ir

from keras_align.exporting.recurrent.native import PLACEHOLDER_OP_TYPE, TOKEN_PREFIX

_LENGTHS_INPUT_INDEX = 4


def replace_recurrent_placeholders(model: ir.Model) -> None:
    """Replaces each placeholder in `model` and its subgraphs. A user's own Python function is left as it is."""
    for node in list(model.graph.all_nodes()):
        token = node.attributes.get_string("token", "") if node.op_type == PLACEHOLDER_OP_TYPE else ""
        if not token.startswith(TOKEN_PREFIX):
            continue
        description = json.loads(token.removeprefix(TOKEN_PREFIX))
        inputs = list(node.inputs)
        if not description["has_lengths"]:
            inputs.insert(_LENGTHS_INPUT_INDEX, None)
        operator = ir.node(
            description["op_type"], inputs, description["attributes"], num_outputs=len(node.outputs), name=node.name
        )
        assert node.graph is not None
        ir.convenience.replace_nodes_and_values(node.graph, node, [node], [operator], node.outputs, operator.outputs)
