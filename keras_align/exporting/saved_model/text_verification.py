"""Verifies the signatures that take or return text against the search that `ExportVerifier` has verified."""

import collections
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from keras_align.errors import ExportError
from keras_align.exporting.saved_model import status
from keras_align.exporting.saved_model.requests import build_request
from keras_align.exporting.saved_model.sentence_splitting import join_sentences, split_sentences
from keras_align.exporting.saved_model.session import SavedModelSession, create_seed_input
from keras_align.exporting.saved_model.signatures import DEFAULT_SIGNATURE, Signature
from keras_align.exporting.saved_model.translator_signatures import split_source_sentences
from keras_align.exporting.verification import MAX_TIE_FRACTION
from keras_align.runtime.batching import pad_to_shape
from keras_align.runtime.seeds import SEED_INPUT, create_row_seeds, derive_seed
from keras_align.runtime.tokenizer import MAX_PIECES
from keras_align.types import Arrays

_EDGE_CASE_TEXTS = ["", " ", "Ｃafe\u0301\tnaïve 東京 🙂.", "A b. C d.", ">>x<< a<unk> <extra_id_0>b</s>"]
_SCORE_TOLERANCE = 1e-4


def verify_captions(session: SavedModelSession, signature: Signature, samples: Sequence[Arrays]) -> None:
    """Requires `serving_default` on PNG files to return the best result of `pixels` on the same pixels.

    Args:
        session: The loaded version.
        signature: Its `serving_default` signature.
        samples: Batches of the model's inputs.
    """
    for sample in samples:
        expected = session.run_signature("pixels", sample)
        actual = session.run_signature(DEFAULT_SIGNATURE, build_request(signature, sample, session.tokenizer))
        expected_captions = [session.tokenizer.decode(ids.tolist()).encode() for ids in expected["ids"][:, 0]]
        has_equal_scores = np.allclose(actual["score"], expected["scores"][:, 0], atol=_SCORE_TOLERANCE)
        if list(actual["caption"]) != expected_captions or not has_equal_scores:
            raise ExportError("`caption` or `score` differs from the result of the `pixels` signature")


def verify_translations(session: SavedModelSession, signature: Signature, samples: Sequence[Arrays]) -> None:
    """Requires `serving_default` to return what the SentencePiece library gives around the `ids` signature.

    Args:
        session: The loaded version.
        signature: Its `serving_default` signature.
        samples: Batches of the model's inputs.
    """
    tokenizer = session.tokenizer
    sample_texts = [text.decode() for sample in samples for text in build_request(signature, sample, tokenizer)["text"]]
    all_texts = sample_texts + _EDGE_CASE_TEXTS
    length_limit = session.manifest.max_source_length or MAX_PIECES
    texts = [text for text, ids in zip(all_texts, tokenizer.encode(all_texts), strict=True) if len(ids) <= length_limit]
    seed = create_row_seeds(0, len(texts)) if session.manifest.is_sampling else None
    request = {"text": np.array(texts, object), **create_seed_input(seed)}
    actual = session.run_signature(DEFAULT_SIGNATURE, request)["translation"]
    if session.manifest.get_source_spec().split_sentences:
        sentences = split_source_sentences(tf.constant(texts), tokenizer.reads_language_codes)
        sentence_texts = [sentence.decode() for sentence in sentences.values.numpy()]
        translations = _translate_by_ids(session, sentence_texts, sentences.value_rowids().numpy().tolist())
        expected = join_sentences(sentences.with_values(translations)).numpy()
    else:
        expected = _translate_by_ids(session, texts, range(len(texts)))
    if session.manifest.get_source_spec().split_sentences is None:
        expected[split_sentences(tf.constant(texts)).row_lengths().numpy() > 1] = b""
    mismatch_count = np.count_nonzero(actual != expected)
    if mismatch_count > MAX_TIE_FRACTION * min(len(sample_texts), len(texts)):
        raise ExportError(f"`translation` differs from Keras for {mismatch_count} of {len(texts)} texts")


def _translate_by_ids(session: SavedModelSession, sentences: list[str], row_indices: Sequence[int]) -> np.ndarray:
    """`row_indices` is the index of each sentence's text, from which its seed is derived."""
    sources = session.tokenizer.encode(sentences)
    source = session.tokenizer.pad(sources)
    (source_info,) = session.manifest.source_inputs.values()
    if source_info.shape and source_info.shape[1]:
        source = pad_to_shape(source, (len(source), source_info.shape[1]), session.tokenizer.pad_id)
    # A blank sentence is not searched.
    lengths = np.array([0 if session.tokenizer.is_blank(ids) else len(ids) for ids in sources], np.int32)
    request = {"source": source, "source_length": lengths}
    if session.manifest.is_sampling:
        sentence_counts: collections.Counter[int] = collections.Counter()
        seeds = []
        for row_index, length in zip(row_indices, lengths, strict=True):
            seeds.append(derive_seed(0, row_index, sentence_counts[row_index]))
            sentence_counts[row_index] += bool(length)
        request[SEED_INPUT] = np.array(seeds, np.int32)
    outputs = session.run_signature("ids", request)
    translations = [
        session.tokenizer.decode(ids.tolist()).encode() if row_status <= status.STOPPED_AT_LIMIT else b""
        for ids, row_status in zip(outputs["ids"][:, 0], outputs["status"], strict=True)
    ]
    return np.array(translations, object)
