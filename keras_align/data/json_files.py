"""Parsing JSON and JSON Lines files, and the entries that COCO's formats share."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

from keras_align.errors import UserError
from keras_align.runtime.lines import read_lines
from keras_align.types import FilePath

_DECODER = json.JSONDecoder(strict=False)  # a literal tab inside a string is text


def starts_with_json(lines: Iterable[str]) -> bool:
    """Returns whether `lines` start with a JSON object or a list of objects, after any comment or code fence."""
    prefixes = (line.lstrip()[:100] for line in lines if not re.match(r"\s*$|#|//|```", line))
    return bool(re.match(r'(\[\s*)?\{\s*"|\[\s*\]\s*$', "".join(islice(prefixes, 3))))


def read_json(path: FilePath) -> Any:
    return _parse_json("\n".join(read_lines(path)), path, first_line=1)


def read_json_records(path: FilePath) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yields the numbered objects of a JSON Lines file or a JSON list, with nested objects flattened."""
    lines = ((number, line) for number, line in enumerate(read_lines(path), start=1) if line.strip())
    first_lines = list(islice(lines, 2))
    records: Iterable[Any] = ((number, _parse_json(line, path, number)) for number, line in chain(first_lines, lines))
    if [line.lstrip()[0] for _, line in first_lines] != ["{", "{"]:
        content = read_json(path)
        records = enumerate(content if isinstance(content, list) else [content], start=1)
    for number, record in records:
        if not isinstance(record, dict):
            raise UserError(f"{path}, record {number}: expected a JSON object. Received: {record!r:.80}")
        fields: dict[str, Any] = {}
        for name, value in record.items():
            prefix = "" if name == "translation" else f"{name}."
            fields |= {prefix + key: value[key] for key in value} if isinstance(value, dict) else {name: value}
        yield number, fields


def read_first_json_record(path: FilePath) -> dict[str, Any]:
    return next((record for _, record in read_json_records(path)), {})


def _parse_json(text: str, path: FilePath, first_line: int) -> Any:
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {first_line + error.lineno - 1}: not valid JSON ({error.msg}).") from None
    except (RecursionError, ValueError):
        raise UserError(f"{path}: the JSON is nested too deeply, or has an integer with too many digits.") from None


def require_text(value: Any, location: str) -> str:
    """Returns `value` if it is a string that UTF-8 can encode: a JSON escape can denote an unpaired surrogate."""
    if not isinstance(value, str) or re.search("[\ud800-\udfff]", value):
        raise UserError(f"{location}: expected a string (without unpaired surrogates). Received: {value!r:.80}")
    return value


def format_id(value: Any) -> str:
    """Returns an id as a string, or "" if `value` is not an id. NumPy and pandas write 7 as 7.0."""
    value = int(value) if isinstance(value, float) and value.is_integer() else value
    return str(value) if type(value) in (int, str) else ""


def parse_coco_captions(path: FilePath, entries: list[Any]) -> Iterator[tuple[str, str]]:
    """Yields the image id, as a string, and the caption of each COCO annotation or result."""
    for number, entry in enumerate(entries, start=1):
        yield get_id_and_string(entry, "image_id", "caption", f"{path}, entry {number}")


def parse_coco_images(path: FilePath, entries: list[Any]) -> dict[str, dict[str, Any]]:
    """Returns the entries of a COCO file's "images", keyed by their id as a string."""
    images: dict[str, dict[str, Any]] = {}
    for number, entry in enumerate(entries, start=1):
        image_id, name = get_id_and_string(entry, "id", "file_name", f"{path}, image {number}")
        if (first_name := images.setdefault(image_id, entry)["file_name"]) != name:
            raise UserError(f"{path}: {first_name!r} and {name!r} have the same image id, {image_id}.")
    return images


def get_id_and_string(entry: Any, id_key: str, string_key: str, location: str) -> tuple[str, str]:
    if not (isinstance(entry, dict) and format_id(entry.get(id_key)) and isinstance(entry.get(string_key), str)):
        expected = f'an integer or string "{id_key}" and a string "{string_key}"'
        raise UserError(f"{location}: expected {expected}. Received: {entry!r:.80}")
    return format_id(entry[id_key]), entry[string_key]
