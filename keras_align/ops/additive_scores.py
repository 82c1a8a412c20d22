"""The additive attention score `vᵀtanh(q + k)` for every pair of a query and a key."""

from collections.abc import Callable

from keras import ops

from keras_align.backend.gradients import Backward, call_with_custom_gradient, hide_from_tape
from keras_align.backend.shapes import is_symbolic_size
from keras_align.types import Tensor

_MAX_HIDDEN_ELEMENTS = 2**23
_MIN_SLICE_WIDTH = 4  # for narrower slices, the loop overhead exceeds the saving

Tensors = tuple[Tensor, ...]


def compute_additive_scores(queries: Tensor, keys: Tensor, v: Tensor) -> Tensor:
    """Computes the scores from the whole (B, T, S, units) hidden tensor.

    Args:
        queries: Shape (B, T, units).
        keys: Shape (B, S, units).
        v: Shape (units, 1).

    Returns:
        The scores (B, T, S).
    """
    hidden = _compute_hidden(queries, keys)
    flat_scores = ops.matmul(ops.reshape(hidden, (-1, ops.shape(v)[0])), v)
    return ops.reshape(flat_scores, ops.shape(hidden)[:3])


def compute_sliced_additive_scores(queries: Tensor, keys: Tensor, v: Tensor) -> Tensor:
    """Computes the result of `compute_additive_scores` in bounded memory.

    A large hidden tensor is computed in slices of its last axis, and the backward pass recomputes each slice.
    """
    pair_count = _count_pairs(queries, keys)
    is_small = isinstance(pair_count, int) and pair_count * v.shape[0] <= _MAX_HIDDEN_ELEMENTS
    if is_small or is_symbolic_size(pair_count):
        return compute_additive_scores(queries, keys, v)
    return call_with_custom_gradient(_compute_in_slices, queries, keys, ops.convert_to_tensor(v))


def _count_pairs(queries: Tensor, keys: Tensor) -> Tensor:
    return ops.shape(queries)[0] * ops.shape(queries)[1] * ops.shape(keys)[1]


def _compute_hidden(queries: Tensor, keys: Tensor) -> Tensor:
    return ops.tanh(ops.expand_dims(queries, 2) + ops.expand_dims(keys, 1))


def _compute_in_slices(queries: Tensor, keys: Tensor, v: Tensor) -> tuple[Tensor, Backward]:
    inputs = (queries, keys, v)

    def compute_slice_scores(query_slice: Tensor, key_slice: Tensor, v_slice: Tensor, scatter: Tensor) -> Tensors:
        return (compute_additive_scores(query_slice, key_slice, v_slice),)

    def backward(upstream: Tensor) -> Tensors:
        upstream = ops.expand_dims(upstream, 3)

        def compute_slice_gradients(
            query_slice: Tensor, key_slice: Tensor, v_slice: Tensor, scatter: Tensor
        ) -> Tensors:
            hidden = _compute_hidden(query_slice, key_slice)
            weighted_hidden = hidden * upstream
            tanh_gradient = upstream - weighted_hidden * hidden
            scaled_scatter = scatter * v_slice
            query_gradient = ops.matmul(ops.sum(tanh_gradient, axis=2), scaled_scatter)
            key_gradient = ops.matmul(ops.sum(tanh_gradient, axis=1), scaled_scatter)
            v_slice_gradient = ops.expand_dims(ops.sum(weighted_hidden, axis=(0, 1, 2)), 1)
            return query_gradient, key_gradient, ops.matmul(ops.transpose(scatter), v_slice_gradient)

        return _sum_over_slices(compute_slice_gradients, inputs, [ops.shape(x) for x in inputs])

    # An eager tape would otherwise keep every slice. `backward` reads the original inputs, for second derivatives.
    detached_inputs = tuple(hide_from_tape(x) for x in inputs)
    scores_shape = (*ops.shape(queries)[:2], ops.shape(keys)[1])
    (scores,) = _sum_over_slices(compute_slice_scores, detached_inputs, [scores_shape])
    return scores, backward


def _sum_over_slices(compute_terms: Callable[..., Tensors], inputs: Tensors, term_shapes: list[Tensors]) -> Tensors:
    """Sums `compute_terms(query_slice, key_slice, v_slice, scatter)` over the slices of the units, in float32."""
    queries, keys, v = inputs
    units = v.shape[0]
    pair_count = _count_pairs(queries, keys)
    maximum = max if isinstance(pair_count, int) else ops.maximum  # XLA requires a static slice width
    max_slice_width = maximum(_MAX_HIDDEN_ELEMENTS // maximum(pair_count, 1), _MIN_SLICE_WIDTH)
    slice_count = (units + max_slice_width - 1) // max_slice_width
    slice_width = (units + slice_count - 1) // slice_count

    def add_slice(slice_index: Tensor, totals: Tensors) -> Tensors:
        # A matmul with the one-hot matrix `gather` selects the slice, and one with `scatter` restores its position.
        unit_indices = ops.reshape(ops.arange(units, dtype="int32"), (-1, 1))
        selected_indices = ops.expand_dims(ops.arange(slice_width, dtype="int32") + slice_index * slice_width, 0)
        gather = ops.cast(ops.equal(unit_indices, selected_indices), v.dtype)
        scatter = ops.transpose(gather)
        terms = compute_terms(ops.matmul(queries, gather), ops.matmul(keys, gather), ops.matmul(scatter, v), scatter)
        return tuple(total + ops.cast(term, "float32") for total, term in zip(totals, terms, strict=True))

    initial_totals = tuple(ops.zeros(shape, "float32") for shape in term_shapes)
    totals = ops.fori_loop(0, slice_count, add_slice, initial_totals)
    return tuple(ops.cast(total, v.dtype) for total in totals)
