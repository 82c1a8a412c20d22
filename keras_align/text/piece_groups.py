"""Grouping SentencePiece pieces into words or readable labels, to merge their attention weights."""

import codecs
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from keras_align.runtime.tokenizer import Tokenizer
from keras_align.runtime.vocabulary import WORD_PREFIX, Vocabulary, get_piece_byte


class PieceGroups(NamedTuple):
    """A partition of a sentence's pieces into consecutive groups.

    Attributes:
        labels: The text of each group.
        ids: The token id of each piece.
        group_indices: For each piece, the index of its group.
    """

    labels: list[str]
    ids: list[int]
    group_indices: list[int]

    def compute_sum_matrix(self) -> np.ndarray:
        """Returns the (groups, pieces) matrix that sums the values of each group's pieces."""
        return np.equal.outer(np.arange(len(self.labels)), self.group_indices).astype("float32")

    def compute_mean_matrix(self) -> np.ndarray:
        """Returns the (groups, pieces) matrix that averages the values of each group's pieces."""
        sum_matrix = self.compute_sum_matrix()
        return sum_matrix / np.maximum(sum_matrix.sum(axis=1, keepdims=True), 1)


def encode_words(text: str, vocabulary: Vocabulary) -> PieceGroups:
    """Encodes `text` without EOS, with one group per whitespace-separated word.

    No piece spans a space, so the words' pieces are those of the whole text.
    """
    words = text.split()
    ids: list[int] = []
    group_indices: list[int] = []
    for word_index, word_ids in enumerate(vocabulary.encode(words)):
        ids += word_ids[:-1]
        group_indices += [word_index] * (len(word_ids) - 1)
    return PieceGroups(words, ids, group_indices)


def group_into_words(ids: Sequence[int], tokenizer: Tokenizer) -> PieceGroups:
    """Groups generated `ids`, which exclude EOS, into words."""
    ids_by_word: list[list[int]] = []
    group_indices = []
    for token_id, piece in zip(ids, tokenizer.pieces(ids), strict=True):
        if not ids_by_word or piece.startswith(WORD_PREFIX):
            ids_by_word.append([])
        ids_by_word[-1].append(token_id)
        group_indices.append(len(ids_by_word) - 1)
    return PieceGroups([tokenizer.decode(word_ids) for word_ids in ids_by_word], list(ids), group_indices)


def group_byte_pieces(ids: Sequence[int], vocabulary: Vocabulary) -> PieceGroups:
    """Groups the byte-fallback pieces of each character. Every other piece is a group by itself."""
    labels = [""]
    group_indices = []
    utf8_decoder = codecs.getincrementaldecoder("utf-8")("replace")
    for token_id, piece in zip(ids, vocabulary.get_pieces(ids), strict=True):
        if labels[-1]:
            labels.append("")
        group_indices.append(len(labels) - 1)
        if vocabulary.is_byte(token_id):
            piece_bytes = get_piece_byte(piece)
        else:
            piece_bytes = (piece.lstrip(WORD_PREFIX) or "␣").encode()
        labels[-1] = utf8_decoder.decode(piece_bytes)
    labels[-1] += utf8_decoder.decode(b"", final=True)
    return PieceGroups(labels, list(ids), group_indices)
