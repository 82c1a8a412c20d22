"""Detecting the format of the files to score, and pairing the lines of text files."""

import enum
import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest

from keras_align.data.image_names import IMAGE_SUFFIX
from keras_align.data.json_files import starts_with_json
from keras_align.errors import UserError
from keras_align.runtime.lines import MAX_LINE_BYTES, read_lines
from keras_align.runtime.tokenizer import LINE_BREAKS
from keras_align.types import FilePath

_CAPTION_OUTPUT_ROW = re.compile(rf"[^\t]+{IMAGE_SUFFIX} *\t")
# An image name that is a whole cell, or that has the caption number of a Flickr token file.
_IMAGE_NAME_CELL = re.compile(
    rf'^[^\t]+{IMAGE_SUFFIX}(?:#[0-9]+\s|"? *\t)'
    rf'|(?:^|[\t|,;]) *[^\s|,;]+{IMAGE_SUFFIX}(?:#[0-9]+)?"? *[\t|,;]'
    rf'|^[^\t|,;]+{IMAGE_SUFFIX}"?[|,;]\S'  # a name with spaces; in prose, a space would follow the comma
    rf'|[\t|,;][^\s|,;]+{IMAGE_SUFFIX}"?\s*$'
)


class FileFormat(enum.Enum):
    """The format of an input file. Each value is its description in error messages."""

    TEXT = "plain text"
    CAPTION_OUTPUT = "a list of image paths and captions"
    CAPTION_TABLE = "a table of image names and captions"
    JSON = "a JSON file"
    JSON_LINES = "JSON Lines, or JSON whose name lacks .json"


@dataclass(frozen=True)
class InputFile:
    """A file's format and lines. The lines are read only once, because `path` may be a pipe."""

    path: FilePath
    format: FileFormat
    lines: Sequence[str] = ()  # empty for a file whose name identifies it as JSON or JSON Lines


def read_input_file(path: FilePath) -> InputFile:
    """Detects the format of a file from its name and content."""
    name = os.fspath(path).lower().removesuffix(".gz")
    if name.endswith(".json"):
        return InputFile(path, FileFormat.JSON)
    if name.endswith((".jsonl", ".ndjson")):
        return InputFile(path, FileFormat.JSON_LINES)
    lines = list(read_lines(path, MAX_LINE_BYTES))
    if lines and "\r" in lines[0]:
        raise UserError(f"{path} mixes CR and LF line endings; save it with LF or CRLF line endings.")
    return InputFile(path, _detect_format(lines), lines)


def _detect_format(lines: list[str]) -> FileFormat:
    if starts_with_json(lines):
        return FileFormat.JSON_LINES
    nonblank_lines = [line for line in lines if line.strip()]
    # Half of the lines suffice, which allows for a header and for image names without a suffix.
    for file_format, match_line in (
        (FileFormat.CAPTION_OUTPUT, _CAPTION_OUTPUT_ROW.match),
        (FileFormat.CAPTION_TABLE, _IMAGE_NAME_CELL.search),
    ):
        match_count = sum(1 for line in nonblank_lines if match_line(line))
        if match_count and 2 * match_count >= len(nonblank_lines):
            return file_format
    return FileFormat.TEXT


def zip_text_lines(files: Sequence[InputFile]) -> Iterator[tuple[int, list[str]]]:
    """Yields each line number with that line of every file, normalized. Skips lines that are blank in all files."""
    for file in files:
        if file.format is not FileFormat.TEXT:
            raise UserError(f"{file.path} is {file.format.value}; expected plain text with one item per line.")
    for line_number, row in enumerate(zip_longest(*(file.lines for file in files)), start=1):
        if not any(line and line.strip() for line in row):
            continue
        if None in row:
            shorter = files[row.index(None)]
            longest = max(files, key=lambda file: len(file.lines))
            raise UserError(
                f"{shorter.path} has {len(shorter.lines)} lines but {longest.path} has {len(longest.lines)}: "
                f"line {len(shorter.lines) + 1} has no counterpart."
            )
        yield line_number, [normalize_line(line) for line in row]


def normalize_line(line: str) -> str:
    """Strips `line`, replaces its tabs and line breaks with spaces, and applies NFC."""
    return unicodedata.normalize("NFC", re.sub(f"\t|{LINE_BREAKS}", " ", line.strip()))
