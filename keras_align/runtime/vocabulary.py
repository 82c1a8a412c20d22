"""The conversion between text and token ids for one side, the source or the target."""

import functools
import itertools
import re
from collections.abc import Sequence
from typing import Any

import sentencepiece

from .tokenizer_archive import TokenizerArchive, VocabularySpec

WORD_PREFIX = "▁"
LANGUAGE_CODE = "(?s:>>.*?<<)"  # valid in Python and in RE2
# (old, new), applied in order: what `clean_up_tokenization_spaces` means in a checkpoint's tokenizer config.
PUNCTUATION_JOINS = (
    *((f" {mark}", mark) for mark in ".?!,"),
    (" ' ", "'"),
    *((f" {contraction}", contraction) for contraction in ("n't", "'m", "'s", "'ve", "'re")),
)
_MIN_BATCH_SIZE = 32  # a batched SentencePiece call starts a thread, which costs as much as it saves on this many texts


class SentencePieceVocabulary:
    """A SentencePiece model with its own ids.

    Args:
        model: The serialized model.
    """

    def __init__(self, model: bytes) -> None:
        self.processor = sentencepiece.SentencePieceProcessor(model_proto=model)
        self.size = int(self.processor.get_piece_size())

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Returns the token ids of each of `texts`, followed by EOS."""
        return _segment_texts(self.processor, texts, add_eos=True)

    def decode(self, ids: Sequence[int]) -> str:
        """Returns the text of `ids`, without padding, BOS and EOS."""
        return str(self.processor.decode(list(ids)))

    def get_pieces(self, ids: Sequence[int]) -> list[str]:
        """Returns the piece of each of `ids`."""
        return [self.processor.id_to_piece(int(token_id)) for token_id in ids]

    def is_byte(self, token_id: int) -> bool:
        """Returns whether `token_id` stands for one byte of a character's UTF-8 encoding."""
        return bool(self.processor.is_byte(token_id))


class MappedVocabulary:
    """A SentencePiece model whose pieces get their ids from a map, which also holds literal tokens.

    Args:
        spec: The model and the map.
        archive: The options that both sides share.
    """

    def __init__(self, spec: VocabularySpec, archive: TokenizerArchive) -> None:
        self.spec = spec
        self.archive = archive
        self.processor = sentencepiece.SentencePieceProcessor(model_proto=spec.model)
        self.size = spec.size
        self.unknown_id = spec.ids[spec.unknown_token]
        # The longest token must win among those that start at one index.
        self.literal_tokens = sorted(spec.literal_tokens, key=len, reverse=True)
        self._literal_pattern = re.compile(f"({'|'.join(map(re.escape, self.literal_tokens))})")
        self._language_code_pattern = re.compile(LANGUAGE_CODE)

    @functools.cached_property
    def pieces(self) -> list[str]:
        """The piece of each id. An id that has none gets a label such as `<id_32100>`."""
        pieces = {token_id: piece for piece, token_id in self.spec.ids.items()}
        return [pieces.get(token_id) or f"<id_{token_id}>" for token_id in range(self.size)]

    @functools.cached_property
    def surfaces(self) -> list[bytes]:
        """The UTF-8 text that each id decodes to: none for a special token, or for an id that no piece has."""
        surfaces = [b""] * self.size
        for piece, token_id in self.spec.ids.items():
            is_byte = self._is_byte_piece(piece)
            surfaces[token_id] = get_piece_byte(piece) if is_byte else piece.replace(WORD_PREFIX, " ").encode()
        for token in self.spec.special_tokens:
            surfaces[self.spec.ids[token]] = b""
        return surfaces

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Returns the token ids of each of `texts`, followed by EOS."""
        split_texts = [self._split_at_tokens(text) for text in texts]
        segments = [segment for parts in split_texts for segment in parts[::2]]
        for character in self.archive.space_characters:
            segments = [segment.replace(character, " ") for segment in segments]
        # Pieces, not ids: a character that this model lacks can have an id, from the other side's model.
        segment_pieces = iter(_segment_texts(self.processor, segments, out_type=str))
        unknown_ids = itertools.repeat(self.unknown_id)
        rows = []
        for parts in split_texts:
            pieces = next(segment_pieces)
            for token in parts[1::2]:
                pieces += [token, *next(segment_pieces)]
            rows.append([*map(self.spec.ids.get, pieces, unknown_ids), self.archive.end_id])
        return rows

    def decode(self, ids: Sequence[int]) -> str:
        """Returns the text of `ids`, without special tokens."""
        text = b"".join(map(self.surfaces.__getitem__, ids)).decode(errors="replace")
        text = text.strip() if self.archive.strips_spaces else text.removeprefix(" ")
        if self.archive.joins_punctuation:
            for old, new in PUNCTUATION_JOINS:
                text = text.replace(old, new)
        return text

    def get_pieces(self, ids: Sequence[int]) -> list[str]:
        """Returns the piece of each of `ids`."""
        return [self.pieces[token_id] for token_id in ids]

    def is_byte(self, token_id: int) -> bool:
        """Returns whether `token_id` stands for one byte of a character's UTF-8 encoding."""
        return self._is_byte_piece(self.pieces[token_id])

    def _is_byte_piece(self, piece: str) -> bool:
        return piece.startswith("<0x") and self.processor.is_byte(self.processor.piece_to_id(piece))

    def _split_at_tokens(self, text: str) -> list[str]:
        """Returns parts of `text` that alternate between text to segment, which may be empty, and one token."""
        parts = self._literal_pattern.split(text)
        if not self.archive.has_language_codes or ">>" not in text:
            return parts
        parts_with_codes = []
        for index, part in enumerate(parts):
            code = self._language_code_pattern.match(part) if index % 2 == 0 else None
            parts_with_codes += ["", code[0], part[code.end() :]] if code else [part]
        return parts_with_codes


Vocabulary = SentencePieceVocabulary | MappedVocabulary


def get_piece_byte(piece: str) -> bytes:
    """Returns the byte that a byte-fallback `piece`, such as `<0xAB>`, stands for."""
    return bytes.fromhex(piece[3:5])


def _segment_texts(processor: sentencepiece.SentencePieceProcessor, texts: Sequence[str], **options: Any) -> list[Any]:
    if len(texts) < _MIN_BATCH_SIZE:
        return [processor.encode(text, **options) for text in texts]
    return list(processor.encode(list(texts), num_threads=1, **options))
