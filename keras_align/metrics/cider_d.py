"""CIDEr-D (Vedantam et al., 2015), as the COCO caption scorer computes it."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from keras_align.data.json_files import read_json
from keras_align.errors import UserError
from keras_align.metrics.coco_tokenizer import format_caption_signature, prepare_captions
from keras_align.metrics.ngrams import MAX_ORDER, NgramBlock, NgramCorpus, NgramTable
from keras_align.metrics.score import Score
from keras_align.types import FilePath

_LENGTH_PENALTY_SIGMA = 6.0

# Each n-gram table with its block and the document frequency of each of its n-grams.
_TableFrequencies = Iterator[tuple[NgramBlock, NgramTable, NDArray]]


@dataclass(frozen=True)
class DocumentFrequencies:
    """The n-gram statistics of a corpus. With these fixed, an image's CIDEr-D is independent of its batch.

    Args:
        images: The number of images in the corpus.
        counts: For each n-gram, the number of images whose references contain it.
    """

    images: int
    counts: Mapping[str, int] = field(repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.images, int) or self.images < 2:
            raise UserError(f"`images` must be an integer of at least 2. Received: images={self.images!r}")
        for ngram, count in self.counts.items():
            if not isinstance(count, int) or not 0 <= count <= self.images:
                raise UserError(
                    f"`counts` must contain integers from 0 to {self.images}. Received: counts[{ngram!r}]={count!r}"
                )

    @classmethod
    def from_references(cls, references: Sequence[Sequence[str]], *, tokenized: bool = False) -> "DocumentFrequencies":
        """Counts the n-grams of a corpus, usually the training set.

        Args:
            references: A list of reference captions per image.
            tokenized: Whether to split on whitespace only, instead of applying `tokenize_caption`.

        Returns:
            The `DocumentFrequencies` of `references`.
        """
        hypotheses, references = prepare_captions([""] * len(references), references, tokenized)
        _require_multiple_images(references)
        corpus = NgramCorpus(hypotheses, references)
        counts: dict[str, int] = {}
        for block, table, frequencies in _count_frequencies(corpus):
            counts.update(zip(corpus.decode_ngrams(block, table), frequencies.tolist(), strict=True))
        return cls(len(references), counts)

    def save(self, path: FilePath) -> None:
        """Writes the frequencies as JSON.

        Args:
            path: The output file.
        """
        Path(path).write_text(json.dumps({"images": self.images, "counts": dict(self.counts)}), "utf-8")

    @classmethod
    def load(cls, path: FilePath) -> "DocumentFrequencies":
        """Reads frequencies from JSON.

        Args:
            path: A file written by `save`.

        Returns:
            The saved `DocumentFrequencies`.
        """
        match read_json(path):
            case {"images": image_count, "counts": dict(counts)}:
                return cls(image_count, counts)
        raise UserError(f'{path} contains no document frequencies: expected the keys "images" and "counts".')


def cider(
    hypotheses: Sequence[str],
    references: Sequence[Sequence[str]],
    *,
    document_frequencies: DocumentFrequencies | None = None,
    tokenized: bool = False,
) -> Score:
    """Computes CIDEr-D.

    Args:
        hypotheses: One caption per image.
        references: A list of reference captions per image.
        document_frequencies: The statistics of a larger corpus with the same tokenization. Required for a single
            image and for a training reward. By default they are counted in `references`, as for published scores.
        tokenized: Whether to split on whitespace only, instead of applying `tokenize_caption`.

    Returns:
        A `Score` from 0 to 1000. The COCO scorer's 1.2 is 120 here, as in papers.
    """
    hypotheses, references = prepare_captions(hypotheses, references, tokenized)
    corpus = NgramCorpus(hypotheses, references)
    if document_frequencies is None:
        _require_multiple_images(references)
        frequency_source = "references"
        image_count = len(references)
        table_frequencies = _count_frequencies(corpus)
    else:
        frequency_source = "given"
        image_count = document_frequencies.images
        table_frequencies = _look_up_frequencies(corpus, document_frequencies.counts)
    similarity_sums = {block: np.zeros(len(block.lengths)) for block in corpus.blocks}
    for block, table, frequencies in table_frequencies:
        idf = np.log(image_count / np.maximum(1, frequencies))
        similarity_sums[block] += _compute_clipped_cosines(block, table, idf)
    scores = np.concatenate([_compute_image_scores(block, sums) for block, sums in similarity_sums.items()])
    signature = f"{format_caption_signature('CIDEr-D', tokenized)}|df:{frequency_source}|images:{image_count}"
    return Score.from_fractions(scores.tolist(), signature)


def _require_multiple_images(references: Sequence[Sequence[str]]) -> None:
    if all(set(image_references) == set(references[0]) for image_references in references):
        raise UserError(
            "CIDEr-D weights n-grams by inverse document frequency, which is 0 when the references describe only one "
            "image. Score several images together, or pass a larger corpus as `document_frequencies` or --cider-corpus."
        )


def _count_frequencies(corpus: NgramCorpus) -> _TableFrequencies:
    """Counts, for each n-gram, the images of `corpus` whose references contain it."""
    for block_tables in corpus.build_tables():
        reference_ngram_ids = []  # one occurrence per image
        for block, table, corpus_ids in block_tables:
            reference_run_starts = table.run_starts[block.compute_max_reference_counts(table) > 0]
            reference_ngram_ids.append(corpus_ids[table.ngram_ids[reference_run_starts]])
        ngram_count = 1 + max(corpus_ids.max(initial=0) for _, _, corpus_ids in block_tables)
        frequencies = np.bincount(np.concatenate(reference_ngram_ids), minlength=ngram_count)
        yield from ((block, table, frequencies[corpus_ids]) for block, table, corpus_ids in block_tables)


def _look_up_frequencies(corpus: NgramCorpus, counts: Mapping[str, int]) -> _TableFrequencies:
    for block in corpus.blocks:
        for table in block.build_tables():
            yield block, table, np.array([counts.get(ngram, 0) for ngram in corpus.decode_ngrams(block, table)])


def _compute_clipped_cosines(block: NgramBlock, table: NgramTable, idf: NDArray[np.float64]) -> NDArray[np.float64]:
    """Returns the TF-IDF cosine similarity, with clipped counts, of each sentence to its image's hypothesis."""
    sentence_count = len(block.lengths)
    weighted_counts = table.counts * idf[table.ngram_ids] ** 2
    clipped_counts = np.minimum(table.counts, block.get_hypothesis_counts(table)[table.run_indices])
    dot_products = np.bincount(table.sentence_indices, clipped_counts * weighted_counts, sentence_count)
    norms = np.sqrt(np.bincount(table.sentence_indices, table.counts * weighted_counts, sentence_count))
    norm_products = norms * norms[block.hypothesis_indices][block.image_indices]
    return np.divide(dot_products, norm_products, out=np.zeros(sentence_count), where=norm_products > 0)


def _compute_image_scores(block: NgramBlock, similarity_sums: NDArray[np.float64]) -> NDArray[np.float64]:
    length_penalties = np.exp(-(block.length_differences**2) / (2 * _LENGTH_PENALTY_SIGMA**2))
    reference_similarities = similarity_sums * length_penalties * block.is_reference
    return 10 * np.bincount(block.image_indices, reference_similarities) / (MAX_ORDER * block.reference_counts)
