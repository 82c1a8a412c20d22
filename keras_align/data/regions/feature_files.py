"""Bottom-up-attention feature files (Anderson et al., 2018): one image per line, with base64 arrays."""

import base64
import codecs
import hashlib
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from keras_align.data.regions.region_file import MAX_COORDINATE, RegionFile, Regions, rank_regions
from keras_align.errors import UserError
from keras_align.types import FilePath

_MAX_LINE_BYTES = 64 * 2**20
_MAX_TITLE_BYTES = 1000
_MAX_REPORTED_LINES = 5
_DEFAULT_CLASS_NAME = "object"
_REQUIRED_COLUMNS = ("image_id", "image_w", "image_h", "num_boxes", "boxes", "features")
_LXMERT_COLUMNS = ("image_id", "image_h", "image_w", "objects_id", "objects_conf", "attrs_id", "attrs_conf",
                   "num_boxes", "boxes", "features")  # fmt: skip


class _LineLocation(NamedTuple):
    path: FilePath
    number: int
    offset: int
    length: int
    digest: bytes
    header: tuple[str, ...]  # empty if the file has none


class _LineSummary(NamedTuple):
    line: _LineLocation
    image_id: str
    region_count: int
    feature_width: int  # 0 without regions


class FeatureRegions(RegionFile):
    """Regions from feature files, which are scanned once and then read one line at a time.

    Attributes:
        skipped_lines: For each damaged line, its location and the cause. Its image has no regions.
    """

    def __init__(self, paths: Sequence[FilePath]) -> None:
        super().__init__(paths[0] if len(paths) == 1 else ", ".join(map(str, paths)))
        self.skipped_lines: list[str] = []
        self._class_names: set[str] = set()
        images: dict[str, _LineSummary] = {}
        for summary in (summary for path in paths for summary in self._scan_file(path)):
            line = summary.line
            if summary.image_id not in images:
                images[summary.image_id] = summary
                self._add_entry(line, summary.image_id)
            elif (first := images[summary.image_id].line).digest != line.digest:
                locations = f"{first.path}, line {first.number} and {line.path}, line {line.number}"
                raise UserError(f"{locations} differ for image {summary.image_id}.")
        self.class_names = sorted(self._class_names, key=lambda name: (len(name), name))
        self._digest = hashlib.sha256(b"".join(image.line.digest for image in images.values())).hexdigest()
        self._warn_about_truncation(image.region_count for image in images.values())
        if self.skipped_lines:
            examples = "; ".join(self.skipped_lines[:_MAX_REPORTED_LINES])
            warnings.warn(f"Skipped {len(self.skipped_lines):,} damaged feature lines: {examples}.", stacklevel=3)

    def digest(self) -> str:
        return self._digest

    def _scan_file(self, path: FilePath) -> list[_LineSummary]:
        """Returns the valid lines of one file, and adds the others to `skipped_lines`."""
        summaries = []
        errors = []
        for line, text in _read_data_lines(path):
            try:
                row = _split_row(line, text)
                regions, count, width = _parse_row(row, decode_features=False)
                summaries.append(_LineSummary(line, _parse_image_id(row), count, width))
                self._class_names.update(regions.names)
            except UserError as error:
                errors.append(f"{path}, line {line.number}: {error}")
        # Take the most common width, as the first line may be the damaged one.
        widths = Counter(summary.feature_width for summary in summaries if summary.region_count)
        width = max(widths, key=lambda width: (widths[width], width), default=0)
        for summary in summaries:
            if summary.feature_width not in (0, width):
                errors.append(f"{path}, line {summary.line.number}: features are not {summary.region_count} × {width}")
        summaries = [summary for summary in summaries if summary.feature_width in (0, width)]
        if not width or len(errors) > len(summaries):
            expected = f"COCO JSON, or tab-separated lines of {', '.join(_REQUIRED_COLUMNS)}"
            raise UserError(f"{errors[0] if errors else f'{path} holds no regions'}. Expected {expected}.")
        if self.feature_width not in (None, width):
            raise UserError(f"{path} has features of width {width}, but the previous file has {self.feature_width}.")
        self.feature_width = width
        self.skipped_lines += errors
        return summaries

    def _load_regions(self, entry: _LineLocation) -> Regions | None:
        with open(entry.path, "rb") as stream:
            stream.seek(entry.offset)
            text = _strip_line(stream.read(entry.length))
        if hashlib.sha256(text).digest() != entry.digest:
            raise UserError(f"{entry.path} has changed since it was opened.")
        try:
            regions, count, _ = _parse_row(_split_row(entry, text), decode_features=True)
        except UserError as error:  # damage within the features, which the scan does not decode
            if (message := f"{entry.path}, line {entry.number}: {error}") not in self.skipped_lines:
                self.skipped_lines.append(message)
                warnings.warn(f"Skipped a damaged feature line: {message}.", stacklevel=3)
            return None
        return regions if count else replace(regions, features=np.zeros((0, self.feature_width or 0), np.float32))


def _read_data_lines(path: FilePath) -> Iterator[tuple[_LineLocation, bytes]]:
    """Yields the lines of a file other than its title, its header and blank lines."""
    header: tuple[str, ...] = ()
    has_started = False
    with open(path, "rb", buffering=2**20) as stream:
        for number, raw_line in enumerate(iter(lambda: stream.readline(_MAX_LINE_BYTES + 1), b""), start=1):
            if len(raw_line) > _MAX_LINE_BYTES:
                raise UserError(f"{path}, line {number} is longer than {_MAX_LINE_BYTES >> 20} MiB.")
            text = _strip_line(raw_line)
            if b"\r" in text and not raw_line.endswith(b"\n") and number == 1:
                raise UserError(f"{path} ends its lines with CR only; save it with LF or CRLF line endings.")
            is_short = len(text) <= _MAX_TITLE_BYTES
            cells = text.decode(errors="replace").lower().replace("img_", "image_").split("\t") if is_short else []
            names = tuple(cell.strip(' "') for cell in cells)
            if set(names).issuperset(_REQUIRED_COLUMNS):
                header = names
            elif text and (has_started or len(names) != 1):
                has_started = True
                offset = stream.tell() - len(raw_line)
                yield _LineLocation(path, number, offset, len(raw_line), hashlib.sha256(text).digest(), header), text


def _strip_line(line: bytes) -> bytes:
    return line.removeprefix(codecs.BOM_UTF8).rstrip()


def _split_row(line: _LineLocation, text: bytes) -> dict[str, bytes]:
    # Python 3 ports of the original script write b'...' around each array.
    cells = [cell.strip(b' "').removeprefix(b"b'").removesuffix(b"'") for cell in text.split(b"\t")]
    # Without a header, the cell count identifies the layout. A line with no boxes lacks its last two cells.
    columns = line.header or (_LXMERT_COLUMNS if len(cells) in (8, 10) else _REQUIRED_COLUMNS)
    if len(cells) > len(columns):
        raise UserError(f"it has {len(cells)} cells, not {len(columns)}")
    return dict.fromkeys(columns, b"") | dict(zip(columns, cells, strict=False))


def _parse_image_id(row: dict[str, bytes]) -> str:
    image_id = row["image_id"].decode(errors="replace").removesuffix(".0")
    if not image_id or "\ufffd" in image_id:
        raise UserError("image_id is missing or is not UTF-8")
    return image_id


def _parse_row(row: dict[str, bytes], decode_features: bool) -> tuple[Regions, int, int]:
    """Returns the regions, their count before truncation to `MAX_REGIONS`, and the feature width."""
    image_width, image_height, count = (_parse_integer(row, name) for name in ("image_w", "image_h", "num_boxes"))
    if not (image_width and image_height):
        raise UserError(f"the image size is {image_width}×{image_height}")
    boxes = _decode_array(row, "boxes", "<f4", 4 * count).reshape(count, 4)
    if np.abs(boxes).max(initial=0) > MAX_COORDINATE or (boxes[:, 2:] < boxes[:, :2]).any():
        raise UserError("a box is out of range or has a negative size; expected x0, y0, x1, y1 in pixels")
    names = [_DEFAULT_CLASS_NAME] * count
    if "objects_id" in row:
        names = [str(number) for number in _decode_array(row, "objects_id", "<i8", count)]
    confidences = np.ones(count, np.float32)
    if "objects_conf" in row:
        confidences = _decode_array(row, "objects_conf", "<f4", count)

    # The features are nearly all of the file, so the scan checks only their length.
    byte_count = len(row["features"].rstrip(b"=")) * 3 // 4
    width = max(1, byte_count // (4 * count)) if count else 0
    if byte_count != 4 * count * width:
        raise UserError(f"features has {byte_count:,} bytes, which is not {count} float32 vectors")
    order = rank_regions(boxes, confidences)
    features = None
    if decode_features:
        features = _decode_array(row, "features", "<f4", count * width).reshape(count, width)[order]
    names = [names[index] for index in order]
    return Regions(boxes[order], names, confidences[order], features, (image_width, image_height)), count, width


def _parse_integer(row: dict[str, bytes], name: str) -> int:
    digits = row[name].removesuffix(b".0")
    if not (digits.isdigit() and len(digits) < 10 and int(digits) <= MAX_COORDINATE):
        raise UserError(f"{name} must be an integer from 0 to {MAX_COORDINATE:,}. Received: {row[name][:20]!r}")
    return int(digits)


def _decode_array(row: dict[str, bytes], name: str, dtype: str, size: int) -> np.ndarray:
    try:
        array = np.frombuffer(base64.b64decode(row[name], validate=True), dtype)
    except ValueError:
        raise UserError(f"{name} is not base64-encoded {np.dtype(dtype).name}") from None
    if array.size != size:
        raise UserError(f"{name} has {array.size} {array.dtype.name} values, not {size}")
    if not np.isfinite(array).all():
        raise UserError(f"{name} contains NaN or infinity")
    return array
