"""Matching image names regardless of letter case, Unicode normalization and path separator."""

import os
import re
import unicodedata
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Generic, TypeVar

from keras_align.errors import UserError
from keras_align.types import FilePath

IMAGE_SUFFIX = r"\.(?i:jpe?g|jfif|png|webp|gif|bmp|tiff?|avif|heic|ppm|pgm)"
_COCO_STEM = re.compile(r"(?:coco_[a-z]+[0-9]{4}_)?([0-9]{12})")
Value = TypeVar("Value")


class ImageIndex(Generic[Value]):
    """Maps the image names and ids of the file `source` to values."""

    def __init__(self, source: FilePath) -> None:
        self.source = source
        self._by_stem: dict[str, list[tuple[list[str], Value]]] = {}
        self._by_id: dict[str, Value] = {}
        self._unnamed_by_id: dict[str, Value] = {}

    def add(self, value: Value, name: str = "", image_id: int | str | None = None) -> None:
        if parts := split_path(name):
            self._by_stem.setdefault(_get_stem(parts[-1]), []).append((parts, value))
            if image_id is None and (coco_match := _COCO_STEM.fullmatch(_get_stem(parts[-1]))):
                image_id = coco_match[1]
        else:
            self._unnamed_by_id[_normalize_id(image_id)] = value
        if image_id is not None:
            self._by_id[_normalize_id(image_id)] = value

    def find(self, name: str, image_id: int | str | None = None) -> Value | None:
        parts = split_path(name) or [""]
        stem = _get_stem(parts[-1])
        candidates = [(_score_path_match(parts, path), path, value) for path, value in self._by_stem.get(stem, ())]
        best_score = max((score for score, _, _ in candidates), default=())
        best_matches = [(path, value) for score, path, value in candidates if score and score == best_score]
        if len(best_matches) > 1:
            names = format_truncated_list(["/".join(path) for path, _ in best_matches])
            raise UserError(f"{name!r} could be any of {names} in {self.source}; add its directory and suffix.")
        if best_matches:
            return best_matches[0][1]
        if image_id is not None and _normalize_id(image_id) in self._by_id:
            return self._by_id[_normalize_id(image_id)]
        if coco_match := _COCO_STEM.fullmatch(stem):
            return self._by_id.get(_normalize_id(coco_match[1]))
        # "7.jpg" is not image 7 if it has another id, or if image 7 has another name.
        return self._unnamed_by_id.get(_normalize_id(stem)) if image_id is None else None


class ImageDirectory:
    """Resolves image names through directory listings, so that no name can escape the directory."""

    def __init__(self, path: FilePath) -> None:
        self.path = Path(path)
        if not self.path.is_dir():
            raise UserError(f"The images directory {path} does not exist or is not a directory.")
        self._root_parts = split_path(os.path.abspath(path))
        self._list_directory = cache(_list_directory)

    def find(self, name: str) -> Path | None:
        parts = split_path(name)
        is_absolute = re.match(r"\s*([A-Za-z]:)?[/\\]", name)
        if ".." in parts or (is_absolute and parts[: len(self._root_parts)] != self._root_parts):
            raise UserError(f"The image name {name!r} leads outside {self.path}; names must be relative to it.")
        if is_absolute:
            return self._resolve(parts[len(self._root_parts) :])
        # Names often start with the name of the directory itself.
        return self._resolve(parts) or (self._resolve(parts[1:]) if parts[:1] == self._root_parts[-1:] else None)

    def _resolve(self, parts: list[str]) -> Path | None:
        path = self.path
        for part in parts:
            entries = self._list_directory(path).get(_get_stem(part), {})
            matches = [entry for entry in entries if entries[entry] == part]
            matches = matches or [entry for entry in entries if entries[entry].casefold() == part.casefold()]
            matches = matches or [entry for entry in entries if _get_stem(part) == part.casefold()]
            if len(matches) > 1:
                raise UserError(f"{part!r} could be any of {format_truncated_list(matches)} in {path}.")
            if not matches:
                return None
            path /= matches[0]
        return path if path.is_file() else None


def _list_directory(path: Path) -> dict[str, dict[str, str]]:
    listing: dict[str, dict[str, str]] = {}  # by stem, then by name on disk: the name as UTF-8, in every locale
    for entry in sorted(os.listdir(path)) if path.is_dir() else ():
        name = unicodedata.normalize("NFC", os.fsencode(entry).decode(errors="surrogateescape"))
        listing.setdefault(_get_stem(name), {})[entry] = name
    return listing


def split_path(name: str) -> list[str]:
    return [part for part in re.split(r"[/\\]", unicodedata.normalize("NFC", name.strip())) if part not in ("", ".")]


def format_truncated_list(names: Sequence[str], max_count: int = 5) -> str:
    suffix = f" and {len(names) - max_count:,} more" if len(names) > max_count else ""
    return ", ".join(f"{name!r:.200}" for name in names[:max_count]) + suffix


def _get_stem(file_name: str) -> str:
    return re.sub(f"{IMAGE_SUFFIX}$", "", file_name).casefold()


def _normalize_id(image_id: int | str | None) -> str:
    text = str(image_id).strip()
    return (text.lstrip("0") or "0") if text.isdigit() else text


def _score_path_match(query: list[str], candidate: list[str]) -> tuple[int, ...]:
    """Returns a sort key for two paths with the same stem, which is empty if their directories differ."""
    directories = [pair for pair in zip(query[-2::-1], candidate[-2::-1], strict=False) if ".." not in pair]
    if any(first.casefold() != second.casefold() for first, second in directories):
        return ()
    same_suffix = query[-1].casefold() == candidate[-1].casefold()
    same_case = all(first == second for first, second in [(query[-1], candidate[-1]), *directories])
    return len(directories), same_suffix, same_case, len(query) == len(candidate)
