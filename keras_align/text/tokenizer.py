"""Learning a SentencePiece vocabulary."""

import dataclasses
import io
import re
from collections.abc import Iterable
from typing import Self

import sentencepiece

from keras_align.errors import UserError
from keras_align.runtime import tokenizer as runtime_tokenizer
from keras_align.runtime.vocabulary import LANGUAGE_CODE
from keras_align.text.normalization import get_normalizer

_MAX_TRAINING_SENTENCES = 1_000_000  # a random sample; more costs memory and changes little
_MAX_TRAINING_LINE_BYTES = 4192  # SentencePiece's default; it skips longer lines


@dataclasses.dataclass(frozen=True)
class SpecialIds:
    """The ids of the special tokens.

    Attributes:
        pad: Pads the rows of a batch.
        start: The BOS token, which is the decoder's first input. It may equal `pad` or `end`.
        end: The EOS token.
    """

    pad: int = 0
    start: int = 1
    end: int = 2

    @property
    def suppressed_ids(self) -> list[int]:
        """The ids that a search never outputs: padding, and BOS unless it is also EOS."""
        return [self.pad] if self.start == self.end else [self.pad, self.start]


class Tokenizer(runtime_tokenizer.Tokenizer):
    """A SentencePiece model, or a checkpoint's tokenizer. One from `learn` has byte fallback: no character is unknown.

    Args:
        model: The serialized SentencePiece model, or the `model` attribute of another tokenizer.
        start_id: The id to use as BOS, for a model that has no BOS piece.
    """

    def __init__(self, model: bytes, start_id: int | None = None) -> None:
        super().__init__(model)
        self.start_id = self.archive.start_id if self.archive else self.target.processor.bos_id()
        self.end_id = self.archive.end_id if self.archive else self.target.processor.eos_id()
        if start_id is None or start_id == self.start_id:
            return
        if self.start_id >= 0:
            raise UserError(f"The tokenizer's BOS id is {self.start_id}. Received: start={start_id}")
        if not 0 <= start_id < self.vocabulary_size:
            raise UserError(f"The BOS id must be from 0 to {self.vocabulary_size - 1}. Received: start={start_id}")
        self.start_id = start_id

    @classmethod
    def learn(cls, sentences: Iterable[str], vocabulary_size: int = 8000) -> Self:
        """Learns a BPE vocabulary.

        Args:
            sentences: The training text, in all of the model's languages.
            vocabulary_size: The maximum number of pieces. A small corpus gives fewer.

        Returns:
            The tokenizer.
        """
        model = io.BytesIO()
        special_ids = SpecialIds()
        sentencepiece.set_random_generator_seed(0)
        try:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=iter(sentences),
                model_writer=model,
                normalizer=get_normalizer(),
                model_type="bpe",
                vocab_size=vocabulary_size,
                hard_vocab_limit=False,
                byte_fallback=True,
                character_coverage=0.9999,
                input_sentence_size=_MAX_TRAINING_SENTENCES,
                max_sentence_length=_MAX_TRAINING_LINE_BYTES,
                pad_id=special_ids.pad,
                bos_id=special_ids.start,
                eos_id=special_ids.end,
                unk_id=3,
                minloglevel=2,
            )
        except RuntimeError as error:
            cause = _describe_training_error(error)
            raise UserError(f"Cannot learn {vocabulary_size} pieces from this text: {cause}") from error
        return cls(model.getvalue())

    @property
    def special_ids(self) -> SpecialIds:
        """The padding, BOS and EOS ids. Raises `UserError` if the model lacks BOS or EOS."""
        if self.end_id < 0:
            raise UserError("The SentencePiece model has no EOS piece; train it with `eos_id` set.")
        if self.start_id < 0:
            raise UserError(
                "The SentencePiece model has no BOS piece. Choose the id that starts the decoder with "
                "`Tokenizer(model, start_id=...)` or `Seq2Seq(..., special_ids=...)`."
            )
        return SpecialIds(self.pad_id, self.start_id, self.end_id)

    @property
    def vocabulary_size(self) -> int:
        """The number of target token ids."""
        return self.target.size

    @property
    def source_vocabulary_size(self) -> int:
        """The number of source token ids, which differs from `vocabulary_size` only for separate vocabularies."""
        return self.source.size

    def with_source_prefix(self, source_prefix: str) -> "Tokenizer":
        """Returns a copy of a checkpoint's tokenizer with another source prefix.

        Args:
            source_prefix: Text to put before each source sentence, such as `"summarize: "` or `">>fra<<"`. A space
                is appended unless it ends with one. An empty string removes the prefix.

        Returns:
            The tokenizer, to pass to `Seq2Seq.with_changes`. That keeps the model's `search` and `source_spec`; for
            those of another published task, call `load_pretrained` with its prefix.
        """
        source_prefix = source_prefix.strip() and source_prefix.lstrip().removesuffix(" ") + " "
        if source_prefix == self.source_prefix:
            return self
        if self.archive is None:
            raise UserError(f"Only a checkpoint's tokenizer takes a source prefix. Received: {source_prefix=}")
        code = re.match(LANGUAGE_CODE, source_prefix) if self.archive.has_language_codes else None
        if code and code[0] not in self.archive.source.ids:
            codes = sorted(piece for piece in self.archive.source.ids if re.fullmatch(LANGUAGE_CODE, piece))
            raise UserError(
                f"`source_prefix` must use one of this model's language codes ({' '.join(codes) or 'it has none'}). "
                f"Received: {source_prefix=}"
            )
        return Tokenizer(dataclasses.replace(self.archive, source_prefix=source_prefix).to_bytes())

    def with_special_ids(self, special_ids: SpecialIds) -> "Tokenizer":
        """Returns this tokenizer, or a copy if `special_ids.start` supplies a BOS id that the model lacks.

        Raises:
            UserError: If `special_ids` contradicts an id that the model defines.
        """
        tokenizer = self if special_ids.start == self.start_id else Tokenizer(self.model, special_ids.start)
        if tokenizer.special_ids != special_ids:
            raise UserError(
                f"`special_ids` must equal the tokenizer's, {tokenizer.special_ids}. Received: {special_ids}"
            )
        return tokenizer


def _describe_training_error(error: RuntimeError) -> str:
    if required_size := re.search(r"required_chars\. \d+ vs (\d+)", str(error)):
        return f"its bytes and characters alone need {required_size[1]}; raise the vocabulary size."
    if re.search(r"sentences_\.empty|all_chars_count", str(error)):
        return f"every line is blank or longer than {_MAX_TRAINING_LINE_BYTES:,} bytes; give one sentence per line."
    return str(error)
