"""The captions file formats, detected by content."""

import ast
import json
import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from keras_align.data import json_files
from keras_align.data.image_names import IMAGE_SUFFIX
from keras_align.data.tables import Column, Table
from keras_align.errors import UserError
from keras_align.runtime.lines import read_lines
from keras_align.types import FilePath

# Normalized header names, in order of preference.
_IMAGE_NAMES = "filename imagename imagefile imagepath image file filepath path img photo picture imageid name"
_CAPTION_NAME = re.compile("(caption|comment|sentence|raw|text|description)s?[0-9]*")
# An image name and the separator after it. Only in a token file ("a.jpg#0") may that be a space.
_ROW_PATTERN = rf'(?:(?:{IMAGE_SUFFIX}|\S#[0-9]+)(?=[ "]*[\t|,;])|{IMAGE_SUFFIX}#[0-9]+)"? *(\|\|\||[\t|,; ])'
_STRING_LITERAL = r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'"""
_LIST_LITERAL = rf"\[\s*+(?:(?:{_STRING_LITERAL})[\s,]*+)*+\]"
_logger = logging.getLogger(__name__)


@dataclass
class CaptionEntry:
    """An image name and captions, as written in a captions file."""

    name: str
    captions: list[Any]
    id: int | str | None = None
    split: str = ""
    subdirectory: str = ""

    @property
    def full_name(self) -> str:
        return f"{self.subdirectory}/{self.name}" if self.subdirectory else self.name


def read_entries(path: FilePath, image_column: Column, caption_column: Column) -> Iterator[CaptionEntry]:
    is_json = json_files.starts_with_json(read_lines(path))
    match json_files.read_first_json_record(path) if is_json else None:
        case {"images": list()} if (image_column, caption_column) != (None, None):
            raise UserError(f"--image-column and --caption-column apply to tables; {path} is COCO or Karpathy JSON.")
        case {"images": list(image_entries), "annotations": list(annotations)}:
            images = json_files.parse_coco_images(path, image_entries)
            for key, caption in json_files.parse_coco_captions(path, annotations):
                if not (image := images.get(key)):
                    raise UserError(f'{path}: image {key} has a caption but is not among the "images".')
                yield CaptionEntry(image["file_name"], [caption], key if isinstance(image["id"], str) else int(key))
        case {"images": list(image_entries)}:
            for number, entry in enumerate(image_entries, start=1):
                yield _parse_karpathy_image(entry, f"{path}, image {number}")
        case _:
            yield from _read_table(path, image_column, caption_column)


def _parse_karpathy_image(entry: Any, location: str) -> CaptionEntry:
    # "imgid" is an index into this file, which no regions file shares, so only "cocoid" serves as an id.
    match {"split": "", "filepath": "", **entry} if isinstance(entry, dict) else None:
        case {"filename": str(name), "sentences": list(sentences), "split": str(split), "filepath": str(subdirectory)}:
            if isinstance(image_id := entry.get("cocoid"), int | str | None):
                return CaptionEntry(name, list(map(_parse_sentence, sentences)), image_id, split, subdirectory)
    expected = """Karpathy's "filename" and "sentences", or COCO's "annotations" beside the "images\""""
    raise UserError(f"{location}: expected {expected}. Received: {entry!r:.80}")


def _parse_sentence(sentence: Any) -> Any:
    match sentence:
        case {"raw": str(caption)} if caption.strip() or "tokens" not in sentence:
            return caption
        case {"tokens": list(tokens)} if all(isinstance(token, str) for token in tokens):
            return " ".join(tokens)
    return sentence


def _read_table(path: FilePath, image_column: Column, caption_column: Column) -> Iterator[CaptionEntry]:
    columns = {"image_column": image_column, "caption_column": caption_column}
    table = Table(path, columns, lambda cells: not cells.isdisjoint(_IMAGE_NAMES.split()), _ROW_PATTERN)
    is_token_file = table.separator == " "
    table.column_count = 2 if is_token_file else table.column_count
    names = table.names or (["image", "caption"] if table.column_count == 2 else [])
    image_indices = [names.index(name) for name in _IMAGE_NAMES.split() if name in names]
    # Take all of "caption_1", "caption_2". Beside a "caption", a "comment" or a "description" is other data.
    stems = {index: match[1] for index, name in enumerate(names) if (match := _CAPTION_NAME.fullmatch(name))}
    caption_indices = [index for index in stems if stems[index] == "caption"] or list(stems)
    image_indices = image_indices if image_column is None else [table.find_column(image_column)]
    caption_indices = caption_indices if caption_column is None else [table.find_column(caption_column)]
    if not image_indices or len(set(map(stems.get, caption_indices))) != 1 or image_indices[0] in caption_indices:
        raise table.make_error("the image and caption columns are ambiguous")
    labels = [repr(label) for label in table.header or range(1, table.column_count + 1)]
    caption_labels = " and ".join(labels[index] for index in caption_indices)
    _logger.info("%s: image column %s, caption column %s", path, labels[image_indices[0]], caption_labels)
    allows_unquoted_separators = is_token_file or (bool(table.header) and table.separator != "\t")
    for number, cells in table.read_rows(caption_indices[0] if allows_unquoted_separators else None):
        location = f"{path}, line {number}"
        if is_token_file:  # an image name may contain spaces, so it ends at "#0"
            cells = list(re.findall("^(?:(.*?)#[0-9]+(?: |$))?(.*)", " ".join(cells))[0])
        if names[1:] == ["commentnumber", "comment"] and not cells[2]:
            cells[2] = str(cells[1]).lstrip("0123456789")  # one line of Flickr30k's file lacks its second bar
        name = re.sub("#[0-9]+$", "", json_files.require_text(cells[image_indices[0]], location))
        if not name or (not table.header and cells[caption_indices[0]].isdigit()):
            raise UserError(f"{location} has no image name, or a number instead of a caption.")
        captions = [caption for index in caption_indices for caption in _parse_caption_cell(cells[index], location)]
        yield CaptionEntry(name, captions, split=str(cells[names.index("split")]) if "split" in names else "")


def _parse_caption_cell(cell: Any, location: str) -> list[Any]:
    """Returns the items of a list, which a CSV cell holds as JSON, Python or NumPy prints it, or else the cell."""
    if not (isinstance(cell, str) and re.fullmatch(_LIST_LITERAL, cell)):
        return list(map(_parse_sentence, cell)) if isinstance(cell, list) else [cell]
    literals = re.findall(_STRING_LITERAL, cell)
    try:
        return [json.loads(text, strict=False) if text[0] == '"' else ast.literal_eval(text) for text in literals]
    except (SyntaxError, ValueError):
        raise UserError(f"{location}: a list of captions has an invalid escape. Received: {cell!r:.80}") from None
