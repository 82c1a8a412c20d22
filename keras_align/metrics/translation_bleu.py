"""BLEU for translation, computed by sacreBLEU."""

import unicodedata
from collections.abc import Sequence
from itertools import zip_longest

from sacrebleu.metrics import BLEU

from keras_align.arguments import require_choice
from keras_align.metrics.score import Score, validate_text_corpus
from keras_align.metrics.writing_systems import detect_unsegmented_tokenizer


def bleu(
    hypotheses: Sequence[str],
    references: Sequence[Sequence[str]],
    *,
    tokenizer: str | None = None,
    lowercase: bool = False,
) -> Score:
    """Computes sacreBLEU on detokenized text, after NFC normalization, which a model's output already has.

    Args:
        hypotheses: The translations.
        references: A list of references per hypothesis. The lists may differ in length.
        tokenizer: The name of a sacreBLEU tokenizer, such as "13a", "intl", "zh", "char" or "none". Defaults to
            "13a", or for references without spaces to "zh" (Chinese) or "char" (such as Japanese or Thai).
        lowercase: Whether to ignore case.

    Returns:
        A `Score` with sacreBLEU's corpus score, sentence scores and signature.
    """
    validate_text_corpus(hypotheses, references)
    normalized_hypotheses = _normalize_texts(hypotheses)
    normalized_references = [_normalize_texts(texts) for texts in references]
    tokenizer = tokenizer or detect_unsegmented_tokenizer(normalized_references) or "13a"
    require_choice("tokenizer", tokenizer, BLEU.TOKENIZERS)
    try:
        corpus_scorer = BLEU(tokenize=tokenizer, lowercase=lowercase, force=True)
    except RuntimeError as error:  # raised for a missing MeCab; the message has the install command
        raise ImportError(str(error)) from error
    sentence_scorer = BLEU(tokenize=tokenizer, lowercase=lowercase, effective_order=True)
    # sacreBLEU expects one stream per reference index, padded with None.
    reference_streams = list(zip_longest(*normalized_references))
    corpus_score = corpus_scorer.corpus_score(normalized_hypotheses, reference_streams).score
    sentence_results = map(sentence_scorer.sentence_score, normalized_hypotheses, normalized_references)
    sentence_scores = tuple(result.score for result in sentence_results)
    return Score(corpus_score, sentence_scores, corpus_scorer.get_signature().format())


def _normalize_texts(texts: Sequence[str]) -> list[str]:
    return [unicodedata.normalize("NFC", text) for text in texts]
