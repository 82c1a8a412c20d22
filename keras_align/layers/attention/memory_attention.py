"""The base class of single-head attention whose values are the unprojected memory."""

from typing import NamedTuple

from keras import ops

from keras_align.backend.onednn import batched_matmul
from keras_align.errors import UserError
from keras_align.layers.base import Layer, declare_inputs
from keras_align.ops.attention import zero_unattended
from keras_align.ops.masking import compute_attention_mask, get_mask_or_ones, masked_softmax, zero_padding
from keras_align.types import Shape, Tensor


class KeyedMemory(NamedTuple):
    """The memory as a decoding step reads it: one row per batch item, shared by its beams."""

    keys: Tensor  # (B, S, units)
    values: Tensor  # (B, S, Dm)
    mask: Tensor  # (B, S)


class MemoryAttention(Layer):
    """`a = softmax(score(q, keys(m)))` over the unmasked memory, and `context = Σ_j a_j·m_j`.

    Subclasses implement `compute_keys` and `compute_scores`.
    """

    def compute_keys(self, memory: Tensor) -> Tensor:
        """Returns the term of the score that depends only on `memory`: (B, S, Dm) -> (B, S, units)."""
        raise NotImplementedError

    def compute_scores(self, query: Tensor, keys: Tensor, is_step: bool = False) -> Tensor:
        """Returns the scores (B, T, S) of `query` (B, T, Dq) and `keys` (B, S, units). If `is_step`, T is K."""
        raise NotImplementedError

    @declare_inputs(query="B T Dq | B Dq", memory="B S Dm", attention_mask="T? S? | B? T? S?")
    def call(
        self,
        query: Tensor,
        memory: Tensor,
        query_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        attention_mask: Tensor | None = None,
        use_causal_mask: bool = False,
        return_attention_scores: bool = False,
    ) -> Tensor:
        if len(query.shape) == 2:
            if attention_mask is not None or use_causal_mask:
                raise UserError(
                    "`attention_mask` and `use_causal_mask` require a `query` of shape (B, T, Dq). For a single "
                    f"query, mask the memory instead. Received: query.shape={tuple(query.shape)}"
                )
            context, weights = self.step(query, self.project_memory(memory, memory_mask))
        else:
            mask = compute_attention_mask(query, memory, query_mask, memory_mask, attention_mask, use_causal_mask)
            if attention_mask is not None:
                memory = zero_unattended(memory, mask)
            weights = masked_softmax(self.compute_scores(query, self.compute_keys(memory)), mask)
            context = self.transform_context(ops.matmul(weights, memory), query)
        return (context, weights) if return_attention_scores else context

    def project_memory(self, memory: Tensor, mask: Tensor | None) -> KeyedMemory:
        """Computes the keys of `memory` (B, S, Dm) with its `mask` (B, S) once, for every `step`."""
        values = zero_padding(ops.cast(memory, self.compute_dtype), mask)
        return KeyedMemory(self.compute_keys(values), values, get_mask_or_ones(memory, mask))

    def step(
        self, query: Tensor, memory: KeyedMemory, previous: Tensor | None = None, noise: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Attends with one query per beam.

        Args:
            query: Shape (R, Dq).
            memory: The result of `project_memory`.
            previous: The weights (R, S) of the previous step, which monotonic attention requires.
            noise: A sample (R, S) from `sample_score_noise`, added to the scores.

        Returns:
            The context (R, Dm) and the weights (R, S).
        """
        batch_size, memory_length, width = ops.shape(memory.values)
        beam_queries = ops.reshape(query, (batch_size, -1, query.shape[-1]))
        scores = self.compute_scores(beam_queries, memory.keys, is_step=True)
        if noise is not None:
            scores = scores + ops.reshape(noise, ops.shape(scores))
        weights = self.compute_step_weights(scores, ops.expand_dims(memory.mask, 1), previous)
        context = ops.reshape(batched_matmul(weights, memory.values), (-1, width))
        return self.transform_context(context, query), ops.reshape(weights, (-1, memory_length))

    def transform_context(self, context: Tensor, query: Tensor) -> Tensor:
        """Returns the output for `context`. A subclass may apply a function of `query`, such as a gate."""
        return context

    def compute_step_weights(self, scores: Tensor, mask: Tensor, previous: Tensor | None) -> Tensor:
        """Returns the weights of one step from its `scores`, the memory's `mask` and the `previous` weights."""
        return masked_softmax(scores, mask)

    def sample_score_noise(self, shape: Shape) -> Tensor | None:
        """Returns the training noise of the scores, if any. A decoder samples it for all steps before its loop."""
        return None


def require_memory_attention(name: str, layer: object) -> None:
    """Raises `UserError` unless the argument `name`, with value `layer`, is a `MemoryAttention`."""
    if not isinstance(layer, MemoryAttention):
        raise UserError(
            f"`{name}` must be a layer such as `BahdanauAttention` or `LuongAttention`. Received: {name}={layer!r}"
        )
