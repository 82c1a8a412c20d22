"""Text normalization before tokenization: Unicode composition (NFC) and whitespace.

SentencePiece's default is NFKC, under which a model could never output "，" or "²". Like the default, these rules are
stored in the tokenizer's model, so every runtime applies them identically.
"""

import functools
import itertools
import sys
import unicodedata
from collections.abc import Iterator

import sentencepiece


@functools.cache
def get_normalizer() -> sentencepiece.SentencePieceNormalizer:
    """Returns a normalizer that applies NFC and replaces each run of whitespace or byte-order marks with one space."""
    rules = {}
    for character in map(chr, range(sys.maxunicode + 1)):
        if character.isspace() or character == "\ufeff":
            rules[character] = " "
        elif not unicodedata.is_normalized("NFD", character):
            rules.update(dict.fromkeys(_list_equivalent_sequences(character), unicodedata.normalize("NFC", character)))
    sentencepiece.set_min_log_level(2)
    return sentencepiece.SentencePieceNormalizer(
        norm_map=[(sequence, replacement) for sequence, replacement in rules.items() if sequence != replacement],
        add_dummy_prefix=True,
        escape_whitespaces=True,
        remove_extra_whitespaces=True,
    )


def _list_equivalent_sequences(character: str) -> Iterator[str]:
    """Yields `character` with its marks in any order and partly composed, as Vietnamese keyboards type "ậ"."""
    yield character
    decomposed = unicodedata.normalize("NFD", character)
    for combining_marks in itertools.permutations(decomposed[1:]):
        sequence = decomposed[0] + "".join(combining_marks)
        if unicodedata.normalize("NFD", sequence) == decomposed:
            for prefix_length in range(1, len(sequence) + 1):
                yield unicodedata.normalize("NFC", sequence[:prefix_length]) + sequence[prefix_length:]
