"""Restricting a translator's search to a vocabulary shortlist."""

import numpy as np
from keras import ops

from keras_align.errors import UserError
from keras_align.layers import OutputHead, ShortlistHead
from keras_align.models.seq2seq import Seq2Seq

_SAMPLE_BATCH_SIZE = 16
_SAMPLE_LENGTH = 12


def with_shortlist(model: Seq2Seq, common: np.ndarray, translations: np.ndarray) -> Seq2Seq:
    """Restricts each sentence's output to the `common` tokens and the `translations` of its source tokens.

    `ka.data.learn_lexicon` returns both arrays.

    Args:
        model: A translator with an `OutputHead`.
        common: Token ids that every sentence may use. EOS is added, and `special_ids.suppressed_ids` are removed.
        translations: (source vocabulary size, k) token ids, with -1 for an unused entry.

    Returns:
        A model that shares the weights of `model` and has a `ShortlistHead`.
    """
    if not model.source_spec.is_text or not isinstance(model.head, OutputHead):
        raise UserError("A shortlist needs a translator: a model that takes token ids and has an OutputHead.")
    special_ids = model.special_ids
    suppressed_ids = special_ids.suppressed_ids
    translations = np.asarray(translations)
    common = np.setdiff1d(np.union1d(common, [special_ids.end]), suppressed_ids)
    vocabulary_size = model.head.embedding.vocabulary_size
    if translations.ndim != 2 or common[0] < 0 or max(common[-1], translations.max()) >= vocabulary_size:
        raise UserError(
            f"`common` must be a vector and `translations` a matrix of token ids from 0 to {vocabulary_size - 1}. "
            f"Received: ids from {common[0]} to {max(common[-1], translations.max())}, "
            f"translations.shape={translations.shape}"
        )
    if model.tokenizer and len(translations) != model.tokenizer.source_vocabulary_size:
        raise UserError(
            f"`translations` must have one row per source token, {model.tokenizer.source_vocabulary_size}. "
            f"Received: translations.shape={translations.shape}"
        )
    # A duplicate would count twice in the softmax, and padding must add no candidates to a sentence.
    table = np.where(np.isin(translations, [*common, *suppressed_ids]), -1, translations).astype(np.int32)
    table[special_ids.pad] = -1
    head = ShortlistHead(
        model.head.embedding, common.tolist(), *table.shape, dtype=model.head.dtype_policy, name="head"
    )
    head.fill(table)
    head.calibrate_tail(_sample_features(model, common, len(table)))
    return model.with_changes(head=head)


def _sample_features(model: Seq2Seq, tokens: np.ndarray, source_size: int) -> np.ndarray:
    """Returns the decoder's features (N, D) for random sequences of `tokens`, which calibrate as well as real text."""
    rng = np.random.default_rng(0)
    source_input = model.encoder.inputs[0]
    source_length = source_input.shape[1] or min(_SAMPLE_LENGTH, model.max_source_length or _SAMPLE_LENGTH)
    target_length = min(_SAMPLE_LENGTH, model.decoder.max_length or _SAMPLE_LENGTH)
    batch_size = source_input.shape[0] or _SAMPLE_BATCH_SIZE
    source = rng.choice(tokens % source_size, (batch_size, source_length)).astype(source_input.dtype)
    target = rng.choice(tokens, (batch_size, target_length)).astype(np.int32)
    target[:, 0] = model.special_ids.start
    features = model.features([ops.convert_to_tensor(source), ops.convert_to_tensor(target)])
    return ops.convert_to_numpy(ops.cast(features, "float32")).reshape(batch_size * target_length, -1)
