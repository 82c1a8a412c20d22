"""Word links from a translator's attention over given sentence pairs."""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from keras import ops

from keras_align.arguments import require_choice
from keras_align.errors import UserError
from keras_align.models import Seq2Seq
from keras_align.runtime.batching import group_by_length
from keras_align.runtime.errors import raise_after_results
from keras_align.runtime.lines import Line, require_valid_text
from keras_align.runtime.tokenizer import MAX_PIECES, require_token_count
from keras_align.text import Tokenizer
from keras_align.text.piece_groups import PieceGroups, encode_words

_MAX_CHUNK_PAIRS = 4096  # sorted by length together; bounds the memory of a long stream
_SMOOTHING = 0.1  # added to each source word's total attention, so that a near-zero total cannot inflate its weights


class WordAlignment(NamedTuple):
    """The alignment of one sentence pair.

    Attributes:
        source: The source words.
        target: The target words.
        weights: Shape (target words, source words). Each target word's fraction of a source word's total attention.
        error: Why the pair was not aligned, or `None`. An invalid pair has no words.
    """

    source: list[str]
    target: list[str]
    weights: np.ndarray
    error: str | None = None

    @property
    def links(self) -> list[tuple[int, int]]:
        """Sorted zero-based (source, target) indices: the source word of highest weight for each target word."""
        return sorted((int(row.argmax()), target_index) for target_index, row in enumerate(self.weights) if row.any())

    def pharaoh(self) -> str:
        """Returns the links in Pharaoh format, such as `0-0 1-2`."""
        return " ".join(f"{source_index}-{target_index}" for source_index, target_index in self.links)


class _EncodedPair(NamedTuple):
    prefix_ids: list[int]  # the source prefix or language code, which the encoder reads but which is no word
    source: PieceGroups
    target: PieceGroups
    error: str | None = None


def align_words(
    model: Seq2Seq, pairs: Iterable[tuple[Line, Line]], layer: int | None = None, offset: int = 0
) -> Iterator[WordAlignment]:
    """Aligns the words of sentence pairs by forced decoding. Words are separated by whitespace.

    Args:
        model: A translator with a tokenizer and attention.
        pairs: (source, target) strings. A pair with a blank side has no links.
        layer: An index into the decoder's `layer_alignments`, which may be negative; by default their mean is used.
        offset: 0 uses the step that predicts a target token, 1 the next step, which takes it as input.

    Returns:
        An iterator with one alignment per pair, in order. An invalid pair's alignment is empty and has an `error`,
        and the iterator then raises `InvalidItemsError` after its last result.
    """
    if not isinstance(model, Seq2Seq) or model.tokenizer is None or not model.source_spec.is_text:
        raise UserError("Word links need a translator: `model` must be a Seq2Seq that takes text and has a tokenizer.")
    require_choice("offset", offset, (0, 1))
    tokenizer = model.tokenizer
    limits = [min(limit or MAX_PIECES, MAX_PIECES) for limit in (model.max_source_length, model.decoder.max_length)]
    encoded_pairs = (_encode_pair(pair, number, tokenizer, *limits) for number, pair in enumerate(pairs, start=1))
    chunks = iter(lambda: list(itertools.islice(encoded_pairs, _MAX_CHUNK_PAIRS)), [])
    aligned_chunks = (_align_chunk(model, tokenizer, chunk, layer, offset) for chunk in chunks)
    return raise_after_results(itertools.chain.from_iterable(aligned_chunks), "pairs")


def _encode_pair(
    pair: tuple[Line, Line], line_number: int, tokenizer: Tokenizer, source_limit: int, target_limit: int
) -> _EncodedPair:
    if isinstance(pair, str) or len(pair) != 2:
        raise UserError(f"`pairs` must be a list of (source, target) pairs. Received an item: {pair!r:.60}")
    source_description = f"Line {line_number} of the source"
    target_description = f"Line {line_number} of the target"
    try:
        language_code, source_text = tokenizer.split_language_code(require_valid_text(pair[0], source_description))
        prefix_ids = tokenizer.encode([language_code])[0][:-1]
        source = encode_words(source_text, tokenizer.source)
        require_token_count(source_description, len(prefix_ids) + len(source.ids) + 1, source_limit)
        target = encode_words(require_valid_text(pair[1], target_description), tokenizer.target)
        require_token_count(target_description, len(target.ids) + 1, target_limit)
    except UserError as error:
        no_words = PieceGroups([], [], [])
        return _EncodedPair([], no_words, no_words, str(error))
    return _EncodedPair(prefix_ids, source, target)


def _align_chunk(
    model: Seq2Seq, tokenizer: Tokenizer, pairs: list[_EncodedPair], layer: int | None, offset: int
) -> list[WordAlignment]:
    attentions = [np.zeros((len(pair.target.ids), len(pair.source.ids)), "float32") for pair in pairs]
    lengths = [max(attention.shape) if attention.size else 0 for attention in attentions]
    for indices in group_by_length(lengths):
        batch_attention = _compute_attention(model, tokenizer, [pairs[index] for index in indices], layer)
        for index, padded_attention in zip(indices, batch_attention, strict=True):
            target_length, source_length = attentions[index].shape
            sentence_attention = padded_attention[:, len(pairs[index].prefix_ids) :]
            attentions[index] = sentence_attention[offset : offset + target_length, :source_length]
    return [_merge_pieces(attention, pair) for attention, pair in zip(attentions, pairs, strict=True)]


def _compute_attention(
    model: Seq2Seq, tokenizer: Tokenizer, pairs: list[_EncodedPair], layer: int | None
) -> np.ndarray:
    """Returns attention (B, T, S), where T includes the target's BOS and S the source's prefix and EOS."""
    source = tokenizer.pad([[*pair.prefix_ids, *pair.source.ids, model.special_ids.end] for pair in pairs])
    target = tokenizer.pad([[model.special_ids.start, *pair.target.ids] for pair in pairs])
    memory, memory_mask, _ = model.encode([ops.convert_to_tensor(source)])
    alignments = model.decoder.layer_alignments(ops.convert_to_tensor(target), memory, memory_mask)
    if layer is not None:
        if not -len(alignments) <= layer < len(alignments):
            raise UserError(f"There is no layer {layer}: this decoder gives {len(alignments)}, indexed from 0.")
        alignments = [alignments[layer]]
    attention = np.mean([ops.convert_to_numpy(ops.cast(alignment, "float32")) for alignment in alignments], axis=0)
    if not attention.any():
        raise UserError("This model's decoder has no attention, so it cannot link words; train one with attention.")
    return attention


def _merge_pieces(attention: np.ndarray, pair: _EncodedPair) -> WordAlignment:
    weights = pair.target.compute_sum_matrix() @ attention @ pair.source.compute_sum_matrix().T
    # Normalizing per source word discounts the words that receive attention from every target word.
    weights /= weights.sum(axis=0) + _SMOOTHING
    return WordAlignment(pair.source.labels, pair.target.labels, weights, pair.error)
