"""Reading hypotheses and references, and pairing them by line or by image."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from keras_align.data.captions.formats import CaptionEntry, read_entries
from keras_align.data.image_names import IMAGE_SUFFIX, ImageIndex
from keras_align.data.json_files import parse_coco_captions, parse_coco_images, read_json, require_text
from keras_align.errors import UserError
from keras_align.metrics.input_files import FileFormat, InputFile, normalize_line, read_input_file, zip_text_lines
from keras_align.types import FilePath

# An id or a path without an image suffix, followed by a tab.
_KEY_COLUMN = re.compile(r"\S+\t")
# A spreadsheet saves a caption that contains quotation marks in this form. Without doubled marks, it is literal text.
_QUOTED_CELL = re.compile(r'"(?:[^"]|"")*+"')


@dataclass(frozen=True)
class Corpus:
    """Hypotheses paired with their references.

    Attributes:
        hypotheses: The texts to score.
        references: A nonempty list of references for each hypothesis.
        is_paired_by_image: Whether the references identify their images, as opposed to being line-aligned text.
        unscored_images: The ids or names of the images that have references but no hypothesis.
    """

    hypotheses: list[str]
    references: list[list[str]]
    is_paired_by_image: bool = False
    unscored_images: Sequence[str] = ()


def read_corpus(hypotheses_path: FilePath, reference_paths: Sequence[FilePath]) -> Corpus:
    """Pairs hypotheses with references: by line if the references are plain text, and otherwise by image."""
    hypotheses_file = read_input_file(hypotheses_path)
    reference_files = [read_input_file(path) for path in reference_paths]
    if hypotheses_file.format in (FileFormat.JSON_LINES, FileFormat.CAPTION_TABLE):
        raise UserError(
            f"{hypotheses_path} is {hypotheses_file.format.value}; --hypotheses must be plain text, "
            "the output of `keras-align caption`, or COCO results in a .json file."
        )
    are_references_text = _is_plain_text(reference_files)
    if hypotheses_file.format is FileFormat.JSON:
        if not are_references_text:
            return _pair_coco_results(hypotheses_path, reference_files)
    elif are_references_text:
        return _pair_by_line(hypotheses_file, reference_files)
    elif hypotheses_file.format is FileFormat.CAPTION_OUTPUT or _has_key_column(hypotheses_file):
        return _pair_caption_output(hypotheses_file, reference_files)
    raise UserError(
        f"{hypotheses_path} is {hypotheses_file.format.value} and {reference_paths[0]} is "
        f"{reference_files[0].format.value}, so they cannot be paired. Either both must identify their images, or "
        "both must be plain text with one item per line."
    )


def read_references(paths: Sequence[FilePath]) -> list[list[str]]:
    """Returns a list of references for each image, or for each line of plain text files."""
    files = [read_input_file(path) for path in paths]
    if _is_plain_text(files):
        return [[line for line in row if line] for _, row in zip_text_lines(files)]
    return [entry.captions for entry in _read_image_references(files).values()]


def _is_plain_text(files: Sequence[InputFile]) -> bool:
    """Returns whether all files are plain text. A mixture with other formats is an error."""
    first_file = files[0]
    for file in files:
        if (file.format is FileFormat.TEXT) != (first_file.format is FileFormat.TEXT):
            raise UserError(
                f"The reference files cannot be combined: {first_file.path} is {first_file.format.value} and "
                f"{file.path} is {file.format.value}."
            )
    return first_file.format is FileFormat.TEXT


def _has_key_column(file: InputFile) -> bool:
    nonblank_lines = [line for line in file.lines if line.strip()]
    return bool(nonblank_lines) and all(map(_KEY_COLUMN.match, nonblank_lines))


def _pair_by_line(hypotheses_file: InputFile, reference_files: Sequence[InputFile]) -> Corpus:
    if hypotheses_file.format is FileFormat.CAPTION_OUTPUT:
        captions = [caption for _, _, caption in _parse_caption_output(hypotheses_file)]
        hypotheses_file = replace(hypotheses_file, format=FileFormat.TEXT, lines=captions)
    elif _has_key_column(hypotheses_file) and not any(map(_has_key_column, reference_files)):
        raise UserError(
            f"Every line of {hypotheses_file.path} starts with an id or path and a tab, which would be scored as "
            "words. Remove that column, for example with `cut -f2-`."
        )
    hypotheses = []
    references = []
    for line_number, (hypothesis, *reference_lines) in zip_text_lines([hypotheses_file, *reference_files]):
        if not any(reference_lines):
            location = f"{reference_files[0].path}, line {line_number}"
            raise UserError(f"{location} is blank, so its hypothesis has no reference.")
        hypotheses.append(hypothesis)
        references.append([line for line in reference_lines if line])
    return Corpus(hypotheses, references)


def _parse_caption_output(file: InputFile) -> Iterator[tuple[int, str, str]]:
    """Yields the line number, image path and caption of each line. Both strings are empty for a blank line."""
    for line_number, line in enumerate(file.lines, start=1):
        image_path, _, caption = line.rstrip().partition("\t")
        # An editor may have removed the trailing tab of an empty caption.
        has_image_path = "\t" in line or re.search(f"{IMAGE_SUFFIX}$", image_path)
        if line.strip() and (not has_image_path or not image_path.strip() or "\t" in caption):
            raise UserError(
                f"{file.path}, line {line_number}: expected an image path, a tab and a caption. Received: {line!r:.80}"
            )
        if '""' in caption[1:-1] and _QUOTED_CELL.fullmatch(caption):
            caption = caption[1:-1].replace('""', '"')
        yield line_number, image_path.strip(), normalize_line(caption)


def _pair_caption_output(hypotheses_file: InputFile, reference_files: Sequence[InputFile]) -> Corpus:
    entries = _read_image_references(reference_files)
    image_index: ImageIndex[str] = ImageIndex(_join_paths(reference_files))
    for key, entry in entries.items():
        image_index.add(key, entry.full_name, entry.id)
    hypotheses: dict[str, str] = {}
    for line_number, image_path, caption in _parse_caption_output(hypotheses_file):
        if not image_path:
            continue
        location = f"{hypotheses_file.path}, line {line_number}"
        image_key = image_index.find(image_path)
        if image_key is None:
            raise UserError(f"{location}: image {image_path!r:.200} has no reference in {image_index.source}.")
        if image_key in hypotheses:
            raise UserError(f"{location}: image {image_path!r:.200} has more than one caption; expected one per image.")
        hypotheses[image_key] = caption
    return _build_image_corpus(hypotheses, entries)


def _pair_coco_results(path: FilePath, reference_files: Sequence[InputFile]) -> Corpus:
    results = read_json(path)
    if not isinstance(results, list):
        raise UserError(f'{path} is not a COCO result file: expected [{{"image_id": 1, "caption": "..."}}, ...].')
    entries = _read_image_references(reference_files)
    hypotheses: dict[str, str] = {}
    for image_id, caption in parse_coco_captions(path, results):
        if image_id in hypotheses:
            raise UserError(f"{path}: image {image_id} has more than one caption; expected one per image.")
        if image_id not in entries:
            raise UserError(f"{path}: image {image_id} has no reference in {_join_paths(reference_files)}.")
        hypotheses[image_id] = require_text(caption, f"{path}, image {image_id}")
    return _build_image_corpus(hypotheses, entries)


def _build_image_corpus(hypotheses: dict[str, str], entries: dict[str, CaptionEntry]) -> Corpus:
    return Corpus(
        hypotheses=list(hypotheses.values()),
        references=[entries[key].captions for key in hypotheses],
        is_paired_by_image=True,
        unscored_images=[key for key in entries if key not in hypotheses],
    )


def _read_image_references(files: Sequence[InputFile]) -> dict[str, CaptionEntry]:
    """Returns each image's nonblank captions from all files, keyed by its id or, if it has none, its name."""
    merged_entries: dict[str, CaptionEntry] = {}
    for file in files:
        entries = _read_json_entries(file.path) if file.format is FileFormat.JSON else _read_captions_file(file.path)
        for entry in entries:
            key = normalize_line(entry.full_name) if entry.id is None else str(entry.id)
            captions = [text for text in entry.captions if require_text(text, f"{file.path}, image {key}").strip()]
            if not captions:
                continue
            if key not in merged_entries:
                merged_entries[key] = replace(entry, captions=[])
            merged_entry = merged_entries[key]
            merged_entry.name = merged_entry.name or entry.name
            merged_entry.captions += captions
    return merged_entries


def _read_captions_file(path: FilePath) -> Iterator[CaptionEntry]:
    try:
        yield from read_entries(path, image_column=None, caption_column=None)
    except UserError as error:
        if "--image-column" not in str(error):
            raise
        # The table reader's remedy is an option of `train`, which `score` does not have.
        raise UserError(
            f'{path}: the image and caption columns are ambiguous; expected columns named "image" and "caption".'
        ) from error


def _read_json_entries(path: FilePath) -> Iterator[CaptionEntry]:
    """Reads COCO annotations, for which scoring does not require the "images", or Karpathy's format."""
    content = read_json(path)
    match content:
        case {"annotations": list(annotations)} | list(annotations):
            image_entries = content.get("images") if isinstance(content, dict) else None
            image_entries = image_entries if isinstance(image_entries, list) else []
            named_images = [image for image in image_entries if isinstance(image, dict) and image.get("file_name")]
            images = parse_coco_images(path, named_images)
            for image_id, caption in parse_coco_captions(path, annotations):
                yield CaptionEntry(images.get(image_id, {}).get("file_name", ""), [caption], image_id)
        case {"images": [{"sentences": _}, *_]}:
            yield from _read_captions_file(path)
        case _:
            raise UserError(f'{path} is not a COCO caption file: it has no "annotations" list.')


def _join_paths(files: Sequence[InputFile]) -> str:
    return ", ".join(str(file.path) for file in files)
