"""Tables: delimited text, as scripts and spreadsheets write it, and JSON records."""

import csv
import os
import re
import warnings
from collections.abc import Callable, Iterator
from itertools import dropwhile, islice
from typing import Any

from keras_align.data.json_files import read_first_json_record, read_json_records, starts_with_json
from keras_align.errors import UserError
from keras_align.runtime.lines import MAX_LINE_BYTES, read_lines
from keras_align.types import FilePath

_SAMPLE_SIZE = 20
_MAX_TITLE_LINES = 5
_NON_PROSE_SEPARATORS = ("\t", "|||", "|")
_SEPARATORS = (*_NON_PROSE_SEPARATORS, ";", ",")
Column = str | int | None  # a header name, a 1-based number, or None to infer it
HeaderPredicate = Callable[[set[str]], bool]


class Table:
    """The layout of a table, detected from its first lines.

    A line is the header if it has one of the user's `columns`, keyed by option name, or `is_header` accepts its
    normalized cells. `row_pattern` matches the first row of a table without a header, and captures its separator.
    """

    def __init__(self, path: FilePath, columns: dict[str, Column], is_header: HeaderPredicate, row_pattern: str = ""):
        require_regular_file(path)
        self.path = path
        self._option_names = " and ".join(f"--{option.replace('_', '-')} (`{option}`)" for option in columns)
        names = {normalize_name(name) for name in columns.values() if isinstance(name, str) and not name.isdigit()}
        layout = _detect_layout(path, lambda cells: bool(names & cells) or is_header(cells), row_pattern)
        self.separator, self._start_line, self.header = layout
        self._is_quoted = _detect_quoting(path, self.separator, self._start_line)
        self.names = [normalize_name(name) for name in self.header]
        self.sample = [self.header] if self.header else [row for _, row, _ in islice(self._read_cells(), _SAMPLE_SIZE)]
        self.column_count = len(self.header) or max(2, len(self.sample[0]))

    def find_column(self, column: str | int) -> int:
        """Returns the 0-based index of a header name or a 1-based number."""
        numbers = [str(number) for number in range(1, self.column_count + 1)]
        header = self.header if isinstance(column, str) else []
        for labels, key in ((header, str(column)), (numbers, str(column)), (self.names, normalize_name(str(column)))):
            if labels.count(key) == 1:
                return labels.index(key)
        raise self.make_error(f"{column!r} does not identify one column")

    def make_error(self, problem: str) -> UserError:
        columns = ", ".join(f"{number} {cell!r:.60}" for number, cell in enumerate(self.sample[0][:30], start=1))
        remedy = f"Select them with {self._option_names}: by header name or, if there is no header, by number"
        return UserError(f"{self.path}: {problem}. Its columns are {columns}. {remedy}.")

    def read_rows(self, free_text_index: int | None = None) -> Iterator[tuple[int, list[Any]]]:
        """Yields line numbers and padded rows. A last column at `free_text_index` may hold unquoted separators."""
        if not self.separator:
            for number, record in read_json_records(self.path):
                yield number, [_format_json_value(record.get(name)) for name in self.header]
            return
        named_count = len(_trim_cells(self.header)) or self.column_count
        for number, cells, text in self._read_cells():
            location = f"{self.path}, line {number}"
            if self.separator not in text:
                raise UserError(f"{location} has no {self.separator!r}; it may continue the previous line.")
            # Text in a trailing unnamed column is a cell, unless only a later separator has a space, as in prose.
            has_space_before_last = f"{self.separator} {cells[-1]}" in text.partition(self.separator)[2]
            is_prose = has_space_before_last and f"{cells[0]}{self.separator} " not in text
            if len(cells) > (named_count if is_prose else self.column_count):
                raw_cells = text.rstrip(f"{self.separator} ").split(self.separator, named_count - 1)
                has_quotes = self._is_quoted and any(cell.lstrip().startswith('"') for cell in raw_cells)
                if free_text_index != named_count - 1 or has_quotes:
                    remedy = f"Quote the cells that contain {self.separator!r}, or name every column in a header"
                    raise UserError(f"{location} has {len(cells)} cells, not {named_count}. {remedy}.")
                cells = [cell.strip() for cell in raw_cells]
            yield number, cells + [""] * (self.column_count - len(cells))

    def _read_cells(self) -> Iterator[tuple[int, list[str], str]]:
        """Yields each non-empty row's line number, cells and raw text. A line break in a cell becomes a space."""
        row_lines: list[str] = []

        def record_lines() -> Iterator[str]:
            for line in islice(read_lines(self.path, MAX_LINE_BYTES), self._start_line - 1, None):
                row_lines.append(line.replace("\r", " "))
                yield row_lines[-1] + "\n"

        rows: Iterator[list[str]] = (line.split(self.separator) for line in record_lines())
        if self._is_quoted:
            rows = csv.reader(record_lines(), delimiter=self.separator, skipinitialspace=True, strict=True)
        number = self._start_line
        try:
            for row in rows:
                cells = _trim_cells([cell.replace("\n", " ").strip() for cell in row])
                if not self.header and len(cells) == 3 and cells[2].startswith("CC-BY"):
                    cells.pop()  # Tatoeba's attribution
                if cells and cells != self.header:  # concatenated files repeat it
                    yield number, cells, " ".join(row_lines)
                number += len(row_lines)
                row_lines.clear()
        except csv.Error as error:
            problem = f"a quotation mark is misplaced or a cell is too long ({error})"
            raise UserError(f"{self.path}, line {number}: {problem}. Double the marks inside a quoted cell.") from None


def require_regular_file(path: FilePath) -> None:
    if os.path.exists(path) and not os.path.isfile(path):
        raise UserError(f"{path} must be a regular file, since it is read more than once.")


def normalize_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def _detect_quoting(path: FilePath, separator: str, start_line: int) -> bool:
    # Tab and bar files are often written unquoted, so their quotation marks are text unless all are valid CSV.
    if separator not in ("\t", "|"):
        return separator in (",", ";")
    cell_pattern = f'(?:"(?:[^"]|"")*+"|[^"{separator}]*+)'
    row_pattern = re.compile(f"{cell_pattern}(?:[{separator}]{cell_pattern})*+")
    return all(row_pattern.fullmatch(line) for line in islice(read_lines(path), start_line - 1, None) if '"' in line)


def _detect_layout(path: FilePath, is_header: HeaderPredicate, row_pattern: str) -> tuple[str, int, list[Any]]:
    """Returns the separator ("" for JSON), the number of the first data line, and the header (empty if none)."""
    if starts_with_json(read_lines(path)):
        return "", 1, list(read_first_json_record(path)) or [""]
    non_empty = ((number, line) for number, line in enumerate(read_lines(path), start=1) if line.strip(' \t,;|"'))
    lines = dict(islice(non_empty, _SAMPLE_SIZE))
    cell_counts: dict[str, list[int]] = {separator: [] for separator in _SEPARATORS}
    for index, (number, line) in enumerate(lines.items()):
        if row_pattern and (match := re.search(row_pattern, line)):
            return match[1], number, []
        for separator, counts in cell_counts.items():
            cells = _split_sample_line(line, separator)
            counts.append(len(_trim_cells(cells)))
            if index <= _MAX_TITLE_LINES and counts[-1] > 1 and is_header(set(map(normalize_name, cells))):
                if any(count > 1 for count in counts[:-1]):
                    warnings.warn(f"{path}: line {number} is the header; skipped the lines above it.", stacklevel=4)
                return separator, number + 1, cells
    # Choose the separator that splits the most lines, then the most lines in two. Tabs and bars need only half.
    split_counts = {key: sum(count > 1 for count in counts) for key, counts in cell_counts.items()}
    scores = {key: (split_counts[key], cell_counts[key].count(2)) for key in ";,"}
    preferred = [key for key in _NON_PROSE_SEPARATORS if 2 * split_counts[key] > max(split_counts.values())]
    separator = preferred[0] if preferred else max(scores, key=scores.__getitem__)
    if not split_counts[separator]:
        raise UserError(f"{path} is not a table: expected JSON Lines, or a tab, comma, semicolon or ||| between cells.")
    if not preferred and scores[";"] == scores[","]:
        raise UserError(f"{path} splits as well at commas as at semicolons; add a header such as 'source;target'.")
    # A leading line of one cell is a title, unless it opens a quoted cell that continues on the next line.
    rows = zip(lines.items(), cell_counts[separator], strict=True)
    return separator, next(number for (number, line), count in rows if count > 1 or re.fullmatch('"[^"]*', line)), []


def _split_sample_line(line: str, separator: str) -> list[str]:
    line = line[:100_000].replace("\r", " ")  # below the csv module's field size limit
    is_csv = separator in (",", ";")
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True)) if is_csv else line.split(separator)
    return [cell.strip().strip('"') for cell in cells]


def _format_json_value(value: Any) -> Any:
    text = "" if value is None else re.sub("\r\n?|\n", " ", str(value)).strip()
    return value if isinstance(value, list | dict) else text


def _trim_cells(cells: list[str]) -> list[str]:
    return list(dropwhile(lambda cell: not cell, reversed(cells)))[::-1]
