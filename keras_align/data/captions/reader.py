"""Captioned images, divided into training, validation and test splits."""

import hashlib
import re
import unicodedata
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from keras_align.data.captions.formats import CaptionEntry, read_entries
from keras_align.data.image_names import IMAGE_SUFFIX, ImageDirectory, ImageIndex, format_truncated_list, split_path
from keras_align.data.json_files import require_text
from keras_align.errors import UserError
from keras_align.runtime.lines import read_lines
from keras_align.types import FilePath

_VALIDATION_FRACTION = 0.1
_MAX_VALIDATION_IMAGES = 1000
_SPLIT_ALIASES = dict.fromkeys(["train", "training", "trainval", "restval"], "train")
_SPLIT_ALIASES |= dict.fromkeys(["val", "valid", "validation", "dev"], "validation")
_SPLIT_ALIASES |= dict.fromkeys(["test", "testing"], "test")
_FLICKR8K_MISSING_IMAGE = "2258277193_586949ec62.jpg.1"


@dataclass
class CaptionedImage:
    """An image's `name` and `id` as written in the captions file, its `path` on disk, and its `captions`."""

    name: str
    path: Path
    captions: list[str]
    id: int | str | None = None


class CaptionSplits(NamedTuple):
    """The images of each split."""

    train: list[CaptionedImage]
    validation: list[CaptionedImage]
    test: list[CaptionedImage]


def read_captions(
    captions_file: FilePath,
    images_folder: FilePath,
    splits: Sequence[FilePath] = (),
    seed: int = 0,
    image_column: str | int | None = None,
    caption_column: str | int | None = None,
) -> CaptionSplits:
    """Reads a captions file and locates its images.

    Args:
        captions_file: COCO or Karpathy JSON, a Flickr token file, or a CSV, TSV or JSON Lines table.
        images_folder: The directory that the image names are relative to.
        splits: Lists of image names, which override the splits in `captions_file`. Their order is train, validation,
            test, unless a list's file name states its split.
        seed: Selects the 10% of the training images (at most 1,000) to hold out if there is no validation split.
        image_column: A table's column of image names, as a header name or a 1-based number. Inferred by default.
        caption_column: A table's column of captions, likewise.

    Returns:
        The `CaptionedImage`s of each split.
    """
    directory = ImageDirectory(images_folder)
    entries = _merge_entries(read_entries(captions_file, image_column, caption_column), captions_file)
    _apply_split_lists(entries, splits, captions_file)
    train, validation, test = _locate_images([entry for entry in entries if entry.split], directory)
    if not train:
        raise UserError(f"{captions_file} has no image to train on.")
    if not validation and len(train) > 1:
        count = min(max(1, round(_VALIDATION_FRACTION * len(train))), _MAX_VALIDATION_IMAGES)
        # Sorting by a hash makes the selection independent of the row order.
        shuffled = sorted(train, key=lambda image: hashlib.sha256(f"{seed} {image.name}".encode()).digest())
        held_out_paths = {image.path for image in shuffled[:count]}
        validation = [image for image in train if image.path in held_out_paths]
        train = [image for image in train if image.path not in held_out_paths]
    return CaptionSplits(train, validation, test)


def _merge_entries(entries: Iterable[CaptionEntry], path: FilePath) -> list[CaptionEntry]:
    """Returns one entry per image name, with normalized captions and a canonical split name."""
    entries_by_name: dict[tuple[str, str], CaptionEntry] = {}
    for entry in entries:
        name = unicodedata.normalize("NFC", require_text(entry.name, str(path)).strip())
        if not (split := _SPLIT_ALIASES.get(entry.split.strip().casefold() or "train")):
            raise UserError(f"{path}: {name!r} is in the split {entry.split!r}; expected train, val, test or restval.")
        image = entries_by_name.setdefault(
            (entry.subdirectory, name), replace(entry, name=name, captions=[], split=split)
        )
        if image.split != split:
            raise UserError(f"{path}: {name!r} is in both the {image.split} and the {split} split.")
        for caption in entry.captions:
            words = unicodedata.normalize("NFC", require_text(caption, f"{path}, {name!r}")).replace("\0", " ").split()
            if words:
                image.captions.append(" ".join(words))
    uncaptioned_names = [image.name for image in entries_by_name.values() if not image.captions]
    if len(uncaptioned_names) == len(entries_by_name):
        raise UserError(f"{path} holds no captions.")
    if uncaptioned_names:
        names = format_truncated_list(uncaptioned_names)
        warnings.warn(f"{path}: skipped {names}, whose captions are blank.", stacklevel=3)
    return [image for image in entries_by_name.values() if image.captions]


def _apply_split_lists(entries: list[CaptionEntry], list_paths: Sequence[FilePath], captions_file: FilePath) -> None:
    """Overrides each entry's split. An entry that is in no split gets ""."""
    index: ImageIndex[CaptionEntry] = ImageIndex(captions_file)
    for entry in entries if list_paths else ():
        index.add(entry, entry.full_name, entry.id)
    unassigned_splits = (split for split in CaptionSplits._fields if split not in map(_parse_split_name, list_paths))
    listed_splits: dict[str, str] = {}
    for path in list_paths:
        if not (split := _parse_split_name(path) or next(unassigned_splits, None)):
            raise UserError(f"The split of {path} is ambiguous; put train, val or test in its file name.")
        for entry in _read_split_list(path, index):
            if (first_split := listed_splits.setdefault(entry.full_name, split)) != split:
                raise UserError(f"{entry.name!r} is in two splits: {first_split}, and {split} as {path} lists it.")
    replaced_splits = set(CaptionSplits._fields if "train" in listed_splits.values() else listed_splits.values())
    for entry in entries:
        entry.split = listed_splits.get(entry.full_name, "" if entry.split in replaced_splits else entry.split)


def _parse_split_name(path: FilePath) -> str | None:
    words = re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", Path(path).name)
    splits = {_SPLIT_ALIASES.get(word.lower()) for word in words} - {None}
    return splits.pop() if len(splits) == 1 else None


def _read_split_list(path: FilePath, index: ImageIndex[CaptionEntry]) -> list[CaptionEntry]:
    entries: list[CaptionEntry] = []
    unknown_names = []
    for name in filter(None, (line.strip().strip(',;"') for line in read_lines(path))):
        if entry := index.find(name, name):
            entries.append(entry)
        elif entries or re.search(f"{IMAGE_SUFFIX}|^[0-9_]+$", name):  # otherwise a title or a header
            unknown_names.append(name)
    if unknown_names:
        names = format_truncated_list(unknown_names)
        raise UserError(f"{path} lists images with no caption in {index.source}: {names}.")
    if not entries:
        raise UserError(f"{path} lists no image of {index.source}; expected one file name per line.")
    return entries


def _locate_images(entries: list[CaptionEntry], directory: ImageDirectory) -> list[list[CaptionedImage]]:
    images_by_path: dict[Path, tuple[CaptionEntry, CaptionedImage]] = {}
    missing_names = []
    for entry in entries:
        if path := directory.find(entry.full_name) or directory.find(entry.name):
            # Names that resolve to the same file are one image.
            first, image = images_by_path.setdefault(path, (entry, CaptionedImage(entry.name, path, [], entry.id)))
            if first.split != entry.split:
                raise UserError(f"{path} is in both the {first.split} and the {entry.split} split.")
            if split_path(first.subdirectory) != split_path(entry.subdirectory):
                raise UserError(f"{first.full_name!r} and {entry.full_name!r} both resolve to {path}.")
            image.captions += entry.captions
        elif entry.name == _FLICKR8K_MISSING_IMAGE:
            warnings.warn(f"Skipped {entry.name}, which Flickr8k captions but does not contain.", stacklevel=3)
        else:
            missing_names.append(entry.full_name)
    if missing_names:
        counts = f"{len(missing_names):,} of {len(entries):,} images"
        raise UserError(f"{counts} are missing from {directory.path}: {format_truncated_list(missing_names)}.")
    return [
        [image for entry, image in images_by_path.values() if entry.split == split] for split in CaptionSplits._fields
    ]
