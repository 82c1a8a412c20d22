"""Replaces TensorFlow's multi-node op patterns with shorter ones. On short inputs, latency follows the node count."""

import math
import re
from typing import Any

import onnx_ir as ir

from keras_align.exporting.onnx.graph_utils import (
    get_constant,
    get_first_producer_input,
    get_producer_inputs,
    get_traced_shape,
    is_movable,
    replace_node,
)


def apply_peephole_rewrites(graph: ir.Graph) -> None:
    for node in list(graph.all_nodes()):
        _replace_tensordot_with_matmul(node)
        _remove_index_wrapping(node)
        _remove_squeeze_unsqueeze_pair(node)
        _fold_reshape_target(node)


def transpose_before_row_selection(graph: ir.Graph) -> None:
    """Transposes a search's context before its active rows are gathered, so that the transpose leaves the loop."""
    for node in list(graph.all_nodes()):
        permutation = node.attributes.get_ints("perm") if node.op_type == "Transpose" else None
        gathered: Any = node.inputs[0] if permutation and permutation[0] == 0 else None
        gather_inputs = get_producer_inputs(gathered, "Gather")
        if not gather_inputs or len(gathered.uses()) > 1 or not is_movable(node):
            continue
        data, indices = gather_inputs
        selects_rows = gathered.producer().attributes.get_int("axis", 0) == 0 and len(indices.shape or ()) == 1
        if selects_rows and data.graph is not node.graph:
            tape = ir.tape.Tape()
            output = tape.op("Gather", [tape.op("Transpose", [data], {"perm": permutation}), indices])
            replace_node(node, tape.nodes, output)


def _replace_tensordot_with_matmul(node: ir.Node) -> None:
    """TensorFlow's dense layer flattens a sequence with about twenty shape operators; `MatMul` needs none."""
    if node.op_type != "Reshape" or not re.search(r"(^|/)Tensordot(_\d+)?$", node.name or ""):
        return
    flattened, kernel = get_producer_inputs(node.inputs[0], "MatMul") or (None, None)
    x = get_first_producer_input(flattened, "Reshape")
    # A second operand that needed no reshape is a matrix, so the product contracts only the last axis of `x`.
    # The reshape of a constant vector is already folded, but then the result has fewer axes than `x`.
    keeps_rank = len(get_traced_shape(x)) <= len(get_traced_shape(node.outputs[0]))
    if x is not None and keeps_rank and not get_producer_inputs(kernel, "Reshape"):
        matmul = ir.node("MatMul", [x, kernel])
        replace_node(node, [matmul], matmul.outputs[0])


def _remove_index_wrapping(node: ir.Node) -> None:
    """Keras adds the axis size to negative indices before a lookup, which `Gather` does itself."""
    if node.op_type != "Gather" or not (where_inputs := get_producer_inputs(node.inputs[1], "Where")):
        return
    is_negative, wrapped_indices, indices = where_inputs
    compared, threshold = get_producer_inputs(is_negative, "Less") or (None, None)
    summand, offset = get_producer_inputs(wrapped_indices, "Add") or (None, None)
    uses_indices = summand is indices and indices in (compared, *get_producer_inputs(compared, "Cast"))
    if uses_indices and _get_scalar(threshold) == 0 and _get_scalar(offset) == _get_gathered_axis_size(node):
        node.replace_input_with(1, indices)


def _remove_squeeze_unsqueeze_pair(node: ir.Node) -> None:
    """TensorFlow unpacks shapes into scalars only to pack them again."""
    if node.op_type == "Unsqueeze" and is_movable(node):
        x, *axes = get_producer_inputs(node.inputs[0], "Squeeze") or (None,)
        if x is not None and axes == list(node.inputs[1:]):
            node.outputs[0].replace_all_uses_with(x)


def _fold_reshape_target(node: Any) -> None:
    """Folds a target shape made of constants and the input's sizes into one constant, where 0 copies a size."""
    if node.op_type != "Reshape":
        return
    size_values = get_producer_inputs(get_first_producer_input(node.inputs[1], "Cast"), "Concat")
    target_shape = []
    for axis, size_value in enumerate(size_values):
        shape, start, end, *_ = get_producer_inputs(size_value, "Slice") or (None, None, None)
        shape_source = get_first_producer_input(get_first_producer_input(shape, "Cast"), "Shape")
        if shape_source is node.inputs[0] and _get_scalar(start) == axis:
            size = 0 if _get_scalar(end) == axis + 1 else math.nan
        else:
            size = _get_scalar(get_first_producer_input(size_value, "Unsqueeze") or size_value) or math.nan
        target_shape.append(size)
    if target_shape and not any(map(math.isnan, target_shape)):
        constant = ir.node("Constant", [], {"value_ints": target_shape})
        node.graph.insert_before(node, constant)
        node.replace_input_with(1, constant.outputs[0])


def _get_scalar(value: Any) -> Any:
    """Returns the number in a one-element constant, and else NaN, which equals nothing."""
    array = get_constant(value)
    return array.item() if array is not None and array.size == 1 else math.nan


def _get_gathered_axis_size(gather: Any) -> Any:
    shape = gather.inputs[0].shape
    return shape and shape[gather.attributes.get_int("axis", 0)]
