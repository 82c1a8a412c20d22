"""Monotonic attention."""

from typing import Any

import keras
from keras import ops

from keras_align.arguments import require_choice, require_range
from keras_align.errors import UserError
from keras_align.layers.attention.memory_attention import MemoryAttention, require_memory_attention
from keras_align.layers.base import declare_inputs, register
from keras_align.ops.linear_recurrence import shift_right, solve_recurrence, solve_recurrence_blockwise
from keras_align.ops.masking import one_hot_first_valid, zero_padding
from keras_align.ops.scan import State, scan_sequence
from keras_align.types import Shape, Tensor


@register
class MonotonicAttention(MemoryAttention):
    """Attention whose position in the memory never decreases from one query to the next.

    Each query scans the memory from the previous query's position, and selects j with probability `p_j = σ(e_j + r)`:
    `a_j = p_j·u_j`, `u_j = (1 − p_{j−1})·u_{j−1} + a′_j`. The previous alignment a′ is initially one-hot at the first
    valid position. A row sums to 1 minus the probability that no position is selected.
    (Raffel et al., 2017, "Online and Linear-Time Attention by Enforcing Monotonic Alignments".)

    Args:
        scorer: The `BahdanauAttention` or `LuongAttention` that computes e.
        mode: "parallel" and "recursive" both compute a exactly, in 8·S + (S/8)² and S² operations per query.
            "hard", for inference, selects the first position with `p_j > ½`.
        noise: The standard deviation of Gaussian noise added to e in training, which drives p towards 0 or 1.
        initial_bias: The initial value of the trainable scalar r.
        **kwargs: Base layer arguments, such as `name` and `dtype`.

    Call arguments:
        query: One query (B, Dq), or a sequence of queries (B, T, Dq).
        memory: Shape (B, S, Dm).
        query_mask: Shape (B,) or (B, T), true at valid positions. Defaults to the Keras mask of `query`.
        memory_mask: Shape (B, S). Defaults to the Keras mask of `memory`.
        previous: The alignment (B, S) that precedes the first query.
        return_attention_scores: Whether to also return the alignment.
        training: Whether to add the noise.

    Returns:
        The context (B, Dm) or (B, T, Dm) and, with `return_attention_scores`, the alignment (B, S) or (B, T, S).

    >>> attention = ka.layers.MonotonicAttention(ka.layers.BahdanauAttention(units=3), noise=1.0)
    >>> attention(np.ones((2, 4, 5), "float32"), np.ones((2, 9, 7), "float32")).shape
    TensorShape([2, 4, 7])
    """

    def __init__(
        self,
        scorer: MemoryAttention,
        mode: str = "parallel",
        noise: float = 0.0,
        initial_bias: float = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        require_memory_attention("scorer", scorer)
        require_choice("mode", mode, tuple(_MODES))
        require_range("noise", noise, minimum=0)
        self.scorer = scorer
        self.mode = mode
        self.noise = noise
        self.initial_bias = initial_bias
        self.seed_generator = keras.random.SeedGenerator() if noise else None

    def build(self, query_shape: Shape, memory_shape: Shape) -> None:
        if not self.scorer.built:
            self.scorer.build(query_shape, memory_shape)
        self.bias = self.add_weight((), keras.initializers.Constant(self.initial_bias), name="bias")

    @declare_inputs(query="B T Dq | B Dq", memory="B S Dm", previous="B S")
    def call(  # type: ignore[override]
        self,
        query: Tensor,
        memory: Tensor,
        query_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        previous: Tensor | None = None,
        return_attention_scores: bool = False,
        training: bool | None = None,
    ) -> Tensor:
        keyed_memory = self.project_memory(memory, memory_mask)
        if previous is None:
            previous = one_hot_first_valid(keyed_memory.mask, self.compute_dtype)
        if len(query.shape) == 2:
            noise = self.sample_score_noise(ops.shape(previous)) if training else None
            context, weights = self.step(query, keyed_memory, previous, noise)
        else:
            scores = self.compute_scores(query, keyed_memory.keys)
            if training and self.noise:
                scores = scores + self.sample_score_noise(ops.shape(scores))

            def step(state: State, step_scores: Tensor, time_index: Tensor) -> State:
                return {"weights": self.compute_step_weights(step_scores, keyed_memory.mask, state["weights"])}

            _, history = scan_sequence(step, {"weights": previous}, scores, query_mask, ["weights"], training=training)
            weights = zero_padding(history["weights"], query_mask)
            context = ops.matmul(weights, keyed_memory.values)
        return (context, weights) if return_attention_scores else context

    def compute_keys(self, memory: Tensor) -> Tensor:
        return self.scorer.compute_keys(memory)

    def compute_scores(self, query: Tensor, keys: Tensor, is_step: bool = False) -> Tensor:
        scores = self.scorer.compute_scores(query, keys, is_step)
        return scores + ops.cast(self.bias, scores.dtype)

    def sample_score_noise(self, shape: Shape) -> Tensor | None:
        if not self.noise:
            return None
        return keras.random.normal(shape, stddev=self.noise, dtype=self.compute_dtype, seed=self.seed_generator)

    def compute_step_weights(self, scores: Tensor, mask: Tensor, previous: Tensor | None) -> Tensor:
        if previous is None:
            raise UserError("`previous` must be the previous step's alignment (R, S). Received: previous=None")
        float32_scores = ops.cast(scores, "float32")
        if self.mode == "hard":
            select_probabilities = ops.cast(float32_scores > 0, "float32")
        else:
            select_probabilities = ops.sigmoid(float32_scores)
        select_probabilities = ops.reshape(select_probabilities * ops.cast(mask, "float32"), ops.shape(previous))
        reach_probabilities = _MODES[self.mode](select_probabilities, ops.cast(previous, "float32"))
        weights = select_probabilities * reach_probabilities
        return ops.cast(ops.reshape(weights, ops.shape(scores)), scores.dtype)


# Each mode maps p and a′, both (R, S), to u: the probability that the scan reaches each position.


def _compute_reach_recursive(select_probabilities: Tensor, previous: Tensor) -> Tensor:
    return solve_recurrence(_compute_log_decay(select_probabilities), previous)


def _compute_reach_parallel(select_probabilities: Tensor, previous: Tensor) -> Tensor:
    return solve_recurrence_blockwise(_compute_log_decay(select_probabilities), previous)


def _compute_reach_hard(select_probabilities: Tensor, previous: Tensor) -> Tensor:
    is_reachable = ops.cumsum(previous, axis=1)
    earlier_selection_count = ops.cumsum(shift_right(select_probabilities * is_reachable), axis=1)
    return is_reachable * ops.cast(earlier_selection_count < 0.5, "float32")


def _compute_log_decay(select_probabilities: Tensor) -> Tensor:
    """Returns `log(1 − p_{j−1})` at index j."""
    return shift_right(ops.log(ops.maximum(1.0 - select_probabilities, 1e-20)))


_MODES = {"parallel": _compute_reach_parallel, "recursive": _compute_reach_recursive, "hard": _compute_reach_hard}
