"""BLEU-1 to BLEU-4, as the COCO caption scorer computes them."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from keras_align.metrics.coco_tokenizer import format_caption_signature, prepare_captions
from keras_align.metrics.ngrams import MAX_ORDER, IntArray, NgramBlock, NgramCorpus
from keras_align.metrics.score import Score


def coco_bleu(
    hypotheses: Sequence[str], references: Sequence[Sequence[str]], *, tokenized: bool = False
) -> dict[int, Score]:
    """Computes BLEU-1 to BLEU-4 for captions.

    Args:
        hypotheses: One caption per image.
        references: A list of reference captions per image.
        tokenized: Whether to split on whitespace only, instead of applying `tokenize_caption`.

    Returns:
        A `Score` for each maximum n-gram order: `coco_bleu(...)[4]` is BLEU-4.
    """
    corpus = NgramCorpus(*prepare_captions(hypotheses, references, tokenized))
    block_statistics = [_compute_statistics(block) for block in corpus.blocks]
    image_statistics = [np.hstack(arrays) for arrays in zip(*block_statistics, strict=True)]
    corpus_statistics = [array.sum(axis=-1, keepdims=True) for array in image_statistics]
    image_scores = _compute_bleu(*image_statistics).tolist()
    corpus_scores = _compute_bleu(*corpus_statistics)[:, 0].tolist()
    scores = {}
    for order in range(1, MAX_ORDER + 1):
        signature = format_caption_signature(f"COCO BLEU-{order}", tokenized)
        scores[order] = Score.from_fractions(image_scores[order - 1], signature, corpus_scores[order - 1])
    return scores


def _compute_statistics(block: NgramBlock) -> tuple[NDArray, NDArray, NDArray]:
    """Returns the match counts and n-gram counts, both (orders, images), and the reference lengths (images,)."""
    image_count = len(block.hypothesis_indices)
    match_counts = []
    for table in block.build_tables():
        clipped_counts = np.minimum(block.get_hypothesis_counts(table), block.compute_max_reference_counts(table))
        run_images = block.image_indices[table.sentence_indices[table.run_starts]]
        match_counts.append(np.bincount(run_images, clipped_counts, image_count))
    ngram_counts = np.maximum(0, block.lengths[block.hypothesis_indices] - np.arange(MAX_ORDER)[:, None])
    return np.array(match_counts), ngram_counts, _find_closest_reference_lengths(block)


def _find_closest_reference_lengths(block: NgramBlock) -> IntArray:
    # Within an image, the hypothesis sorts first, followed by the reference closest in length (the shorter on a tie).
    sort_order = np.lexsort((block.lengths, np.abs(block.length_differences), block.is_reference, block.image_indices))
    return block.lengths[sort_order[block.hypothesis_indices + 1]]


def _compute_bleu(match_counts: NDArray, ngram_counts: NDArray, reference_lengths: NDArray) -> NDArray[np.float64]:
    """Returns scores of shape (orders, items), which is the shape of the counts."""
    exponents = 1 / np.arange(1, MAX_ORDER + 1)[:, None]
    mean_precisions = np.cumprod(_divide_smoothed(match_counts, ngram_counts), axis=0) ** exponents
    brevity_penalties = np.exp(np.minimum(0, 1 - 1 / _divide_smoothed(ngram_counts[0], reference_lengths)))
    return mean_precisions * brevity_penalties


def _divide_smoothed(numerator: NDArray, denominator: NDArray) -> NDArray[np.float64]:
    return (numerator + 1e-15) / (denominator + 1e-9)
