"""Splits text into sentences inside a graph, with the core string operations that TF Serving links.

RE2 has no lookaround, so boundaries are found in three passes: mark every candidate, unmark those after an
abbreviation, and mark again where the next word shows that the abbreviation ended a sentence.
"""

import tensorflow as tf

from keras_align.runtime import abbreviations
from keras_align.types import Tensor

_BOUNDARY = "\x1e"  # ASCII record separator
_SPACE = r"[\s\pZ]"
_TERMINATORS = r"""[.!?…؟۔।॥։።]+(?:["'\p{Pi}\p{Pf}\p{Pe}]|\pZ»)*"""
_UNSPACED_TERMINATORS = "[。！？]+[」』）”]*"  # Chinese and Japanese put no space between sentences
_OPENING_PUNCTUATION = r"""(?:["'¿¡\p{Pi}\p{Pf}\p{Ps}\p{Pd}]|[«\p{Pd}]\pZ)*"""
_WORD_START = rf"""(?:^|[\s\pZ{_BOUNDARY}."\p{{Pi}}\p{{Ps}}])"""


def _join_alternatives(words: list[str]) -> str:
    return f"(?:{'|'.join(words)})"


_TITLES = _join_alternatives(abbreviations.NONFINAL_ABBREVIATIONS)
_AMBIGUOUS_ABBREVIATIONS = _join_alternatives([r"\pL", *abbreviations.AMBIGUOUS_ABBREVIATIONS])
_NUMBER_PREFIXES = _join_alternatives(abbreviations.NUMBER_PREFIXES)
_ORDINAL_ARTICLES = _join_alternatives(abbreviations.ORDINAL_DETERMINERS)
_MONTHS = _join_alternatives(abbreviations.MONTHS)
_SENTENCE_STARTERS = _join_alternatives(abbreviations.SENTENCE_STARTERS)

# (pattern, replacement), applied in order. A match consumes the character before the next abbreviation,
# as in "J. K. Rowling", so the rule for abbreviations runs twice.
_ABBREVIATION_RULE = (rf"({_WORD_START}(?:{_TITLES}|{_AMBIGUOUS_ABBREVIATIONS})\.){_BOUNDARY}", r"\1 ")
_EXCEPTION_RULES = (
    (rf"({_WORD_START}{_NUMBER_PREFIXES}\.){_BOUNDARY}(\d)", r"\1 \2"),
    (rf"({_WORD_START}(?i:{_ORDINAL_ARTICLES}){_SPACE}\d{{1,3}}\.){_BOUNDARY}", r"\1 "),
    (rf"({_SPACE}\d\d?\.){_BOUNDARY}({_MONTHS})", r"\1 \2"),
    (rf"((?:^|{_BOUNDARY})\d\d?\.){_BOUNDARY}", r"\1 "),  # a numbered list item
    _ABBREVIATION_RULE,
    _ABBREVIATION_RULE,
    (rf"({_WORD_START}{_AMBIGUOUS_ABBREVIATIONS}\.) ({_SENTENCE_STARTERS}[\s,])", rf"\1{_BOUNDARY}\2"),
    (rf"({_SPACE}am{_SPACE}\d+\.) ({_SENTENCE_STARTERS}[\s,])", rf"\1{_BOUNDARY}\2"),  # English "I am 20."
    (rf"({_UNSPACED_TERMINATORS}){_SPACE}*", rf"\1{_BOUNDARY}"),
    (r"\s*\n\s*\n\s*", _BOUNDARY),
    (rf"{_BOUNDARY}$", ""),
)


def split_sentences(texts: Tensor) -> tf.RaggedTensor:
    """Splits each text into sentences. Only whitespace between sentences is removed.

    Args:
        texts: Valid UTF-8, string (B,).

    Returns:
        The sentences, string (B, None). An empty text gives one empty sentence.
    """

    def mark_candidates(first_character: str) -> Tensor:
        pattern = f"({_TERMINATORS}){_SPACE}+({_OPENING_PUNCTUATION}{first_character})"
        return tf.strings.regex_replace(texts, pattern, rf"\1{_BOUNDARY}\2")

    # A lowercase word continues the sentence, unless the whole text is lowercased.
    is_cased = tf.strings.regex_full_match(texts, r"(?s).*\p{Lu}.*")
    marked = tf.where(is_cased, mark_candidates(r"[\p{Lu}\p{Lt}\p{Lo}\pN\pS]"), mark_candidates(r"[\pL\pN\pS]"))
    for pattern, replacement in _EXCEPTION_RULES:
        # Lowercased text matches the word lists case-insensitively.
        marked = tf.where(
            is_cased,
            tf.strings.regex_replace(marked, pattern, replacement),
            tf.strings.regex_replace(marked, f"(?i){pattern}", replacement),
        )
    return tf.strings.split(marked, _BOUNDARY)


def join_sentences(sentences: tf.RaggedTensor) -> Tensor:
    """Joins each row's sentences with spaces, except after Chinese or Japanese punctuation.

    Args:
        sentences: String (B, None), without line breaks.

    Returns:
        The texts, string (B,).
    """
    is_nonempty = tf.strings.length(sentences) > 0
    joined = tf.strings.reduce_join(tf.ragged.boolean_mask(sentences, is_nonempty), axis=1, separator=_BOUNDARY)
    joined = tf.strings.regex_replace(joined, f"({_UNSPACED_TERMINATORS}){_BOUNDARY}", r"\1")
    return tf.strings.regex_replace(joined, _BOUNDARY, " ")
