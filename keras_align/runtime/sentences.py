"""Splitting a line into sentences, and joining their translations."""

import itertools
import re
from collections.abc import Iterable

from . import abbreviations

# A superset of Unicode's sentence terminators: the ASCII ones, and every non-ASCII symbol.
_POSSIBLE_TERMINATOR = re.compile(r"[.!?]|[^\x00-\x7f\w\s]")
_WORD_CHARACTER = re.compile(r"\w")
# Han, kana, and CJK and full-width punctuation. Korean and Thai do put a space between sentences.
_UNSPACED_CHARACTER = re.compile("[\u2e80-\u312f\u31a0-\u9fff\uf900-\ufaff\uff00-\uff9f\U00020000-\U0003ffff]")
# A model does not record its source language. The English rules recognize the terminators of every script, and
# `_is_sentence_boundary` rejects the boundaries that they find after other languages' abbreviations.
_SEGMENTER_LANGUAGE = "en"
_PAIRED_MARK = re.compile(r"""["'`()\[\]{}«»‹›‘’‚“”„（）「」『』《》【】]""")
_MIN_QUOTED_SENTENCE_BYTES = 16  # a shorter one, such as a sign's "Stop. Look.", stays in the surrounding sentence
_CONTEXT_CHARACTERS = 40  # on each side of a boundary
_MAX_UNLISTED_ABBREVIATION_LENGTH = 3
_WORDS_BEFORE_PERIOD = re.compile(r"(?:\b(\w+)\s+)?(?<![\w'’°/])(\w+)\.\s*$")
_WORD = re.compile(r"\w+")


def split_sentences(text: str) -> list[str]:
    """Splits `text` at sentence boundaries.

    Args:
        text: One line or paragraph.

    Returns:
        The sentences in order, without surrounding whitespace; no sentence for blank text. Every other character
        of `text` is in exactly one sentence.
    """
    if not _has_inner_terminator(text):
        return [text.strip()] if text.strip() else []
    segments = _merge_wordless_segments(_slice_text(text, _find_boundaries(text)))
    return [sentence.strip() for segment in segments for sentence in _split_quotations(segment)]


def join_sentences(sentences: Iterable[str]) -> str:
    """Joins `sentences` into one line, with a space between them except in Chinese and Japanese text."""
    parts: list[str] = []
    for sentence in filter(None, sentences):
        if parts and not _UNSPACED_CHARACTER.match(parts[-1].rstrip("”’\"')!?.")[-1:]):
            parts.append(" ")
        parts.append(sentence)
    return "".join(parts)


def _has_inner_terminator(text: str) -> bool:
    terminator = _POSSIBLE_TERMINATOR.search(text)
    return terminator is not None and _WORD_CHARACTER.search(text, terminator.end()) is not None


def _find_boundaries(text: str) -> list[int]:
    """Returns the index at which each sentence but the first starts."""
    import sentencex

    sentences = sentencex.get_sentence_boundaries(_SEGMENTER_LANGUAGE, text)
    boundaries = []
    start = 0
    for candidate in sorted({sentence["start_index"] for sentence in sentences} - {0}):
        if _is_sentence_boundary(text, start, candidate):
            boundaries.append(candidate)
            start = candidate
    return boundaries


def _is_sentence_boundary(text: str, sentence_start: int, index: int) -> bool:
    """Returns whether the sentence that starts at `sentence_start` ends at `index`, as the segmenter proposes."""
    first_word = _get_next_word(text, sentence_start)
    next_word = _get_next_word(text, index)
    match = _WORDS_BEFORE_PERIOD.search(text, max(sentence_start, index - _CONTEXT_CHARACTERS), index)
    previous_word, last_word = match.groups("") if match else ("", "")
    is_continued = first_word[:1].isupper() and next_word.islower()  # lowercased text gives no such evidence
    if is_continued and len(last_word) <= _MAX_UNLISTED_ABBREVIATION_LENGTH:
        return False
    if last_word.isdigit() and last_word == first_word and not previous_word:  # the number of a list item
        return False
    if last_word in abbreviations.NONFINAL_ABBREVIATIONS:
        return False
    if last_word in abbreviations.NUMBER_PREFIXES and next_word.isdigit():
        return False
    has_determiner = previous_word.lower() in abbreviations.ORDINAL_DETERMINERS
    is_ordinal = last_word.isdigit() and len(last_word) <= 3 and (has_determiner or next_word in abbreviations.MONTHS)
    is_initial = len(last_word) == 1 and last_word.lower() != last_word.upper()
    if is_ordinal or is_initial or last_word in abbreviations.AMBIGUOUS_ABBREVIATIONS:
        return next_word in abbreviations.SENTENCE_STARTERS
    return True


def _get_next_word(text: str, index: int) -> str:
    match = _WORD.search(text, index, index + _CONTEXT_CHARACTERS)
    return match[0] if match else ""


def _slice_text(text: str, boundaries: list[int]) -> list[str]:
    return [text[start:end] for start, end in itertools.pairwise([0, *boundaries, len(text)])]


def _merge_wordless_segments(segments: list[str]) -> list[str]:
    """Joins a segment of only punctuation or emoji to its neighbor: given that alone, a model invents a sentence."""
    groups: list[list[str]] = [[]]
    has_seen_word = False
    for segment in segments:
        if _WORD_CHARACTER.search(segment):
            if has_seen_word:
                groups.append([])
            has_seen_word = True
        groups[-1].append(segment)
    return ["".join(group) for group in groups]


def _split_quotations(segment: str) -> list[str]:
    """Splits between full sentences inside quotation marks or brackets, which the segmenter never does."""
    masked_segment, mark_count = _PAIRED_MARK.subn("X", segment)
    if not mark_count or not _has_inner_terminator(segment):
        return [segment]
    boundaries = []
    start = 0
    for boundary in _find_boundaries(masked_segment):
        preceding_text = segment[start:boundary]
        following_text = segment[boundary : boundary + _MIN_QUOTED_SENTENCE_BYTES]
        shortest_size = min(len(preceding_text.encode()), len(following_text.encode()))
        if shortest_size >= _MIN_QUOTED_SENTENCE_BYTES and not following_text[0].islower():
            boundaries.append(boundary)
            start = boundary
    return _slice_text(segment, boundaries)
