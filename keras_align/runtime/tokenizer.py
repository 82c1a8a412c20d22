"""The conversion between text and token ids, for the source and the target of a model."""

import hashlib
import re
from collections.abc import Iterable, Sequence

import numpy as np

from .batching import stack_padded
from .errors import UserError
from .tokenizer_archive import ARCHIVE_SIGNATURE, TokenizerArchive
from .vocabulary import LANGUAGE_CODE, MappedVocabulary, SentencePieceVocabulary, Vocabulary

MAX_PIECES = 1024  # the limit on the tokens of a sentence, including the source prefix and EOS
LINE_BREAKS = "[\n\v\f\r\x1c-\x1e\x85\u2028\u2029]"  # byte fallback lets a model generate any of them


def require_token_count(description: str, token_count: int, limit: int = MAX_PIECES) -> None:
    """Raises `UserError` if `token_count`, which includes EOS, exceeds `limit`. `description` names the text."""
    if token_count > limit:
        raise UserError(f"{description} has {token_count} tokens and the limit is {limit}.")


class Tokenizer:
    """Converts between text and token ids.

    An imported tokenizer can encode the source and the target differently. `encode` is for the model's input, and
    `decode` and `pieces` are for its output.

    Args:
        model: A serialized SentencePiece model, or the archive of an imported tokenizer.

    Attributes:
        source: The source vocabulary.
        target: The target vocabulary.
        source_prefix: The text that `encode` puts before each sentence.
        prefix_length: The token count of `source_prefix`.
    """

    archive: TokenizerArchive | None = None
    source_prefix = ""
    prefix_length = 0

    def __init__(self, model: bytes) -> None:
        self.model = model
        self.source: Vocabulary
        self.target: Vocabulary
        if not model.startswith(ARCHIVE_SIGNATURE):
            self.source = self.target = SentencePieceVocabulary(model)
            self.pad_id = int(self.source.processor.pad_id())
            return
        archive = TokenizerArchive.from_bytes(model)
        self.archive = archive
        self.source = MappedVocabulary(archive.source, archive)
        self.target = self.source if archive.target == archive.source else MappedVocabulary(archive.target, archive)
        self.pad_id = archive.pad_id
        self.source_prefix = archive.source_prefix
        self.prefix_length = len(self.encode([""])[0]) - 1

    @property
    def file_name(self) -> str:
        """A file name derived from the content, so that one model's export never overwrites another's tokenizer."""
        suffix = "zip" if self.archive else "model"
        return f"tokenizer-{hashlib.sha256(self.model).hexdigest()[:12]}.{suffix}"

    @property
    def reads_language_codes(self) -> bool:
        """Whether a sentence can start with a code such as `>>fra<<`, which selects the target language."""
        return self.archive is not None and self.archive.has_language_codes and not self.source_prefix

    def encode(self, sentences: Iterable[str]) -> list[list[int]]:
        """Returns the source token ids of each of `sentences`: those of the source prefix, its own, and EOS."""
        if self.source_prefix:
            sentences = (self.source_prefix + sentence for sentence in sentences)
        return self.source.encode(list(sentences))

    def encode_target(self, sentences: Iterable[str]) -> list[list[int]]:
        """Returns the target token ids of each of `sentences`, followed by EOS."""
        return self.target.encode(list(sentences))

    def decode(self, ids: Sequence[int]) -> str:
        """Returns the text of the target token `ids` as one line, without special tokens."""
        return re.sub(LINE_BREAKS, " ", self.target.decode(ids))

    def decode_source(self, ids: Sequence[int]) -> str:
        """Returns the text of `ids`, a result of `encode`, as one line, without the source prefix."""
        return re.sub(LINE_BREAKS, " ", self.source.decode(ids[self.prefix_length :]))

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """Returns the SentencePiece string of each of the target token `ids`."""
        return self.target.get_pieces(ids)

    def pad(self, rows: Sequence[Sequence[int]]) -> np.ndarray:
        """Returns `rows` of token ids as an int32 array (B, longest row), padded with the padding id."""
        return stack_padded([np.asarray(row, np.int32) for row in rows], self.pad_id)

    def is_blank(self, source_ids: Sequence[int]) -> bool:
        """Returns whether `source_ids`, a result of `encode`, holds only the source prefix and EOS."""
        return len(source_ids) <= self.prefix_length + 1

    def split_language_code(self, text: str) -> tuple[str, str]:
        """Returns the language code that starts `text`, or an empty string, and the rest of `text`."""
        code = re.match(LANGUAGE_CODE, text) if self.reads_language_codes else None
        return (code[0], text[code.end() :]) if code else ("", text)
