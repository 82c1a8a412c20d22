"""The export's tokenizer as TensorFlow operations."""

from collections.abc import Mapping

import tensorflow as tf

from keras_align.exporting.saved_model.tensorflow_text_support import import_tensorflow_text
from keras_align.runtime.tokenizer import LINE_BREAKS, Tokenizer
from keras_align.runtime.vocabulary import LANGUAGE_CODE, PUNCTUATION_JOINS, MappedVocabulary
from keras_align.types import Tensor

_SEPARATOR = b"\xff"  # occurs in no valid UTF-8
_WHITESPACE = r"[\t-\r\x1c-\x1f\x85\pZ]"  # what `str.strip` removes
_OUTER_WHITESPACE = f"^{_WHITESPACE}+|{_WHITESPACE}+$"


class GraphTokenizer(tf.Module):
    """The graph counterpart of `runtime.tokenizer.Tokenizer`.

    Args:
        tokenizer: The tokenizer to reproduce.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        super().__init__()
        self.source_prefix = tokenizer.source_prefix
        self.prefix_length = tokenizer.prefix_length
        self.reads_language_codes = tokenizer.reads_language_codes
        self.vocabularies: _SentencePieceVocabularies | _MappedVocabularies
        if isinstance(tokenizer.source, MappedVocabulary) and isinstance(tokenizer.target, MappedVocabulary):
            self.vocabularies = _MappedVocabularies(tokenizer.source, tokenizer.target)
        else:
            self.vocabularies = _SentencePieceVocabularies(tokenizer.model)

    def encode(self, sentences: Tensor) -> tf.RaggedTensor:
        """Returns the ids (B, None) of `sentences` (B,), which are valid UTF-8, with the source prefix and EOS."""
        return self.vocabularies.encode(self.source_prefix + sentences if self.source_prefix else sentences)

    def decode(self, ids: Tensor, lengths: Tensor) -> Tensor:
        """Returns one line of text (B,) for the first `lengths` (B,) of each row of the target `ids` (B, T)."""
        return tf.strings.regex_replace(self.vocabularies.decode(ids, lengths), LINE_BREAKS, " ")

    def get_pieces(self, ids: Tensor, lengths: Tensor, is_source: bool = False) -> Tensor:
        """Returns the piece of each of `ids` (B, T), and empty strings beyond `lengths` (B,)."""
        pieces = self.vocabularies.get_pieces(ids, is_source)
        return tf.where(tf.sequence_mask(lengths, tf.shape(ids)[1]), pieces, "")


class _SentencePieceVocabularies(tf.Module):
    """One `SentencePieceVocabulary` for both sides."""

    def __init__(self, model: bytes) -> None:
        super().__init__()
        self.sentencepiece = import_tensorflow_text().SentencepieceTokenizer(model, add_eos=True)

    def encode(self, texts: Tensor) -> tf.RaggedTensor:
        return self.sentencepiece.tokenize(texts)

    def decode(self, ids: Tensor, lengths: Tensor) -> Tensor:
        return self.sentencepiece.detokenize(tf.RaggedTensor.from_tensor(ids, lengths))

    def get_pieces(self, ids: Tensor, is_source: bool) -> Tensor:
        return tf.reshape(self.sentencepiece.id_to_string(tf.reshape(ids, [-1])), tf.shape(ids))


class _MappedVocabularies(tf.Module):
    """Encodes with one `MappedVocabulary` and decodes with another."""

    def __init__(self, source: MappedVocabulary, target: MappedVocabulary) -> None:
        super().__init__()
        self._archive = source.archive
        self._literal_pattern = "|".join(map(_escape_for_re2, source.literal_tokens))
        self.sentencepiece = import_tensorflow_text().SentencepieceTokenizer(source.spec.model, out_type=tf.string)
        self.source_ids = _ConstantTable(source.spec.ids, source.unknown_id)
        self.source_pieces = tf.constant(source.pieces)
        self.target_pieces = self.source_pieces if target.pieces == source.pieces else tf.constant(target.pieces)
        self.target_surfaces = tf.constant(target.surfaces)

    def encode(self, texts: Tensor) -> tf.RaggedTensor:
        parts = self._split_at_tokens(texts)
        is_token = _is_odd_column(parts)
        segments = tf.where(is_token, "", parts.values)
        for character in self._archive.space_characters:
            segments = tf.strings.regex_replace(segments, _escape_for_re2(character), " ")
        pieces = self.sentencepiece.tokenize(segments)
        tokens = tf.RaggedTensor.from_row_lengths(
            tf.boolean_mask(parts.values, is_token), tf.cast(is_token, tf.int64), validate=False
        )
        row_pieces = parts.with_values(tf.concat([tokens, pieces], axis=1)).merge_dims(1, 2)
        ids = row_pieces.with_values(self.source_ids.lookup(row_pieces.values))
        return tf.concat([ids, tf.fill([tf.size(texts), 1], self._archive.end_id)], axis=1)

    def decode(self, ids: Tensor, lengths: Tensor) -> Tensor:
        surfaces = tf.where(tf.sequence_mask(lengths, tf.shape(ids)[1]), tf.gather(self.target_surfaces, ids), "")
        text = tf.strings.reduce_join(surfaces, axis=1)
        text = tf.strings.unicode_transcode(text, "UTF-8", "UTF-8", errors="replace")
        text = tf.strings.regex_replace(text, _OUTER_WHITESPACE if self._archive.strips_spaces else "^ ", "")
        if self._archive.joins_punctuation:
            for old, new in PUNCTUATION_JOINS:
                text = tf.strings.regex_replace(text, _escape_for_re2(old), new)
        return text

    def get_pieces(self, ids: Tensor, is_source: bool) -> Tensor:
        return tf.gather(self.source_pieces if is_source else self.target_pieces, ids)

    def _split_at_tokens(self, texts: Tensor) -> tf.RaggedTensor:
        """Returns parts (B, None) that alternate between text to segment, which may be empty, and one token."""
        parts = _split_at_matches(texts, self._literal_pattern)
        if not self._archive.has_language_codes:
            return parts
        # Each text part becomes one or three parts, so the alternation holds.
        marked_parts = _mark_matches(parts.values, f"^{LANGUAGE_CODE}")
        marked_parts = tf.where(_is_odd_column(parts), parts.values, marked_parts)
        return parts.with_values(tf.strings.split(marked_parts, _SEPARATOR)).merge_dims(1, 2)


class _ConstantTable:
    """Maps strings to ids by a binary search of their hashes.

    A `StaticHashTable` would register its initializer globally, and every later conversion would log a warning.
    """

    def __init__(self, ids: Mapping[str, int], default_id: int) -> None:
        keys = tf.constant(list(ids))
        order = tf.argsort(_hash_strings(keys))
        self._keys = tf.gather(keys, order)
        self._hashes = _hash_strings(self._keys)
        self._ids = tf.gather(tf.constant(list(ids.values())), order)
        self._default_id = default_id

    def lookup(self, keys: Tensor) -> Tensor:
        indices = tf.minimum(tf.searchsorted(self._hashes, _hash_strings(keys)), len(self._hashes) - 1)
        return tf.where(tf.gather(self._keys, indices) == keys, tf.gather(self._ids, indices), self._default_id)


def _hash_strings(strings: Tensor) -> Tensor:
    return tf.strings.to_hash_bucket_fast(strings, tf.int64.max)


def split_language_codes(texts: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the language code that starts each of `texts` (B,), or an empty string, and the rest of the text."""
    remainders = tf.strings.regex_replace(texts, f"^{LANGUAGE_CODE}", "")
    code_lengths = tf.strings.length(texts) - tf.strings.length(remainders)
    return tf.strings.substr(texts, tf.zeros_like(code_lengths), code_lengths), remainders


def _split_at_matches(texts: Tensor, pattern: str) -> tf.RaggedTensor:
    return tf.strings.split(_mark_matches(texts, pattern), _SEPARATOR)


def _mark_matches(texts: Tensor, pattern: str) -> Tensor:
    # As an attribute, the replacement would have to be valid UTF-8.
    replacement = tf.constant(_SEPARATOR + rb"\0" + _SEPARATOR)
    return tf.strings.regex_replace(texts, pattern, replacement)


def _is_odd_column(rows: tf.RaggedTensor) -> Tensor:
    """Returns whether each of `rows.values` has an odd index in its row."""
    columns = tf.range(tf.size(rows.values, tf.int64)) - tf.gather(rows.row_starts(), rows.value_rowids())
    return columns % 2 == 1


def _escape_for_re2(text: str) -> str:
    return "".join(rf"\x{{{ord(character):x}}}" for character in text)
