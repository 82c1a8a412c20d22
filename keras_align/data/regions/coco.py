"""COCO instances and detection-results JSON."""

import hashlib
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from keras_align.data.json_files import format_id, get_id_and_string, parse_coco_images, read_json
from keras_align.data.regions.coco_categories import COCO_CATEGORIES
from keras_align.data.regions.instance_masks import validate_segmentation
from keras_align.data.regions.region_file import MAX_COORDINATE, MAX_REGIONS, RegionFile, Regions, rank_regions
from keras_align.errors import UserError
from keras_align.types import FilePath


class _Record(NamedTuple):
    number: int
    box: tuple[float, float, float, float]
    category_id: str
    name: str | None
    confidence: float
    is_crowd: bool
    segmentation: Any


@dataclass
class _Image:
    path: FilePath  # of the JSON file
    size: tuple[int, int] | None = None
    records: list[_Record] = field(default_factory=list)


class CocoRegions(RegionFile):
    """Regions from JSON files, which are held in memory."""

    def __init__(self, paths: Sequence[FilePath]) -> None:
        super().__init__(paths[0] if len(paths) == 1 else ", ".join(map(str, paths)))
        self._digest = ""
        self._declared_names: set[str] = set()
        images: dict[str, _Image] = {}
        for path in paths:
            file_images = self._read_file(path)
            if image_key := min(images.keys() & file_images.keys(), default=None):
                raise UserError(f"Image {image_key} is in both {images[image_key].path} and {path}.")
            images |= file_images
        records = [record for image in images.values() for record in image.records]
        unnamed_ids = {record.category_id for record in records if not record.name}
        self._coco_names = {} if self._declared_names else _select_coco_names(unnamed_ids)
        self.class_names = sorted({*self._declared_names, *map(self._get_class_name, records)})
        images_over_limit = (image for image in images.values() if len(image.records) > MAX_REGIONS)
        self._warn_about_truncation(len(self._drop_crowds(image.records)) for image in images_over_limit)

    def digest(self) -> str:
        return self._digest

    def _read_file(self, path: FilePath) -> dict[str, _Image]:
        with open(path, "rb") as stream:
            self._digest += hashlib.file_digest(stream, "sha256").hexdigest()
        content = read_json(path)
        content = content if isinstance(content, dict) else {"annotations": content}
        if not isinstance(content.get("annotations"), list):
            raise UserError(f'{path} is neither COCO instances, with "annotations", nor a list of detections.')
        images = self._add_images(path, content["images"]) if isinstance(content.get("images"), list) else {}
        has_image_list = bool(images)
        categories = _parse_categories(path, content.get("categories", []))
        self._declared_names.update(categories.values())
        for number, entry in enumerate(content["annotations"], start=1):
            try:
                image_key, record = _parse_record(number, entry, categories)
                if has_image_list and image_key not in images:
                    raise UserError(f'its image, {image_key}, is not among the "images"')
            except UserError as error:
                raise UserError(f"{path}, record {number}: {error}. Received: {entry!r:.160}") from None
            if image_key not in images:
                images[image_key] = _Image(path)
                self._add_entry(images[image_key], image_key)
            images[image_key].records.append(record)
        corners = np.array([record.box for image in images.values() for record in image.records])
        if corners.max(initial=0) < 1.5 and (corners % 1).any():
            raise UserError(f'{path}: every "bbox" lies between 0 and 1; expected x, y, width and height in pixels.')
        return images

    def _add_images(self, path: FilePath, entries: list[Any]) -> dict[str, _Image]:
        images = {}
        for image_key, entry in parse_coco_images(path, entries).items():
            size = (entry.get("width"), entry.get("height"))
            if not all(value is None or _is_number(value, 0, MAX_COORDINATE) for value in size):
                raise UserError(f"{path}: image {image_key} has an invalid width or height. Received: {size!r:.80}")
            has_size = all(value is not None and value >= 1 for value in size)
            images[image_key] = _Image(path, (round(entry["width"]), round(entry["height"])) if has_size else None)
            self._index.add(images[image_key], entry["file_name"], image_key)
        return images

    def _get_class_name(self, record: _Record) -> str:
        return record.name or self._coco_names.get(record.category_id, record.category_id)

    def _drop_crowds(self, records: list[_Record]) -> list[_Record]:
        # A crowd's box spans many objects, unlike any detection. Keep it only if its class has no other instance.
        classes = {self._get_class_name(record) for record in records if not record.is_crowd}
        return [record for record in records if not (record.is_crowd and self._get_class_name(record) in classes)]

    def _load_regions(self, entry: _Image) -> Regions:
        records = self._drop_crowds(entry.records)
        boxes = np.array([record.box for record in records], np.float32).reshape(-1, 4)
        confidences = np.array([record.confidence for record in records], np.float32)
        order = rank_regions(boxes, confidences)
        records = [records[index] for index in order]
        return Regions(
            boxes=boxes[order],
            names=[self._get_class_name(record) for record in records],
            confidences=confidences[order],
            image_size=entry.size,
            segmentations=[(f"{entry.path}, record {record.number}", record.segmentation) for record in records],
            category_ids=[record.category_id for record in records],
        )


def _select_coco_names(category_ids: set[str]) -> dict[str, str]:
    """Returns COCO's names by id if `category_ids` can only be its numbering, 1 to 90 with gaps; otherwise nothing."""
    is_in_range = category_ids <= set(map(str, range(1, max(COCO_CATEGORIES) + 1)))
    # Without an id above 80, the ids also fit a contiguous numbering of the 80 classes, which has other names.
    if not is_in_range or max(map(int, category_ids), default=0) <= len(COCO_CATEGORIES):
        return {}
    return {str(number): name for number, name in COCO_CATEGORIES.items()}


def _is_number(value: Any, minimum: float, maximum: float) -> bool:
    return type(value) in (int, float) and minimum <= value <= maximum


def _normalize_class_name(name: str) -> str:
    return " ".join(unicodedata.normalize("NFC", name).split())


def _parse_categories(path: FilePath, entries: Any) -> dict[str, str]:
    entries = entries if isinstance(entries, list) else [entries]
    pairs = (get_id_and_string(entry, "id", "name", f'{path}, "categories"') for entry in entries)
    return {category_id: _normalize_class_name(name) for category_id, name in pairs}


def _parse_record(number: int, entry: Any, categories: dict[str, str]) -> tuple[str, _Record]:
    """Returns the image id, as a string, and the record of one annotation or detection."""
    match entry:
        case {"image_id": image_id, "bbox": [x, y, width, height] as box} if format_id(image_id):
            if not all(_is_number(value, -MAX_COORDINATE, MAX_COORDINATE) for value in box):
                raise UserError(f'"bbox" must be four finite numbers, up to {MAX_COORDINATE:,}')
            if min(width, height) < 0:
                raise UserError('"bbox" has a negative width or height')
        case _:
            raise UserError('expected an "image_id" and a "bbox" of x, y, width and height')
    category_id = format_id(entry.get("category_id"))
    name = _normalize_class_name(entry["category_name"]) if isinstance(entry.get("category_name"), str) else None
    if not (name or category_id):
        raise UserError('expected a "category_id" or a "category_name"')
    if not _is_number(score := entry.get("score", 1), 0, 1):
        raise UserError('"score" must be a number from 0 to 1')
    if segmentation := entry.get("segmentation"):
        validate_segmentation(segmentation)
    corners = (x, y, x + width, y + height)
    is_crowd = entry.get("iscrowd") in (1, "1")
    name = name or categories.get(category_id)
    return format_id(image_id), _Record(number, corners, category_id, name, score, is_crowd, segmentation)
