"""Graph convolution over the nodes of a graph, such as an image's regions."""

from typing import Any

import keras
from keras import ops

from keras_align.arguments import require_positive
from keras_align.errors import UserError
from keras_align.layers.base import Layer, declare_inputs, register
from keras_align.layers.core.dropout import Dropout
from keras_align.layers.graph.edge_list import EdgeList, flatten_edges
from keras_align.ops.boxes import compute_pair_mask
from keras_align.ops.masking import get_mask_or_ones, merge_masks, zero_padding
from keras_align.ops.segments import sum_rows_by_index
from keras_align.ops.validation import assert_valid, cast_indices, fill_invalid_with_nan, is_in_range
from keras_align.types import Shape, Tensor


@register
class GCNRelationEncoder(Layer):
    """Updates each node, such as an image region, with gated messages along directed, labeled edges.

    `v′_i = ReLU(v_i + Σ_j g_ij·(W_dir·v_j + b_label))`, `g_ij = σ(w_dirᵀv_j + b̃_label)`, where dir is outgoing,
    incoming or self. An edge carries one message in each direction, and every node has a self-loop with its own label.
    (Yao et al., 2018, "Exploring Visual Relationship for Image Captioning", section 3.4.)

    The graph is either a matrix, `relations`, or an edge list, `edge_index` and `edge_labels`. Both forms use the same
    weights and give the same results. The largest intermediate tensor is (B, N, N, num_relations + 1) for a matrix,
    and (B, E, D) or (B, N, 3·D) for an edge list.

    Args:
        num_relations: The number of edge labels.
        dropout: The dropout rate for the output.
        residual: Whether to add v_i. The authors' code does, and their paper does not.

    Call arguments:
        regions: The node features v.
        relations: Integers or booleans. `relations[b, i, j]` is the label of the edge i → j, from 1 to
            `num_relations`, or 0 for no edge. The diagonal and the edges of masked nodes are ignored. Any other
            label raises an error; under XLA, ONNX and LiteRT, which cannot raise, that batch item's output is NaN.
        regions_mask: Boolean (B, N), false at padding. Defaults to the Keras mask of `regions`.
        relations_mask: Boolean (B, N, N), false at edges to ignore.
        training: Whether to apply dropout.
        edge_index: Integers: the source node and the target node of each edge, in any order of the edges. A repeated
            pair sends one message per occurrence. Edges from a node to itself and the edges of masked nodes are
            ignored. An index outside 0 to N − 1 is an error in the same way as a label out of range.
        edge_labels: The label of each edge, from 1 to `num_relations`, or 0 for padding, whose indices are ignored.
            Optional if `num_relations` is 1.
        edge_index_mask: Boolean (B, E), false at edges to ignore. Defaults to the Keras mask of `edge_index`.

    Returns:
        The updated node features v′, zero at masked nodes.

    Shapes: `regions` (B, N, D), with `relations` (B, N, N) or `edge_index` (B, E, 2) and `edge_labels` (B, E) ->
    (B, N, D). A graph with a batch axis of size 1 applies to every batch item.

    >>> regions = np.ones((1, 2, 8), "float32")
    >>> encoder = ka.layers.GCNRelationEncoder(num_relations=11)
    >>> encoder(regions, np.array([[[0, 3], [0, 0]]])).shape
    TensorShape([1, 2, 8])
    >>> encoder(regions, edge_index=np.array([[[0, 1]]]), edge_labels=np.array([[3]])).shape
    TensorShape([1, 2, 8])
    """

    def __init__(self, num_relations: int, dropout: float = 0.0, residual: bool = True, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        require_positive(num_relations=num_relations)
        self.num_relations = num_relations
        self.dropout = dropout
        self.residual = residual
        self.drop = Dropout(dropout, dtype=self.dtype_policy)

    def build(self, regions_shape: Shape, relations_shape: Shape | None = None) -> None:
        width = regions_shape[-1]
        # The sum is not normalized by the node degree, so messages start small and gates start near zero.
        message_initializer = keras.initializers.VarianceScaling(0.01)
        gate_bias_initializer = keras.initializers.Constant(-3.0)
        # Both projections concatenate the outgoing, incoming and self-loop directions.
        self.messages = self.build_dense(
            width, 3 * width, "messages", use_bias=False, kernel_initializer=message_initializer
        )
        self.gates = self.build_dense(width, 3, "gates", use_bias=False)
        # Row 0 is the bias of the self-loop.
        self.label_bias = self.add_weight((self.num_relations + 1, width), "zeros", name="label_bias")
        self.gate_bias = self.add_weight((self.num_relations + 1,), gate_bias_initializer, name="gate_bias")

    @declare_inputs(
        regions="B N D",
        relations="B? N N: int32",
        relations_mask="B? N? N?",
        edge_index="B? E 2: int32",
        edge_labels="B? E: int32",
    )
    def call(
        self,
        regions: Tensor,
        relations: Tensor | None = None,
        regions_mask: Tensor | None = None,
        relations_mask: Tensor | None = None,
        training: bool | None = None,
        edge_index: Tensor | None = None,
        edge_labels: Tensor | None = None,
        edge_index_mask: Tensor | None = None,
    ) -> Tensor:
        self._require_one_graph(
            relations=relations,
            relations_mask=relations_mask,
            edge_index=edge_index,
            edge_labels=edge_labels,
            edge_index_mask=edge_index_mask,
        )
        regions_mask = get_mask_or_ones(regions, regions_mask)
        *edge_messages, self_message = ops.split(self.messages(regions), 3, axis=-1)
        *edge_gate_logits, self_gate_logit = ops.split(self.gates(regions), 3, axis=-1)
        self_gate = ops.sigmoid(self_gate_logit + ops.cast(self.gate_bias, regions.dtype)[0])
        output = self_gate * (self_message + ops.cast(self.label_bias, regions.dtype)[0])

        if edge_index is None:
            labels, is_valid = self._validate_matrix(relations, relations_mask, regions_mask)
            output = self._add_matrix_messages(output, edge_messages, edge_gate_logits, labels)
        else:
            edges = flatten_edges(edge_index, edge_labels, edge_index_mask, regions_mask, self.num_relations)
            is_valid = edges.is_valid
            output = self._add_edge_list_messages(output, edge_messages, edge_gate_logits, edges)
        if self.residual:
            output = output + regions
        return zero_padding(fill_invalid_with_nan(self.drop(ops.relu(output)), is_valid), regions_mask)

    def _require_one_graph(self, **arguments: Tensor | None) -> None:
        names = [name for name, value in arguments.items() if value is not None]
        is_matrix = "relations" in names and set(names) <= {"relations", "relations_mask"}
        is_edge_list = "edge_index" in names and set(names) <= {"edge_index", "edge_labels", "edge_index_mask"}
        if not is_matrix and not is_edge_list:
            raise UserError(
                f"The graph must be either `relations`, or `edge_index` with `edge_labels`. Received: arguments {names}"
            )
        if is_edge_list and "edge_labels" not in names and self.num_relations > 1:
            raise UserError(f"`edge_labels` is required for num_relations={self.num_relations}. Received: None")

    def _validate_matrix(
        self, relations: Tensor, relations_mask: Tensor | None, regions_mask: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Returns the labels (B, N, N), with 0 for ignored edges, and whether each batch item's are all in range."""
        edge_mask = merge_masks(compute_pair_mask(regions_mask), relations_mask)
        labels = ops.where(edge_mask, cast_indices("relations", relations), 0)
        is_valid_label = is_in_range(labels, 0, self.num_relations)
        assert_valid("relations", labels, is_valid_label, f"hold labels from 0 to num_relations={self.num_relations}")
        return ops.where(is_valid_label, labels, 0), ops.all(is_valid_label, axis=(1, 2))

    def _add_matrix_messages(
        self, total: Tensor, edge_messages: list[Tensor], edge_gate_logits: list[Tensor], labels: Tensor
    ) -> Tensor:
        """Adds the gated messages that each node receives to `total` (B, N, D). The lists are outgoing, incoming."""
        label_bias = ops.cast(self.label_bias, total.dtype)
        gate_bias = ops.cast(self.gate_bias, total.dtype)
        label_ids = ops.arange(self.num_relations + 1, dtype="int32")
        directed_labels = (labels, ops.transpose(labels, (0, 2, 1)))
        for edge_labels, messages, gate_logits in zip(directed_labels, edge_messages, edge_gate_logits, strict=True):
            gates = ops.sigmoid(ops.transpose(gate_logits, (0, 2, 1)) + ops.take(gate_bias, edge_labels, axis=0))
            gates = gates * ops.cast(edge_labels > 0, gates.dtype)
            # The bias term needs only the sum of the gates for each label.
            one_hot_labels = ops.cast(ops.equal(ops.expand_dims(edge_labels, 3), label_ids), gates.dtype)
            label_gate_sums = ops.sum(ops.expand_dims(gates, 3) * one_hot_labels, axis=2)
            total = total + ops.matmul(gates, messages) + ops.matmul(label_gate_sums, label_bias)
        return total

    def _add_edge_list_messages(
        self, total: Tensor, edge_messages: list[Tensor], edge_gate_logits: list[Tensor], edges: EdgeList
    ) -> Tensor:
        """Equals `_add_matrix_messages`, in time and memory linear in the number of edges."""
        # A segment sum accumulates in its own dtype: in bfloat16 it would stop growing after 256 equal messages.
        dtype = "float64" if self.compute_dtype == "float64" else "float32"
        batch_size, node_count, width = ops.shape(total)

        def gather_rows(table: Tensor, indices: Tensor, row_width: int) -> Tensor:
            return ops.take(ops.reshape(ops.cast(table, dtype), (-1, row_width)), indices, axis=0)

        row_count = batch_size * node_count
        label_count = self.num_relations + 1
        label_bias = ops.cast(self.label_bias, dtype)
        gate_bias = gather_rows(self.gate_bias, edges.labels, 1)
        is_edge = ops.expand_dims(ops.cast(edges.labels > 0, dtype), 1)
        directions = ((edges.targets, edges.sources), (edges.sources, edges.targets))
        for (senders, receivers), messages, gate_logits in zip(
            directions, edge_messages, edge_gate_logits, strict=True
        ):
            gates = ops.sigmoid(gather_rows(gate_logits, senders, 1) + gate_bias) * is_edge
            sent_messages = gather_rows(messages, senders, width)
            if label_count <= width:
                # The bias term needs only the sum of the gates for each node and label, which saves (B·E, D) tensors.
                gate_sums = sum_rows_by_index(gates, receivers * label_count + edges.labels, row_count * label_count)
                bias_sums = ops.matmul(ops.reshape(gate_sums, (-1, label_count)), label_bias)
                message_sums = sum_rows_by_index(gates * sent_messages, receivers, row_count) + bias_sums
            else:
                biased_messages = sent_messages + gather_rows(label_bias, edges.labels, width)
                message_sums = sum_rows_by_index(gates * biased_messages, receivers, row_count)
            total = total + ops.cast(ops.reshape(message_sums, (-1, node_count, width)), total.dtype)
        return total
