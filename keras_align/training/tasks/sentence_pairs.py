"""Combining the files of a translator's training and validation data, and describing them in the log."""

import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

from keras_align.data import ParallelTable
from keras_align.data.tables import normalize_name
from keras_align.errors import UserError
from keras_align.types import FilePath

Pairs: TypeAlias = Iterable[tuple[str, str]]

_logger = logging.getLogger(__name__)


class ConcatenatedPairs:
    """The pairs of several corpora in order. Like them, it can be iterated repeatedly.

    Args:
        corpora: Such as `ParallelText` or `ParallelTable` objects.
    """

    def __init__(self, corpora: Sequence[Pairs]) -> None:
        self.corpora = corpora

    def __iter__(self) -> Iterator[tuple[str, str]]:
        return itertools.chain.from_iterable(self.corpora)


def get_column_names(pairs: Pairs) -> tuple[str, str] | None:
    """Returns the source and target column names of the first table in `pairs` that has a header."""
    tables = (corpus for corpus in _list_corpora(pairs) if isinstance(corpus, ParallelTable))
    return next((table.columns for table in tables if table.columns is not None), None)


def open_table_by_names(path: FilePath, column_names: tuple[str, str] | None) -> ParallelTable | None:
    """Opens a table by another table's source and target column names. Returns `None` if it does not have both."""
    if column_names is None or any(map(str.isdigit, column_names)):
        return None
    try:
        return ParallelTable(path, *column_names)
    except UserError:
        return None


def align_columns(pairs: Pairs, column_names: tuple[str, str] | None) -> Pairs:
    """Returns `pairs`, with each table that would run in the opposite direction read by `column_names` instead."""
    return ConcatenatedPairs([_align_table(corpus, column_names) for corpus in _list_corpora(pairs)])


def log_pairs(split_name: str, pairs: Pairs) -> None:
    """Logs the columns that were selected in each table, and the first pair of each corpus."""
    for corpus in _list_corpora(pairs):
        if isinstance(corpus, ParallelTable):
            if corpus.columns is None:
                _logger.info("%s has no header.", corpus.path)
            else:
                _logger.info("%s: source column %r, target column %r", corpus.path, *corpus.columns)
        first_pair = next((pair for pair in corpus if all(pair)), None)
        if first_pair is not None:
            _logger.info("First %s pair: %.200r -> %.200r", split_name, *first_pair)


def _list_corpora(pairs: Pairs) -> Sequence[Pairs]:
    return pairs.corpora if isinstance(pairs, ConcatenatedPairs) else [pairs]


def _align_table(corpus: Pairs, column_names: tuple[str, str] | None) -> Pairs:
    if not isinstance(corpus, ParallelTable) or corpus.columns is None or column_names is None:
        return corpus
    source_name, target_name = map(normalize_name, corpus.columns)
    expected_source_name, expected_target_name = map(normalize_name, column_names)
    is_reversed = source_name == expected_target_name or target_name == expected_source_name
    if not is_reversed or expected_source_name == expected_target_name:
        return corpus
    aligned_table = open_table_by_names(corpus.path, column_names)
    if aligned_table is None:
        raise UserError(
            f"{corpus.path} has the source and target columns {corpus.columns}, but the training data has "
            f"{column_names}. Select them with --source-column and --target-column (`source_column`, `target_column`)."
        )
    return aligned_table
