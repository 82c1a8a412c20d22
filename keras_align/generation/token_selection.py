"""Chooses the tokens with which each beam may continue: the most probable ones, or one at random."""

import dataclasses
from typing import Any

from keras import ops

from keras_align.backend.indexing import create_range, gather, gather_columns
from keras_align.generation import sampling
from keras_align.generation.constraints import compute_penalty, create_token_penalty
from keras_align.generation.options import SearchOptions
from keras_align.generation.top_k import top_k
from keras_align.text import SpecialIds
from keras_align.types import Nest, Tensor


@dataclasses.dataclass
class TokenSelector:
    """Selects the next tokens for one batch.

    Attributes:
        head: Maps features to logits.
        special_ids: The padding, BOS and EOS ids.
        options: The search options.
        row_count: R, the number of beams in the batch.
        candidates: From a `ShortlistHead`: the only tokens that are scored. Otherwise empty.
        uniforms: For sampling, the random numbers of every step, (R, T, N).
    """

    head: Any
    special_ids: SpecialIds
    options: SearchOptions
    row_count: Tensor
    candidates: Nest
    uniforms: Nest

    def select_tokens(self, features: Tensor, ids: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the log-probabilities and ids, both (R, k), of the tokens that may follow `ids` at `index`."""
        options = self.options
        log_probs = self._compute_log_probs(features, ids, index)
        if not options.is_sampling:
            # Take `beam_size + 1` tokens per beam: the length penalty can rank EOS below the next candidate.
            return self._find_top_tokens(log_probs, options.beam_size + (options.beam_size > 1))
        uniforms = gather(self.uniforms, index, axis=1)
        if options.top_k:
            log_probs, tokens = self._find_top_tokens(log_probs, options.top_k)
            columns = sampling.sample_sorted_columns(log_probs, uniforms, options)
            return gather_columns(log_probs, columns), gather_columns(tokens, columns)
        if not self.candidates:
            log_probs = ops.add(log_probs, create_token_penalty(log_probs.shape[-1], self.special_ids.suppressed_ids))
        columns = sampling.sample_columns(log_probs, uniforms, options)
        return gather_columns(log_probs, columns), self._get_candidate_ids(columns) if self.candidates else columns

    def _compute_log_probs(self, features: Tensor, ids: Tensor, index: Tensor) -> Tensor:
        """Returns the log-probabilities of the vocabulary, or of the candidates, plus the constraints' penalty."""
        if not self.candidates:
            log_probs = ops.log_softmax(ops.cast(self.head(features), "float32"))
            penalty = compute_penalty(ids, index, log_probs.shape[-1], self.special_ids, self.options)
            return log_probs if penalty is None else log_probs + penalty
        log_probs = self.head.compute_candidate_log_probs(features, self.candidates, self.options.beam_size)
        penalty = compute_penalty(ids, index, self.head.embedding.vocabulary_size, self.special_ids, self.options)
        if penalty is None:
            return log_probs
        candidate_ids = gather(self.candidates.tokens, create_range(self.row_count) // self.options.beam_size)
        return log_probs + gather_columns(penalty, candidate_ids)

    def _find_top_tokens(self, log_probs: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """Returns the `k` largest `log_probs` of each beam in descending order, and their token ids, both (R, k)."""
        if not self.candidates:
            return top_k(log_probs, min(k, log_probs.shape[-1]), self.row_count, self.special_ids.suppressed_ids)
        token_log_probs, columns = ops.top_k(log_probs, min(k, self.head.embedding.vocabulary_size))
        return token_log_probs, self._get_candidate_ids(columns)

    def _get_candidate_ids(self, columns: Tensor) -> Tensor:
        candidate_ids = self.candidates.tokens
        batch_indices = create_range(self.row_count) // self.options.beam_size
        row_offsets = ops.expand_dims(batch_indices * ops.shape(candidate_ids)[1], 1)
        return gather(ops.reshape(candidate_ids, [-1]), columns + row_offsets)
