"""An output head that restricts the search to the tokens that each source is likely to need."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from keras import ops
from numpy.typing import ArrayLike

from keras_align.arguments import require_positive, require_range
from keras_align.backend.dtypes import get_index_variable_dtype
from keras_align.layers.base import register
from keras_align.layers.core.token_embedding import TokenEmbedding
from keras_align.layers.heads.output_head import OutputHead
from keras_align.ops.masking import LARGE_NEGATIVE
from keras_align.types import Tensor

_PADDING = -1.0  # in a list of token ids, which is in float32 for `top_k`
_MIN_HALF_VARIANCE = 1e-3  # of the tail's logits; below it, Σ has no measurable effect


class Candidates(NamedTuple):
    """The shortlist of each batch item: F common tokens, followed by L tokens that depend on its source."""

    tokens: Tensor  # (B, F + L)
    embeddings: Tensor  # (B, L, D)
    logit_bias: Tensor  # (B, 1, L), `LARGE_NEGATIVE` where a shorter list is padded to L


@register
class ShortlistHead(OutputHead):
    """An `OutputHead` for which the search scores only `common ∪ ⋃_j translations[source_j]`, per batch item.

    `P(v) = exp(f·E_v) / (Σ_{u∈shortlist} exp(f·E_u) + N·exp(f·μ + ½·fᵀΣf))`. The last term is the tail: it estimates
    the N tokens outside `common` from a Gaussian fit to their embeddings. Without it, a beam whose best token is not in
    the shortlist is overconfident. `ka.models.with_shortlist` creates this layer.
    (Jean et al., 2015, "On Using Very Large Target Vocabulary for Neural Machine Translation", section 3.3.)

    Args:
        embedding: The output embedding E.
        common: The token ids that are in every shortlist.
        source_size: The size of the source vocabulary.
        per_token: The maximum number of translations per source token.
        **kwargs: Base layer arguments, such as `name` and `dtype`.

    Call arguments:
        features: The decoder's output f, with the embedding's width.

    Returns:
        The float32 logits of the whole vocabulary. Only the search uses the shortlist.

    Shapes: `features` (..., D) -> (..., V); the `translations` weight is (source_size, per_token).

    >>> head = ka.layers.ShortlistHead(ka.layers.TokenEmbedding(10, 8), common=[2, 3], source_size=6, per_token=1)
    >>> head.fill([[-1], [-1], [-1], [7], [9], [7]])
    >>> head.allowed([3, 5]).tolist()
    [2, 3, 7]
    """

    def __init__(
        self, embedding: TokenEmbedding, common: Sequence[int], source_size: int, per_token: int, **kwargs: Any
    ) -> None:
        super().__init__(embedding, **kwargs)
        require_positive(common=len(common), source_size=source_size, per_token=per_token)
        require_range("min(common)", min(common), minimum=0)
        require_range("max(common)", max(common), below=embedding.vocabulary_size)
        self.common = tuple(map(int, common))
        self.source_size = source_size
        self.per_token = per_token
        self.translations = self.add_weight(
            (source_size, per_token), "zeros", get_index_variable_dtype(), trainable=False, name="translations"
        )
        self.tail_mean = self.add_weight((embedding.width,), "zeros", trainable=False, autocast=False, name="tail_mean")
        self.tail_half_covariance = self.add_weight(
            (embedding.width, embedding.width), "zeros", trainable=False, autocast=False, name="tail_half_covariance"
        )
        if embedding.use_logit_bias:
            self.tail_bias = self.add_weight((1,), "zeros", trainable=False, autocast=False, name="tail_bias")

    def fill(self, translations: ArrayLike) -> None:
        """Sets the translation table, and estimates μ and Σ from the current embedding.

        Args:
            translations: Target token ids of shape (source_size, per_token), padded with -1.
        """
        translations = np.asarray(translations)
        require_range("max(translations)", translations.max(), below=self.embedding.vocabulary_size)
        self.translations.assign(translations)
        tail_embeddings = np.delete(ops.convert_to_numpy(self.embedding.table), self.common, axis=0)
        if len(tail_embeddings):
            self.tail_mean.assign(tail_embeddings.mean(axis=0))
            self.tail_half_covariance.assign(0.5 * np.atleast_2d(np.cov(tail_embeddings.T, bias=True)))
            if self.embedding.use_logit_bias:
                self._fit_tail_bias(tail_embeddings)

    def calibrate_tail(self, features: ArrayLike) -> None:
        """Scales Σ so that the tail term equals the true sum, at the median of `features` (N, D).

        Pretrained embeddings are far from Gaussian: without this, t5-small's tail term is six times too large.
        """
        features = np.asarray(features, np.float32)
        tail_logits = np.delete(ops.convert_to_numpy(self(features)), self.common, axis=1)
        half_variances = np.sum(features @ ops.convert_to_numpy(self.tail_half_covariance) * features, axis=1)
        is_informative = half_variances > _MIN_HALF_VARIANCE
        if not is_informative.any():
            return
        estimates = ops.convert_to_numpy(self.compute_tail_logit(features))[:, 0]
        errors = np.logaddexp.reduce(tail_logits, axis=1) - estimates
        factor = 1 + np.median(errors[is_informative] / half_variances[is_informative])
        self.tail_half_covariance.assign(self.tail_half_covariance * float(max(factor, 0)))

    def allowed(self, source: Sequence[int]) -> np.ndarray:
        """Computes the shortlist of one source sequence.

        Args:
            source: The source token ids, (S,).

        Returns:
            The sorted ids of the target tokens in its shortlist.
        """
        translations = ops.convert_to_numpy(self.translations)[np.asarray(source, int)]
        return np.union1d(self.common, translations[translations >= 0])

    def compute_tail_logit(self, features: Tensor) -> Tensor:
        """Returns the logarithm (..., 1) of the tail term for `features` (..., D), in float32."""
        features = ops.cast(features, "float32")
        tail_size = self.embedding.vocabulary_size - len(self.common)
        log_tail_size = math.log(tail_size) if tail_size else LARGE_NEGATIVE
        tail_embedding = ops.matmul(features, self.tail_half_covariance) + self.tail_mean
        tail_logit = ops.sum(tail_embedding * features, axis=-1, keepdims=True) + log_tail_size
        return tail_logit + self.tail_bias if self.embedding.use_logit_bias else tail_logit

    def select_candidates(self, source: Tensor, min_count: int = 1, static_shape: bool = False) -> Candidates:
        """Selects the shortlist of each batch item.

        Args:
            source: The source token ids, (B, S).
            min_count: The lower bound on L, the number of source-dependent candidates.
            static_shape: Whether L depends only on S. Otherwise it is the length of the longest list in the batch.

        Returns:
            The input of `compute_candidate_log_probs`.
        """
        batch_size, source_length = ops.shape(source)
        translation_count = source_length * self.per_token
        translations = ops.take(self.translations, ops.cast(source, "int32"), axis=0)
        translations = ops.cast(ops.reshape(translations, (batch_size, translation_count)), "float32")
        translations = ops.pad(translations, [[0, 0], [0, min_count]], constant_values=_PADDING)
        max_count = translation_count + min_count

        # The first sort makes duplicates adjacent. The second moves the padding that replaces them to the end.
        sorted_tokens, _ = ops.top_k(translations, max_count)
        previous_tokens = ops.concatenate([sorted_tokens[:, :1] + 1.0, sorted_tokens[:, :-1]], axis=1)
        unique_tokens = ops.where(sorted_tokens < previous_tokens, sorted_tokens, _PADDING)
        max_unique_count = ops.max(ops.sum(ops.cast(unique_tokens >= 0.0, "int32"), axis=1))
        candidate_count = max_count if static_shape else ops.maximum(max_unique_count, min_count)
        padded_tokens, _ = ops.top_k(unique_tokens, candidate_count)

        tokens = ops.cast(ops.relu(padded_tokens), "int32")
        common_tokens = ops.zeros((batch_size, 1), "int32") + np.array([self.common], np.int32)
        logit_bias = self._add_logit_bias(ops.where(padded_tokens < 0.0, LARGE_NEGATIVE, 0.0), tokens)
        return Candidates(
            tokens=ops.concatenate([common_tokens, tokens], axis=1),
            embeddings=self._gather_embeddings(tokens),
            logit_bias=ops.expand_dims(logit_bias, 1),
        )

    def compute_candidate_log_probs(
        self, features: Tensor, candidates: Candidates, beam_size: int | None = None
    ) -> Tensor:
        """Scores the shortlist for one decoding step.

        Args:
            features: The decoder's output for K beams per batch item, (R, D).
            candidates: The result of `select_candidates`.
            beam_size: K, if it is known. It selects the faster order of the operands.

        Returns:
            The float32 log-probabilities of `candidates.tokens`, (R, F + L).
        """
        features = ops.cast(features, "float32")
        batch_size, candidate_count, width = ops.shape(candidates.embeddings)
        beam_features = ops.reshape(features, (batch_size, -1, width))
        # Runtimes copy the right operand of a matmul, unless the left one is a single row.
        if beam_size == 1:
            candidate_logits = ops.matmul(beam_features, ops.swapaxes(candidates.embeddings, 1, 2))
        else:
            candidate_logits = ops.swapaxes(ops.matmul(candidates.embeddings, ops.swapaxes(beam_features, 1, 2)), 1, 2)
        candidate_logits = ops.reshape(candidate_logits + candidates.logit_bias, (-1, candidate_count))
        common_embeddings = self._gather_embeddings(np.array(self.common, np.int32))
        common_logits = ops.matmul(features, ops.transpose(common_embeddings))
        common_logits = self._add_logit_bias(common_logits, np.array(self.common, np.int32))
        logits = ops.concatenate([common_logits, candidate_logits, self.compute_tail_logit(features)], axis=1)
        return ops.log_softmax(logits)[:, :-1]

    def _fit_tail_bias(self, tail_embeddings: np.ndarray) -> None:
        """Extends the Gaussian to the logit bias b, which multiplies each token's term by `exp(b)`."""
        biases = np.delete(ops.convert_to_numpy(self.embedding.logit_bias), self.common)
        # Weighting the tokens, unlike a further Gaussian dimension, is robust to a bias that suppresses a token.
        weights = np.exp(biases.astype("float64") - biases.max())
        self.tail_bias.assign([biases.max() + np.log(weights.mean())])
        self.tail_mean.assign(np.average(tail_embeddings, axis=0, weights=weights))
        self.tail_half_covariance.assign(0.5 * np.atleast_2d(np.cov(tail_embeddings.T, bias=True, aweights=weights)))

    def _add_logit_bias(self, logits: Tensor, tokens: Tensor) -> Tensor:
        if not self.embedding.use_logit_bias:
            return logits
        return logits + ops.take(self.embedding.logit_bias, tokens, axis=0)

    def _gather_embeddings(self, tokens: Tensor) -> Tensor:
        return ops.cast(ops.take(self.embedding.table, tokens, axis=0), "float32")
