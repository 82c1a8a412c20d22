"""A lexical shortlist: the likely target tokens of each source token, learned from sentence pairs."""

import zipfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from keras_align.arguments import require_positive
from keras_align.data.text.corpus import EncodedCorpus
from keras_align.errors import UserError
from keras_align.files import atomic_write
from keras_align.text import Tokenizer
from keras_align.types import FilePath

# A link is a source token and a target token in one sentence pair. Its key is `source * vocabulary_size + target`.
_LINKS_PER_CHUNK = 4_000_000  # bounds the memory use
_MAX_CHUNKS = 64  # bounds the run time
_CANDIDATE_FACTOR = 8  # between chunks, each source token keeps this many times `per_token` candidates
_EM_ITERATIONS = 4
_MIN_LINK_FREQUENCY = 0.003  # per occurrence of the source token; rarer translations only lengthen the shortlist


class Lexicon(NamedTuple):
    """The arguments of `ka.models.with_shortlist`.

    Attributes:
        common: The ids of the target tokens that are allowed in every sentence.
        translations: (V, k): the additional target tokens that each source token allows, padded with -1.
    """

    common: np.ndarray
    translations: np.ndarray

    def joined(self, other: "Lexicon") -> "Lexicon":
        """Returns the union of this lexicon and `other`."""
        return Lexicon(np.union1d(self.common, other.common), np.hstack([self.translations, other.translations]))

    def save(self, path: FilePath) -> None:
        """Writes the lexicon to the .npz file `path`, atomically."""
        with atomic_write(Path(path)) as temporary_path, temporary_path.open("wb") as stream:
            np.savez_compressed(stream, common=self.common, translations=self.translations)

    @classmethod
    def load(cls, path: FilePath) -> "Lexicon":
        """Returns the lexicon that `save` wrote to `path`."""
        try:
            with np.load(path, allow_pickle=False) as arrays:
                return cls(arrays["common"], arrays["translations"])
        except (KeyError, EOFError, ValueError, zipfile.BadZipFile) as error:
            raise UserError(f"{path} is damaged: {error}") from None


def learn_lexicon(corpus: EncodedCorpus, common: int = 1024, per_token: int = 12) -> Lexicon:
    """Selects the most frequent target tokens and, for each source token, itself and its likeliest translations.

    Translations are ranked by their expected counts under IBM Model 1 (Brown et al., 1993), and very unlikely ones are
    dropped. A large corpus is sampled: 256 million token pairs, or about 300,000 sentences of 30 tokens.

    Args:
        corpus: The sentence pairs.
        common: The number of frequent target tokens to allow in every sentence.
        per_token: The maximum number of target tokens per source token, the token itself included.

    Returns:
        A `Lexicon`.
    """
    require_positive(common=common, per_token=per_token)
    vocabulary_size = corpus.tokenizer.vocabulary_size
    source_vocabulary_size = corpus.tokenizer.source_vocabulary_size
    copy_ids = _get_copy_ids(corpus.tokenizer)
    shuffled_rows = np.random.default_rng(0).permutation(len(corpus))
    chunk_ids = np.cumsum(corpus.lengths[shuffled_rows].prod(axis=1, dtype=np.int64)) // _LINKS_PER_CHUNK
    link_keys: np.ndarray = np.zeros(0, np.int64)
    link_counts: np.ndarray = np.zeros(0)
    source_counts = np.zeros(source_vocabulary_size, np.int64)
    common_tokens = None
    for rows in np.split(shuffled_rows, np.flatnonzero(np.diff(chunk_ids)) + 1)[:_MAX_CHUNKS]:
        pairs = [tuple(np.asarray(tokens, np.int64) for tokens in corpus.pair(row)) for row in rows]
        if common_tokens is None:
            target_counts = np.bincount(np.concatenate([target for _, target in pairs]), minlength=vocabulary_size)
            common_tokens = np.argsort(-target_counts, kind="stable")[:common]
        source_tokens = np.concatenate([source for source, _ in pairs])
        source_counts += np.bincount(source_tokens, minlength=source_vocabulary_size)
        chunk_keys, chunk_counts = _estimate_link_counts(pairs, vocabulary_size)
        sources, targets = np.divmod(chunk_keys, vocabulary_size)
        is_candidate = ~np.isin(targets, common_tokens) & (targets != copy_ids[sources])
        link_keys, key_indices = np.unique(np.concatenate([link_keys, chunk_keys[is_candidate]]), return_inverse=True)
        link_counts = np.bincount(key_indices, np.concatenate([link_counts, chunk_counts[is_candidate]]))
        is_retained = _rank_links(link_keys // vocabulary_size, link_counts) < _CANDIDATE_FACTOR * per_token
        link_keys = link_keys[is_retained]
        link_counts = link_counts[is_retained]

    translations = np.full((source_vocabulary_size, per_token), -1, np.int32)
    translations[:, 0] = copy_ids  # names and numbers are copied from the source
    sources, targets = np.divmod(link_keys, vocabulary_size)
    columns = 1 + _rank_links(sources, link_counts)
    is_selected = (columns < per_token) & (link_counts >= _MIN_LINK_FREQUENCY * source_counts[sources])
    translations[sources[is_selected], columns[is_selected]] = targets[is_selected]
    return Lexicon(np.sort(np.asarray(common_tokens, np.int32)), translations)


def _get_copy_ids(tokenizer: Tokenizer) -> np.ndarray:
    """Returns the target id of each source token's piece, or -1 if the target vocabulary lacks that piece."""
    target_ids = {piece: token_id for token_id, piece in enumerate(tokenizer.pieces(range(tokenizer.vocabulary_size)))}
    source_pieces = tokenizer.source.get_pieces(range(tokenizer.source_vocabulary_size))
    return np.array([target_ids.get(piece, -1) for piece in source_pieces])


def _estimate_link_counts(pairs: list[tuple[np.ndarray, ...]], vocabulary_size: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the distinct link keys, sorted, and their expected counts after EM."""
    links = np.concatenate([(target[:, None] + source * vocabulary_size).ravel() for source, target in pairs])
    # The links of one target token are contiguous, and their posteriors sum to 1.
    source_lengths = np.concatenate([np.full(len(target), len(source)) for source, target in pairs])
    group_offsets = np.cumsum(source_lengths) - source_lengths
    keys, key_indices = np.unique(links, return_inverse=True)
    del links
    sources = keys // vocabulary_size
    probabilities = np.ones(len(keys))
    for _ in range(_EM_ITERATIONS):
        posteriors = probabilities[key_indices]
        posteriors /= np.repeat(np.add.reduceat(posteriors, group_offsets), source_lengths)
        expected_counts = np.bincount(key_indices, posteriors)
        probabilities = expected_counts / np.bincount(sources, expected_counts)[sources]
    return keys, expected_counts


def _rank_links(sources: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Returns each link's 0-based rank, by decreasing count, among those of its source token. `sources` is sorted."""
    ranks = np.empty(len(sources), int)
    ranks[np.lexsort((-counts, sources))] = np.arange(len(sources)) - np.searchsorted(sources, sources)
    return ranks
