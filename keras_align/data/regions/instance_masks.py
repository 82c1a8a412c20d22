"""Rasterizing COCO segmentations and boxes into the fraction of each grid cell that they cover."""

import re
from typing import Any

import numpy as np
from pycocotools import mask as coco_mask

from keras_align.errors import UserError
from keras_align.runtime.images import MAX_PIXELS

_MAX_CANVAS_SIDE = 1024  # the polygons of larger images are scaled down
_MAX_PERIMETER = 1_000_000  # in canvas pixels; pycocotools' memory use is proportional to it
_COMPRESSED_RLE = re.compile("(?:[P-o]{0,6}[0-O])++")


def validate_segmentation(segmentation: Any) -> None:
    """Validates the structure only. The values are validated when the mask is rasterized."""
    match segmentation:
        case {"size": [int(height), int(width)], "counts": str() | list()}:
            if min(height, width) < 1 or height * width > MAX_PIXELS:
                raise UserError(f"the mask is {width}×{height}, but must have 1 to {MAX_PIXELS:,} pixels")
        case list() if all(isinstance(polygon, list) and len(polygon) % 2 == 0 for polygon in segmentation):
            pass
        case _:
            raise UserError('"segmentation" must be a list of polygons [x, y, x, y, ...] or a run-length encoding')


def compute_box_coverage(box: np.ndarray, image_size: tuple[int, int], side: int) -> np.ndarray:
    """Returns the (side, side) coverage of a box given as x0, y0, x1, y1."""
    row_overlaps = _compute_overlaps(box[1::2] / image_size[1], side)
    column_overlaps = _compute_overlaps(box[0::2] / image_size[0], side)
    return row_overlaps @ column_overlaps.T


def compute_mask_coverage(segmentation: Any, image_size: tuple[int, int], side: int) -> np.ndarray:
    """Returns the (side, side) coverage of polygons or of a run-length encoding."""
    is_rle = isinstance(segmentation, dict)
    mask = _decode_rle(segmentation) if is_rle else _rasterize_polygons(segmentation, image_size)
    row_overlaps = _compute_overlaps(np.linspace(0, 1, mask.shape[0] + 1), side)
    column_overlaps = _compute_overlaps(np.linspace(0, 1, mask.shape[1] + 1), side)
    return np.clip(row_overlaps @ mask @ column_overlaps.T, 0, 1)


def _compute_overlaps(edges: np.ndarray, side: int) -> np.ndarray:
    """Returns (side, intervals): the fraction of each cell between consecutive `edges`, which range from 0 to 1."""
    edges_in_cells = edges.astype(float) * side - np.arange(side)[:, None]
    return np.diff(np.clip(edges_in_cells, 0, 1)).astype(np.float32)


def _rasterize_polygons(polygons: list[list[Any]], image_size: tuple[int, int]) -> np.ndarray:
    canvas_size = np.minimum(image_size, _MAX_CANVAS_SIDE)
    outlines = []
    for polygon in polygons:
        if not all(isinstance(value, int | float) and abs(value) < 1e9 for value in polygon):
            raise UserError("polygon coordinates must be finite numbers")
        if len(polygon) >= 6:  # pycocotools interprets two points as a box
            points = np.reshape(polygon, (-1, 2)) * (canvas_size / image_size)
            outlines.append(np.clip(points, -canvas_size, 2 * canvas_size))
    if not outlines:
        return np.zeros((1, 1), np.uint8)
    perimeter = sum(np.abs(points - np.roll(points, 1, axis=0)).sum() for points in outlines)
    if perimeter > _MAX_PERIMETER:
        raise UserError("the polygons are too long to rasterize; use a run-length encoding")
    width, height = canvas_size.tolist()
    encodings = coco_mask.frPyObjects([points.ravel().tolist() for points in outlines], height, width)
    return _decode_rle(coco_mask.merge(encodings))


def _decode_rle(encoding: dict[str, Any]) -> np.ndarray:
    # pycocotools' decoder does not validate the runs, and returns uninitialized memory if they are too short.
    height, width = encoding["size"]
    runs = encoding["counts"]
    if not isinstance(runs, list):
        runs = _decompress_runs(runs.decode() if isinstance(runs, bytes) else runs)
    if not all(isinstance(run, int) and run >= 0 for run in runs) or sum(runs) != height * width:
        raise UserError(f"the run lengths do not add up to a mask of {width}×{height}")
    run_values = (np.arange(len(runs)) % 2).astype(np.uint8)
    return np.repeat(run_values, runs).reshape(width, height).T


def _decompress_runs(text: str) -> list[int]:
    """Decodes signed integers of 5 bits per character. From the fourth on, each is relative to the second previous."""
    if not _COMPRESSED_RLE.fullmatch(text):
        raise UserError('"counts" is not a COCO run-length string')
    runs: list[int] = []
    for characters in re.findall(b"[P-o]*[0-O]", text.encode()):
        digits = [(character - ord("0")) & 0b11111 for character in characters]
        value = sum(digit << (5 * index) for index, digit in enumerate(digits))
        if digits[-1] & 0b10000:  # the sign bit
            value -= 1 << (5 * len(digits))
        runs.append(value + (runs[-2] if len(runs) > 2 else 0))
    return runs
