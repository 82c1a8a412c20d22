"""The interface that every regions format implements."""

import abc
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from keras_align.data.image_names import ImageIndex
from keras_align.data.regions.instance_masks import compute_box_coverage, compute_mask_coverage
from keras_align.errors import UserError
from keras_align.types import FilePath

MAX_REGIONS = 100
MAX_COORDINATE = 1_000_000


@dataclass(frozen=True)
class Regions:
    """The N regions of one image, sorted by decreasing confidence and then area.

    Attributes:
        boxes: float32 (N, 4), as x0, y0, x1, y1 in pixels.
        names: The class name of each region.
        confidences: float32 (N,).
        features: float32 (N, C), if the file has features.
        image_size: The image's width and height, if the file states them.
        segmentations: For each region, its location in the file and its COCO segmentation or `None`.
        category_ids: Each region's COCO `category_id` as a string, if the file is JSON.
    """

    boxes: np.ndarray
    names: list[str]
    confidences: np.ndarray
    features: np.ndarray | None = None
    image_size: tuple[int, int] | None = None
    segmentations: Sequence[tuple[str, Any]] = ()
    category_ids: Sequence[str] = ()

    def __len__(self) -> int:
        return len(self.boxes)

    def masks(self, image_size: tuple[int, int], side: int) -> np.ndarray:
        """Rasterizes each region's segmentation, or its box if it has none.

        Args:
            image_size: The width and height that the coordinates refer to, unless the file states them.
            side: The height and width of the output grid.

        Returns:
            float32 (N, side, side): the fraction of each grid cell that the region covers.
        """
        size = self.image_size or image_size
        masks = np.zeros((len(self), side, side), np.float32)
        for mask, (location, segmentation) in zip(masks, self.segmentations, strict=False):
            try:
                mask[:] = compute_mask_coverage(segmentation, size, side) if segmentation else 0
            except UserError as error:
                raise UserError(f"{location}: {error}.") from None
        for mask, box in zip(masks, self.boxes, strict=True):
            if not mask.any():
                mask[:] = compute_box_coverage(box, size, side)
        return masks


def rank_regions(boxes: np.ndarray, confidences: np.ndarray) -> np.ndarray:
    """Returns the indices of the first `MAX_REGIONS` regions, by decreasing confidence and then area."""
    areas = np.prod(boxes[:, 2:] - boxes[:, :2], axis=1)
    return np.lexsort((-areas, -confidences))[:MAX_REGIONS]


class RegionFile(abc.ABC):
    """The regions of many images, indexed by file name, by id, and by the digits of a COCO file name.

    Args:
        path: The file that holds the regions, or the comma-separated names of several.

    Attributes:
        class_names: Every class name in the files.
        feature_width: The size C of a region's feature vector, or `None` without features.
        has_bare_ids: Whether an image is listed by a number only.
    """

    class_names: list[str]
    feature_width: int | None = None
    has_bare_ids: bool = False

    def __init__(self, path: FilePath) -> None:
        self.path = path
        self._index: ImageIndex[Any] = ImageIndex(self.path)

    @abc.abstractmethod
    def digest(self) -> str:
        """Returns a hash of the content at the time it was read."""

    @abc.abstractmethod
    def _load_regions(self, entry: Any) -> Regions | None:
        """Returns the regions of one index entry, or `None` if it is damaged."""

    def covers(self, name: str, id: int | str | None = None) -> bool:
        """Returns whether the image with the path `name`, or the COCO `id`, is listed, even with zero regions."""
        return self._index.find(name, id) is not None

    def needs_id(self, name: str, id: int | str | None) -> bool:
        """Returns whether looking up `name` without `id` gives a different result."""
        return self._index.find(name, id) is not self._index.find(name)

    def of(self, name: str, id: int | str | None = None) -> Regions:
        """Looks up one image.

        Args:
            name: The image's file name or path.
            id: The image's id in the captions file, which is used if `name` is not listed.

        Returns:
            The image's regions, which are empty if it is not listed.
        """
        entry = self._index.find(name, id)
        if entry is not None and (regions := self._load_regions(entry)) is not None:
            return regions
        features = None if self.feature_width is None else np.zeros((0, self.feature_width), np.float32)
        return Regions(np.zeros((0, 4), np.float32), [], np.zeros(0, np.float32), features)

    def _add_entry(self, entry: Any, image_key: str) -> None:
        """Indexes an image whose only `image_key` is either a number or a file name."""
        self._index.add(entry, image_id=image_key)
        if image_key.isdigit():
            self.has_bare_ids = True
        else:
            self._index.add(entry, name=image_key)

    def _warn_about_truncation(self, region_counts: Iterable[int]) -> None:
        if excess_counts := [count - MAX_REGIONS for count in region_counts if count > MAX_REGIONS]:
            warnings.warn(
                f"{self.path}: skipped {sum(excess_counts):,} regions of {len(excess_counts):,} images that have "
                f"more than {MAX_REGIONS}. Each image keeps its {MAX_REGIONS} most confident regions.",
                stacklevel=4,
            )
