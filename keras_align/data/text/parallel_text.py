"""Sentence pairs from two line-aligned text files, or from one table."""

import re
from collections.abc import Iterator
from itertools import chain

from keras_align.data.json_files import require_text, starts_with_json
from keras_align.data.tables import Column, Table, require_regular_file
from keras_align.errors import UserError
from keras_align.runtime.lines import MAX_LINE_BYTES, read_line_chunks, read_lines
from keras_align.types import FilePath

_COLUMN_NAME = re.compile(
    "(?:(?P<source>source|src|input|original|question)"
    "|(?P<target>target|tgt|trg|output|translation|translated|reference|answer)"
    "|(?P<language>ar|bg|bn|cs|da|de|el|en|es|et|fa|fi|fr|he|hi|hu|it|ja|ko|lt|lv|nl|pl|pt|ro|ru|sk|sl|sv|th|tr|uk|vi"
    "|zh|ara|ces|deu|eng|fra|hin|ita|jpn|kor|nld|pol|por|rus|spa|tur|zho|arabic|bengali|chinese|czech|danish|dutch"
    "|english|finnish|french|german|greek|hebrew|hindi|hungarian|indonesian|italian|japanese|korean|norwegian|persian"
    "|polish|portuguese|romanian|russian|spanish|swedish|thai|turkish|ukrainian|vietnamese|deutsch|español|français)"
    ")(?:text|sentence)?|(?P<text>(?:text|sentence)[0-9]?)|(?P<id>id|index)"
)
# Forms of an unknown header name, all without final punctuation. A first row is ambiguous if it alone has one of them.
_POSSIBLE_NAME_PATTERNS = [
    re.compile(rf"(?i)(?:{pattern})(?<=[\w)])")
    for pattern in (
        rf"\w\S*|(?=\w{{4}})(?:{_COLUMN_NAME.pattern})\s.*",  # one word, or words that start with a column name
        rf"\w\S*|(?:\S+\s){{1,4}}\(?(?=\w{{4}})(?:{_COLUMN_NAME.pattern})\b.{{0,20}}",  # or that contain one
        r"\w\S*(?:\s\S+){0,4}",  # any phrase of up to five words
    )
]


class ParallelText:
    """The (source, target) pairs of two text files. Validated once, then streamed on each pass.

    Args:
        source: A plain or gzipped file with one sentence per line.
        target: A file whose line n translates line n of `source`.
    """

    def __init__(self, source: FilePath, target: FilePath) -> None:
        self.source = source
        self.target = target
        validate_parallel_files(source, target)

    def __iter__(self) -> Iterator[tuple[str, str]]:
        return zip(read_lines(self.source), read_lines(self.target), strict=False)


class ParallelTable:
    """The (source, target) pairs of one CSV, TSV or JSON Lines file. Validated once, then streamed on each pass.

    Args:
        path: The table, plain or gzipped.
        source_column: A header name or a 1-based number. Required, with `target_column`, if the table is ambiguous.
        target_column: A header name or a 1-based number.

    Attributes:
        columns: The header names of the source and the target, or `None` if the table has no header.
    """

    def __init__(self, path: FilePath, source_column: Column = None, target_column: Column = None) -> None:
        self.path = path
        columns = {"source_column": source_column, "target_column": target_column}
        self._table = Table(path, columns, is_header=lambda cells: len(list(filter(_COLUMN_NAME.fullmatch, cells))) > 1)
        selected_indices = [self._table.find_column(column) for column in columns.values() if column is not None]
        self._indices = selected_indices or _infer_columns(self._table)
        if len(set(self._indices)) != 2:
            raise self._table.make_error("the source and the target must be two different columns")
        header = self._table.header
        self.columns = (header[self._indices[0]], header[self._indices[1]]) if header else None
        if not sum(all(pair) for pair in self):  # unlike `any`, this validates every row
            raise UserError(f"{path} has no row with both a source and a target.")

    def __iter__(self) -> Iterator[tuple[str, str]]:
        for number, cells in self._table.read_rows():
            source, target = (require_text(cells[index], f"{self.path}, line {number}") for index in self._indices)
            yield source, target


def _infer_columns(table: Table) -> list[int]:
    if not table.header and table.column_count == 2:
        for pattern in _POSSIBLE_NAME_PATTERNS:
            first_has_names, *later_have_names = (all(map(pattern.fullmatch, cells)) for cells in table.sample)
            if first_has_names and later_have_names and not any(later_have_names):
                raise table.make_error("the first row may be a header or a pair")
        sampled_columns = zip(*table.sample[1:], strict=False)
        if any(all(re.fullmatch(r"\w*\d", cell) for cell in column) for column in sampled_columns):
            raise table.make_error("one column holds only numbers, which may be ids or labels")
        return [0, 1]
    # A column's role is the name of the group of `_COLUMN_NAME` that matches it.
    name_matches = enumerate(map(_COLUMN_NAME.fullmatch, table.names))
    roles = sorted((str(match.lastgroup), index) for index, match in name_matches if match and not match["id"])
    match roles:  # beside two languages, or in "swahili,translation,source", the column "source" is the provenance
        case [("language", first), ("language", second)] | [("language", first), ("language", second), ("source", _)]:
            possible_codes = {name for name in table.names if re.fullmatch("(?!id|no|nr)[a-z]{2}", name)}
            languages = {table.names[first], table.names[second]}
            if len(languages) == 2 and possible_codes <= languages:
                return [first, second]
        case [("source", source), ("target", target)]:
            may_be_provenance = table.names[source] == "source" and not table.names[target].startswith("target")
            if not may_be_provenance or source < target or table.column_count == 2:
                return [source, target]
    raise table.make_error("the source and target columns are ambiguous")


def validate_parallel_files(source: FilePath, target: FilePath, allow_invalid_lines: bool = False) -> int:
    """Returns the number of pairs in two line-aligned files. An invalid line is too long or is not UTF-8."""
    source_mask, target_mask = (_compute_text_mask(path, allow_invalid_lines) for path in (source, target))
    pair_count = min(len(source_mask), len(target_mask))
    if any(source_mask[pair_count:] + target_mask[pair_count:]):  # trailing blank lines do not affect the alignment
        counts = f"{source} has {len(source_mask)} lines but {target} has {len(target_mask)}"
        raise UserError(f"{counts}; they must be parallel, line by line.")
    if sum(source_mask) == sum(target_mask) and source_mask[:pair_count] != target_mask[:pair_count]:
        number = next(index + 1 for index in range(pair_count) if source_mask[index] != target_mask[index])
        problem = f"{source} and {target} have the same sentence count, but line {number} is blank in only one"
        raise UserError(
            f"{problem}, which may shift the later pairs. Delete it; if its translation is missing, delete line "
            f"{number} of both files."
        )
    return pair_count


def _compute_text_mask(path: FilePath, allow_invalid_lines: bool) -> bytes:
    """Returns one byte per line: 1 if it has text, 0 if it is blank."""
    require_regular_file(path)
    if starts_with_json(map(str, chain.from_iterable(read_line_chunks(path)))):
        raise UserError(f"{path} is JSON, not one sentence per line. Read it with --pairs (`ParallelTable`).")
    lines = chain.from_iterable(read_line_chunks(path)) if allow_invalid_lines else read_lines(path, MAX_LINE_BYTES)
    if not any(text_mask := bytes(bool(str(line).strip()) for line in lines)):
        raise UserError(f"{path} holds no text.")
    return text_mask
