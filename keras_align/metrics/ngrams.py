"""N-gram counting with one sort per order, in blocks of images that fit in the CPU cache."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

MAX_ORDER = 4
IMAGES_PER_BLOCK = 1024
# An n-gram's key is `prefix_id << _WORD_BITS | last_word_id`. Unlike a hash, it has no collisions.
_WORD_BITS = 32
_WORD_MASK = (1 << _WORD_BITS) - 1

IntArray = NDArray[np.int64]


@dataclass(frozen=True)
class NgramTable:
    """A block's n-grams of one order, with one row per distinct n-gram of each sentence.

    Rows are sorted by n-gram, then by sentence. The rows of one n-gram in one image therefore form a contiguous
    *run*, whose first row belongs to the hypothesis if the hypothesis contains that n-gram.
    """

    order: int
    sentence_indices: IntArray  # per row
    ngram_ids: IntArray  # per row
    counts: IntArray  # per row
    run_indices: IntArray  # per row
    run_starts: IntArray  # per run: the index of its first row
    keys: IntArray  # per n-gram
    first_positions: IntArray  # per n-gram: the index of one occurrence in the block's `word_ids`


def _mark_run_starts(values: IntArray) -> NDArray[np.bool_]:
    """Returns a mask of the elements that differ from their predecessor."""
    is_start = np.ones(len(values), dtype=bool)
    np.not_equal(values[1:], values[:-1], out=is_start[1:])
    return is_start


def _assign_ids(keys: IntArray) -> tuple[IntArray, NDArray[np.bool_], IntArray]:
    """Returns the permutation that sorts `keys` and, in sorted order, a first-occurrence mask and dense ids."""
    sort_order = np.argsort(keys, kind="stable")
    is_first_occurrence = _mark_run_starts(keys[sort_order])
    return sort_order, is_first_occurrence, np.cumsum(is_first_occurrence) - 1


class NgramBlock:
    """Tokenized sentences as word ids. Each image's hypothesis is followed by its references."""

    def __init__(
        self, hypotheses: Sequence[str], references: Sequence[Sequence[str]], vocabulary: dict[str, int]
    ) -> None:
        word_ids: list[int] = []
        lengths = []
        for hypothesis, image_references in zip(hypotheses, references, strict=True):
            for sentence in (hypothesis, *image_references):
                tokens = sentence.split()
                word_ids += map(vocabulary.__getitem__, tokens)
                lengths.append(len(tokens))
        self.word_ids = np.array(word_ids, dtype=np.int64)
        self.lengths = np.array(lengths, dtype=np.int64)
        self.reference_counts = np.array(list(map(len, references)), dtype=np.int64)
        self.image_indices = np.repeat(np.arange(len(references)), self.reference_counts + 1)  # per sentence
        self.is_reference = ~_mark_run_starts(self.image_indices)
        self.hypothesis_indices = np.flatnonzero(~self.is_reference)  # per image
        self.length_differences = self.lengths - self.lengths[self.hypothesis_indices][self.image_indices]

    def build_tables(self) -> Iterator[NgramTable]:
        """Yields the table of each order from 1 to `MAX_ORDER`."""
        sentence_by_position = np.repeat(np.arange(len(self.lengths)), self.lengths)
        positions = np.arange(len(self.word_ids))
        remaining_lengths = np.cumsum(self.lengths)[sentence_by_position] - positions
        ngram_ids = np.zeros_like(positions)
        for order in range(1, MAX_ORDER + 1):
            is_complete = remaining_lengths[positions] >= order
            positions = positions[is_complete]
            keys = ngram_ids[is_complete] << _WORD_BITS | self.word_ids[positions + order - 1]
            sort_order, is_new_ngram, ngram_ids = _assign_ids(keys)
            positions = positions[sort_order]
            sentence_indices = sentence_by_position[positions]
            row_starts = np.flatnonzero(is_new_ngram | _mark_run_starts(sentence_indices))
            row_sentences = sentence_indices[row_starts]
            is_new_run = is_new_ngram[row_starts] | _mark_run_starts(self.image_indices[row_sentences])
            yield NgramTable(
                order=order,
                sentence_indices=row_sentences,
                ngram_ids=ngram_ids[row_starts],
                counts=np.diff(row_starts, append=len(positions)),
                run_indices=np.cumsum(is_new_run) - 1,
                run_starts=np.flatnonzero(is_new_run),
                keys=keys[sort_order[is_new_ngram]],
                first_positions=positions[is_new_ngram],
            )

    def get_hypothesis_counts(self, table: NgramTable) -> IntArray:
        """Returns, for each run, the count of its n-gram in the hypothesis."""
        starts_with_reference = self.is_reference[table.sentence_indices[table.run_starts]]
        return np.where(starts_with_reference, 0, table.counts[table.run_starts])

    def compute_max_reference_counts(self, table: NgramTable) -> IntArray:
        """Returns, for each run, the maximum count of its n-gram in a single reference."""
        return np.maximum.reduceat(table.counts * self.is_reference[table.sentence_indices], table.run_starts)


class NgramCorpus:
    """Consecutive blocks of images that share a vocabulary."""

    def __init__(self, hypotheses: Sequence[str], references: Sequence[Sequence[str]]) -> None:
        vocabulary: dict[str, int] = defaultdict(itertools.count().__next__)
        self.blocks = []
        for start in range(0, len(hypotheses), IMAGES_PER_BLOCK):
            stop = start + IMAGES_PER_BLOCK
            self.blocks.append(NgramBlock(hypotheses[start:stop], references[start:stop], vocabulary))
        self._words = np.array(list(vocabulary), dtype=object)

    def build_tables(self) -> Iterator[list[tuple[NgramBlock, NgramTable, IntArray]]]:
        """Yields, for each order, every block with its table and the corpus-wide id of each n-gram in that table."""
        corpus_ids = [np.zeros(1, dtype=np.int64)] * len(self.blocks)
        for tables in zip(*(block.build_tables() for block in self.blocks), strict=True):
            block_keys = [
                prefix_ids[table.keys >> _WORD_BITS] << _WORD_BITS | table.keys & _WORD_MASK
                for table, prefix_ids in zip(tables, corpus_ids, strict=True)
            ]
            # Each block's keys are already sorted, so this stable sort only merges them.
            sort_order, _, sorted_ids = _assign_ids(np.concatenate(block_keys))
            concatenated_ids = np.empty_like(sorted_ids)
            concatenated_ids[sort_order] = sorted_ids
            corpus_ids = np.split(concatenated_ids, np.cumsum([len(keys) for keys in block_keys])[:-1])
            yield list(zip(self.blocks, tables, corpus_ids, strict=True))

    def decode_ngrams(self, block: NgramBlock, table: NgramTable) -> list[str]:
        """Returns the text of each n-gram in `table`."""
        words = self._words[block.word_ids[table.first_positions[:, None] + np.arange(table.order)]]
        return list(map(" ".join, words.tolist()))
