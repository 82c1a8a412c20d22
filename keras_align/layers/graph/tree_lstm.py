"""An LSTM over trees."""

from typing import Any, NamedTuple

import keras
from keras import ops

from keras_align.arguments import require_positive
from keras_align.backend.loops import run_bounded_loop
from keras_align.layers.base import Layer, declare_inputs, register
from keras_align.layers.recurrent.cells import get_cell_weights
from keras_align.ops.masking import get_mask_or_ones, zero_padding
from keras_align.ops.segments import sum_rows_by_index
from keras_align.ops.validation import assert_valid, cast_indices, fill_invalid_with_nan, is_in_range
from keras_align.types import Nest, Shape, Tensor


class _Forest(NamedTuple):
    """The trees of a batch, over one flat list of B·N nodes."""

    parent_indices: Tensor  # (B·N,), arbitrary where `has_parent` is 0
    has_parent: Tensor  # (B·N, 1), 1 or 0 in the compute dtype

    def sum_over_children(self, x: Tensor) -> Tensor:
        """Returns, for each node, the sum of `x` (B·N, D) over its children."""
        return sum_rows_by_index(x * self.has_parent, self.parent_indices, ops.shape(self.parent_indices)[0])


@register
class TreeLSTM(Layer):
    """The child-sum Tree-LSTM, evaluated bottom-up. On a chain it equals Keras's `LSTM` with the same weights.

    With `h̃ = Σ_k h_k` over a node's children: `i, o = σ(W·x + U·h̃ + b)`, `u = tanh(W_u·x + U_u·h̃ + b_u)`,
    `f_k = σ(W_f·x + U_f·h_k + b_f)`, `c = i·u + Σ_k f_k·c_k`, `h = o·tanh(c)`.
    (Tai et al., 2015, "Improved Semantic Representations From Tree-Structured LSTM Networks", section 3.1.)

    Args:
        units: The state width.

    Call arguments:
        nodes: The node features x, in any order.
        parents: Integers. `parents[b, k]` is the index of the parent of node k. A node is a root if its parent is −1,
            itself or a masked node. Any other index outside the sequence, or a cycle, raises an error; under XLA, ONNX
            and LiteRT, which cannot raise, that batch item's output is NaN.
        nodes_mask: Boolean (B, N), false at padding. Defaults to the Keras mask of `nodes`.

    Returns:
        The hidden state h of each node, zero at masked nodes.

    Shapes: `nodes` (B, N, D), `parents` (B, N) -> (B, N, units).

    >>> ka.layers.TreeLSTM(units=3)(np.ones((1, 4, 8), "float32"), np.array([[-1, 0, 0, 2]])).shape
    TensorShape([1, 4, 3])
    """

    def __init__(self, units: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        require_positive(units=units)
        self.units = units
        # The cell only holds the weights. The attribute name is their path in saved models.
        self.weights_of = keras.layers.LSTMCell(units, name="cell", dtype=self.dtype_policy)

    def build(self, nodes_shape: Shape) -> None:
        self.weights_of.build((None, nodes_shape[-1]))

    @declare_inputs(nodes="B N D", parents="B? N: int32")
    def call(self, nodes: Tensor, parents: Tensor, nodes_mask: Tensor | None = None) -> Tensor:
        batch_size, node_count, width = ops.shape(nodes)
        nodes_mask = get_mask_or_ones(nodes, nodes_mask)
        parents = ops.where(nodes_mask, cast_indices("parents", parents), -1)
        forest = _build_forest(parents, nodes_mask, nodes.dtype)
        hidden_states, is_pending = self._propagate_states(ops.reshape(nodes, (-1, width)), forest, node_count)

        # Only a cycle leaves nodes pending after N iterations.
        is_final = ops.reshape(is_pending, (batch_size, node_count)) < 0.5
        is_valid_parent = ops.logical_and(is_in_range(parents, -1, node_count - 1), is_final)
        assert_valid("parents", parents, is_valid_parent, "hold node indices or -1, and have no cycle")
        output = ops.reshape(hidden_states, (batch_size, node_count, self.units))
        return zero_padding(fill_invalid_with_nan(output, ops.all(is_valid_parent, axis=1)), nodes_mask)

    def _propagate_states(self, x: Tensor, forest: _Forest, max_depth: Tensor) -> tuple[Tensor, Tensor]:
        """Updates all nodes `x` (B·N, D) in parallel until the states are final, one tree level per iteration.

        Returns the hidden states (B·N, units), and (B·N, 1) flags that are 1 for the nodes that are not final.
        """
        kernel, recurrent_kernel, bias = get_cell_weights(self.weights_of, x.dtype)
        input_logits, forget_logits, candidate_logits, output_logits = ops.split(
            ops.matmul(x, kernel) + bias, 4, axis=1
        )
        input_kernel, forget_kernel, candidate_kernel, output_kernel = ops.split(recurrent_kernel, 4, axis=1)
        parent_forget_logits = ops.take(forget_logits, forest.parent_indices, axis=0)

        def update_states(states: Nest) -> Nest:
            hidden_state, cell_state, is_pending = states
            child_sum = forest.sum_over_children(hidden_state)
            input_gate = ops.sigmoid(input_logits + ops.matmul(child_sum, input_kernel))
            forget_gate = ops.sigmoid(parent_forget_logits + ops.matmul(hidden_state, forget_kernel))
            output_gate = ops.sigmoid(output_logits + ops.matmul(child_sum, output_kernel))
            candidate = ops.tanh(candidate_logits + ops.matmul(child_sum, candidate_kernel))
            cell_state = input_gate * candidate + forest.sum_over_children(forget_gate * cell_state)
            hidden_state = output_gate * ops.tanh(cell_state)
            is_pending = ops.stop_gradient(ops.minimum(forest.sum_over_children(is_pending), 1.0))
            return hidden_state, cell_state, is_pending

        def has_pending_nodes(states: Nest) -> Tensor:
            _, _, is_pending = states
            return ops.max(is_pending) > 0

        node_count = ops.shape(x)[0]
        zero_state = ops.zeros((node_count, self.units), x.dtype)
        initial_states = (zero_state, zero_state, ops.ones((node_count, 1), x.dtype))
        hidden_state, _, is_pending = run_bounded_loop(has_pending_nodes, update_states, initial_states, max_depth)
        return hidden_state, is_pending


def _build_forest(parents: Tensor, mask: Tensor, dtype: str) -> _Forest:
    batch_size, node_count = ops.shape(mask)
    clipped_parents = ops.minimum(ops.maximum(parents, 0), node_count - 1)
    batch_offsets = ops.expand_dims(ops.arange(batch_size, dtype="int32") * node_count, 1)
    parent_indices = ops.reshape(clipped_parents + batch_offsets, (-1,))
    is_not_self = ops.not_equal(parents, ops.arange(node_count, dtype="int32"))
    is_child = ops.logical_and(ops.equal(clipped_parents, parents), is_not_self)
    parent_mask = ops.take(ops.cast(ops.reshape(mask, (-1, 1)), dtype), parent_indices, axis=0)
    return _Forest(parent_indices, ops.cast(ops.reshape(is_child, (-1, 1)), dtype) * parent_mask)
