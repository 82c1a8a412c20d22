"""Fuses the up to twelve nodes of each `MultiHeadAttention` into one `Attention` operator.

The pattern is matched by hand because it spans graphs: the keys and the mask of cross-attention are hoisted out of the
decoding loop, and `onnxscript.rewriter` matches only within one graph. Attention with a rotary encoding or grouped
queries has other nodes between its projection and its scores, so it does not match. Nor does an attention whose weights
are used elsewhere, such as the alignment: ONNX Runtime's CUDA provider cannot return them from the operator.
"""

from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from keras_align.backend.name_scopes import SEQUENCE_SCOPE, STEP_SCOPE
from keras_align.exporting.onnx.graph_utils import (
    create_int_constant,
    get_constant,
    get_first_producer_input,
    get_producer_inputs,
    get_traced_shape,
    is_movable,
    register_weight,
    replace_node,
)
from keras_align.ops.masking import LARGE_NEGATIVE

OPSET = 23
IR_VERSION = 11
_CACHE_VECTOR_SIZE = 4  # the CUDA provider appends to a cache in vectors of this many channels


class _AttentionMatch(NamedTuple):
    """The values of `softmax(scale·QKᵀ − distance_penalty − mask_penalty)·V`. Either penalty may be `None`.

    Q, and in self-attention K and V, are in `projection`.
    """

    projection: Any
    num_heads: int
    head_sizes: np.ndarray  # of Q, or of Q, K and V
    beam_size: int  # in a decoding step; 0 for attention over a whole sequence
    scale: Any
    keys: Any
    values: Any
    mask_penalty: Any
    distance_penalty: Any
    output: Any  # (B, T, H, value size)

    @property
    def is_self_attention(self) -> bool:
        return len(self.head_sizes) > 1


def fuse_attention(model: ir.Model) -> None:
    """Fuses every match, but only in a model with a decoding step to gain from it: the operator needs opset 23."""
    softmax_nodes = [node for node in model.graph.all_nodes() if node.op_type == "Softmax"]
    matches = [match for node in softmax_nodes if (match := _match_attention(node))]
    if not any(match.beam_size for match in matches):
        return
    model.opset_imports[""] = OPSET
    model.ir_version = IR_VERSION
    for match in matches:
        _replace_match(match, model.graph)


def _match_attention(softmax: Any) -> _AttentionMatch | None:
    """Returns `None` for any other op pattern, which then stays unfused."""
    scores, mask_penalty = get_producer_inputs(softmax.inputs[0], "Sub") or (softmax.inputs[0], None)
    if _get_float_mask(mask_penalty) is None:
        scores = softmax.inputs[0]
        mask_penalty = None
    scores, distance_penalty = get_producer_inputs(scores, "Sub") or (scores, None)
    scaled_queries, transposed_keys = get_producer_inputs(scores, "MatMul") or (None, None)
    queries, scale = get_producer_inputs(scaled_queries, "Mul") or (scaled_queries, None)
    keys = get_first_producer_input(transposed_keys, "Transpose")
    split_heads, split_sizes = get_producer_inputs(queries, "Split") or (queries, None)
    projection = get_first_producer_input(get_first_producer_input(split_heads, "Transpose"), "Reshape")
    product, bias = get_producer_inputs(projection, "Add") or (projection, None)
    _, kernel = get_producer_inputs(product, "MatMul") or (None, None)
    has_constant_parameters = kernel and all(
        get_constant(value) is not None for value in (kernel, bias, scale) if value
    )
    if keys is None or not has_constant_parameters or len(get_traced_shape(split_heads)) != 4:
        return None

    _, num_heads, beam_size, head_size = get_traced_shape(split_heads)
    weights = softmax.outputs[0]
    if STEP_SCOPE in (softmax.name or ""):
        is_supported = beam_size > 0 and bool(not split_sizes or get_producer_inputs(keys, "Concat"))
        applied_weights = weights
    else:  # only self-attention with one (B, 1, T, S) mask for all heads
        has_pairwise_mask = [size == 1 for size in get_traced_shape(mask_penalty)[1:]] == [True, False, False]
        is_supported = SEQUENCE_SCOPE in (softmax.name or "") and bool(split_sizes) and has_pairwise_mask
        beam_size = 0
        applied_weights = _get_sole_consumer_output(weights, "Mul")
    if not is_supported or not applied_weights or len(applied_weights.uses()) > 1:
        return None
    contexts = [node.outputs[0] for node in applied_weights.consumers() if node.op_type == "MatMul"]
    output = _get_sole_consumer_output(contexts[0], "Transpose") if len(contexts) == 1 else None
    if not output:
        return None
    head_sizes = get_constant(split_sizes) if split_sizes else np.array([head_size])
    if beam_size and split_sizes and np.any(head_sizes % _CACHE_VECTOR_SIZE):
        return None
    values = get_producer_inputs(contexts[0], "MatMul")[1]
    scale = get_constant(scale) if scale else np.float32(1)
    penalties = (mask_penalty, distance_penalty)
    return _AttentionMatch(projection, num_heads, head_sizes, beam_size, scale, keys, values, *penalties, output)


def _get_float_mask(penalty: Any) -> Any:
    """Returns `float_mask` if `penalty` is `(float_mask − 1)·LARGE_NEGATIVE`, and else `None`."""
    difference, factor = get_producer_inputs(penalty, "Mul") or (None, None)
    float_mask, one = get_producer_inputs(difference, "Sub") or (None, None)
    is_mask_penalty = np.array_equal(get_constant(factor), LARGE_NEGATIVE) and np.array_equal(get_constant(one), 1)
    return float_mask if is_mask_penalty else None


def _get_sole_consumer_output(value: ir.Value, op_type: str) -> Any:
    """Returns the output of the only consumer of `value` if that node has type `op_type`, and else `None`."""
    consumers = value.consumers()
    return consumers[0].outputs[0] if [node.op_type for node in consumers] == [op_type] else None


def _replace_match(match: _AttentionMatch, main_graph: ir.Graph) -> None:
    tape = ir.tape.Tape()
    queries, keys, values = _create_operands(match, main_graph, tape)
    past = []
    if match.is_self_attention and match.beam_size:
        past = [get_first_producer_input(value, "Concat") for value in (match.keys, match.values)]
    additive_mask = _create_additive_mask(match, tape)

    attributes = {"q_num_heads": match.num_heads, "kv_num_heads": match.num_heads, "scale": 1.0}
    inputs = [queries, keys, values, additive_mask, *past]
    output, *present = tape.op_multi_out("Attention", inputs, attributes, num_outputs=1 + len(past))
    if not match.beam_size:  # a query whose keys are all masked gives zeros
        has_valid_key = tape.op("ReduceMax", [_get_float_mask(match.mask_penalty), create_int_constant(tape, 3)])
        output = tape.op("Mul", [output, tape.op("Squeeze", [has_valid_key, create_int_constant(tape, 1)])])
    replace_node(match.output.producer(), tape.nodes, output)
    output.shape = None
    if past:
        ir.convenience.replace_all_uses_with([match.keys, match.values], present)
    if not match.beam_size:
        _replace_head_shapes(match)
        for node in output.consumers():  # the operator's output has its heads merged already
            if node.op_type == "Reshape" and len(get_traced_shape(node.outputs[0])) == 3 and is_movable(node):
                node.outputs[0].replace_all_uses_with(output)


def _replace_head_shapes(match: _AttentionMatch) -> None:
    """Derives the shapes of Q, K and V from the layer's input, so that masks do not keep the old projection in use."""
    product = get_first_producer_input(match.projection, "Add") or match.projection
    x = get_first_producer_input(product, "MatMul")
    for heads, head_size in zip(match.keys.producer().outputs, match.head_sizes, strict=True):
        for node in heads.consumers():
            if node.op_type == "Shape" and not node.attributes:
                tape = ir.tape.Tape()
                batch_size, length = (tape.op("Shape", [x], {"start": axis, "end": axis + 1}) for axis in (0, 1))
                sizes = [
                    batch_size,
                    create_int_constant(tape, match.num_heads),
                    length,
                    create_int_constant(tape, head_size),
                ]
                shape = tape.op("Concat", sizes, {"axis": 0})
                replace_node(node, tape.nodes, shape)


def _create_additive_mask(match: _AttentionMatch, tape: ir.tape.Tape) -> ir.Value | None:
    """Returns the negated sum of the penalties, with one row per query, as ONNX Runtime requires."""
    additive_mask = None
    if match.mask_penalty and match.is_self_attention and match.beam_size:
        # One operator per step instead of three. A beam attends to itself, so no row is all −∞.
        additive_mask = tape.op("Log", [_get_float_mask(match.mask_penalty)])
    elif match.mask_penalty:
        additive_mask = tape.op("Neg", [match.mask_penalty])
    if match.distance_penalty and additive_mask:
        return tape.op("Sub", [additive_mask, match.distance_penalty])
    if match.distance_penalty:
        additive_mask = tape.op("Neg", [match.distance_penalty])
        return tape.op("Expand", [additive_mask, create_int_constant(tape, 1, 1, match.beam_size, 1)])
    if additive_mask and not match.is_self_attention:
        return tape.op("Expand", [additive_mask, create_int_constant(tape, match.beam_size, 1)])
    return additive_mask


def _create_operands(match: _AttentionMatch, main_graph: ir.Graph, tape: ir.tape.Tape) -> list[ir.Value]:
    """Returns the queries, keys and values, each (B, length, H·size)."""
    projection = _create_reordered_projection(match, main_graph, tape)
    # A sequence is reshaped too: ONNX infers an output width of 0 unless the operands' widths are known.
    leading_shape = (-1, match.beam_size) if match.beam_size else (0, 0)
    shape = create_int_constant(tape, *leading_shape, match.num_heads * match.head_sizes.sum())
    projection = tape.op("Reshape", [projection, shape])
    if match.is_self_attention:
        split_sizes = create_int_constant(tape, *match.num_heads * match.head_sizes)
        return list(tape.op_multi_out("Split", [projection, split_sizes], {"axis": 2}, num_outputs=3))
    keys = _merge_heads(match.keys, match.num_heads * match.head_sizes[0], tape)
    values = _merge_heads(match.values, match.num_heads * get_traced_shape(match.output)[3], tape)
    return [projection, keys, values]


def _create_reordered_projection(match: _AttentionMatch, main_graph: ir.Graph, tape: ir.tape.Tape) -> ir.Value:
    """Returns the projection with the queries of all heads first and already scaled, then the keys, then the values.

    A `scale` attribute on the operator would keep ONNX Runtime from using its single-row kernel.
    """
    product, bias = get_producer_inputs(match.projection, "Add") or (match.projection, None)
    x, kernel = get_producer_inputs(product, "MatMul")

    def reorder_columns(weight: ir.Value) -> ir.Value:
        name = f"{weight.name}/reordered/{match.head_sizes.tolist()}/{match.scale}"
        if name not in main_graph.initializers:  # a layer may be applied many times
            array = get_constant(weight)
            leading_shape = array.shape[:-1]
            per_head = array.reshape(*leading_shape, match.num_heads, -1)
            queries, *keys_and_values = np.split(per_head, np.cumsum(match.head_sizes)[:-1], axis=-1)
            blocks = [block.reshape(*leading_shape, -1) for block in (queries * match.scale, *keys_and_values)]
            register_weight(main_graph, ir.val(name), np.concatenate(blocks, axis=-1))
        return main_graph.initializers[name]

    projection = tape.op("MatMul", [x, reorder_columns(kernel)])
    return tape.op("Add", [projection, reorder_columns(bias)]) if bias else projection


def _merge_heads(value: Any, width: int, tape: ir.tape.Tape) -> ir.Value:
    """(B, H, S, ·) -> (B, S, width). It is inserted before any row selection, so that it runs only once."""
    gather_inputs = get_producer_inputs(value, "Gather")
    if gather_inputs and value.producer().attributes.get_int("axis", 0) == 0:
        return tape.op("Gather", [_merge_heads(gather_inputs[0], width, tape), gather_inputs[1]])
    transposed = tape.op("Transpose", [value], {"perm": [0, 2, 1, 3]})
    return tape.op("Reshape", [transposed, create_int_constant(tape, 0, 0, width)])
