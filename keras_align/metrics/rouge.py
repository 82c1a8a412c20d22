"""ROUGE-L, as the COCO caption scorer computes it."""

import re
from collections.abc import Sequence

from keras_align.metrics.coco_tokenizer import format_caption_signature, prepare_captions
from keras_align.metrics.score import Score

_BETA = 1.2
# The tokenizer joins "3 1/2" with a no-break space. ROUGE-L is the only COCO metric that does not split on it.
_TOKEN_PATTERN = re.compile(r"\S+", re.ASCII)


def rouge_l(hypotheses: Sequence[str], references: Sequence[Sequence[str]], *, tokenized: bool = False) -> Score:
    """Computes ROUGE-L: the F-score of the maximum precision and the maximum recall over an image's references.

    Args:
        hypotheses: One caption per image.
        references: A list of reference captions per image.
        tokenized: Whether to split on whitespace only, instead of applying `tokenize_caption`.

    Returns:
        A `Score` whose corpus score is the mean over the images.
    """
    scores = list(map(_score_sentence, *prepare_captions(hypotheses, references, tokenized)))
    return Score.from_fractions(scores, format_caption_signature("ROUGE-L", tokenized))


def _score_sentence(hypothesis: str, references: Sequence[str]) -> float:
    hypothesis_tokens = _TOKEN_PATTERN.findall(hypothesis)
    position_masks: dict[str, int] = {}
    for index, token in enumerate(hypothesis_tokens):
        position_masks[token] = position_masks.get(token, 0) | 1 << index
    precision = 0.0
    recall = 0.0
    for reference_tokens in map(_TOKEN_PATTERN.findall, references):
        if lcs_length := _compute_lcs_length(position_masks, len(hypothesis_tokens), reference_tokens):
            precision = max(precision, lcs_length / len(hypothesis_tokens))
            recall = max(recall, lcs_length / len(reference_tokens))
    return (1 + _BETA**2) * precision * recall / (recall + _BETA**2 * precision) if recall else 0.0


def _compute_lcs_length(position_masks: dict[str, int], hypothesis_length: int, reference_tokens: Sequence[str]) -> int:
    """Returns the length of the longest common subsequence, with the bit-parallel algorithm of Hyyrö (2004).

    One integer encodes a row of the dynamic programming table: each zero bit marks an increment.
    """
    all_bits = (1 << hypothesis_length) - 1
    row = all_bits
    for token in reference_tokens:
        matches = row & position_masks.get(token, 0)
        row = ((row + matches) | (row - matches)) & all_bits
    return hypothesis_length - row.bit_count()
