"""Inferring from a corpus whether its model translates one sentence at a time."""

import unicodedata
from collections.abc import Sequence

import numpy as np

from keras_align.data import EncodedCorpus
from keras_align.runtime.sentences import split_sentences

_SAMPLE_SIZE = 1000
_MIN_SINGLE_SENTENCE_FRACTION = 0.9  # sentence-aligned corpora have some lines of two, and the segmenter makes errors
_MIN_TARGET_TO_SOURCE_LENGTH = 0.5  # shorter targets are summaries or labels
_MIN_SENTENCE_WORDS = 3
_MIN_SENTENCE_UNCASED_LETTERS = 5  # Chinese, Japanese and Thai do not separate words


def infer_split_sentences(corpus: EncodedCorpus, default: bool | None) -> bool | None:
    """Returns whether a model trained on `corpus` should have its input split into sentences.

    Args:
        corpus: The training pairs, of which a fixed random sample is read.
        default: The result for a corpus that is evidence for neither answer, such as a glossary.

    Returns:
        False if most sources hold several sentences, if the targets are much shorter than the sources, or if either
        side is mostly numeric, as dates are. Otherwise true if the pairs are natural-language sentences and nearly
        all sources hold only one. Otherwise `default`.
    """
    rows = np.random.default_rng(0).choice(len(corpus), min(len(corpus), _SAMPLE_SIZE), replace=False)
    tokenizer = corpus.tokenizer
    pairs = [(tokenizer.decode_source(source), tokenizer.decode(target)) for source, target in map(corpus.pair, rows)]
    is_single_sentence = [len(split_sentences(source)) == 1 for source, _ in pairs]
    if not _is_majority(is_single_sentence):
        return False
    source_length = sum(_measure_length(source) for source, _ in pairs)
    target_length = sum(_measure_length(target) for _, target in pairs)
    if target_length < _MIN_TARGET_TO_SOURCE_LENGTH * source_length:
        return False
    if _is_majority([any(map(_is_numeric, pair)) for pair in pairs]):
        return False
    is_natural_language = _is_majority([all(map(_has_sentence_length, pair)) for pair in pairs])
    return True if is_natural_language and np.mean(is_single_sentence) >= _MIN_SINGLE_SENTENCE_FRACTION else default


def _measure_length(text: str) -> int:
    """Returns a length that is comparable between scripts: one CJK character translates about three letters."""
    return sum(3 if unicodedata.east_asian_width(character) == "W" else 1 for character in text)


def _is_majority(flags: Sequence[bool]) -> bool:
    return 2 * sum(flags) > len(flags)


def _is_numeric(text: str) -> bool:
    """Returns whether at least a third of the words contain a digit."""
    words = text.split()
    return 3 * sum(any(map(str.isdigit, word)) for word in words) >= len(words)


def _has_sentence_length(text: str) -> bool:
    # Single letters are not words: a transliteration corpus may put a space between characters.
    word_count = sum(sum(map(str.isalpha, word)) > 1 for word in text.split())
    uncased_letter_count = sum(unicodedata.category(character) == "Lo" for character in text)
    return word_count >= _MIN_SENTENCE_WORDS or uncased_letter_count >= _MIN_SENTENCE_UNCASED_LETTERS
