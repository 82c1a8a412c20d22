"""Converting an image's regions into the input arrays of a region captioner."""

from collections.abc import Collection, Mapping
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from keras_align.data.regions.coco_categories import COCO_CATEGORIES
from keras_align.data.regions.region_file import RegionFile, Regions
from keras_align.errors import UserError
from keras_align.runtime.images import read_image_size
from keras_align.runtime.metadata import Metadata
from keras_align.types import Arrays


class RegionInputs:
    """A callable from an image's path to the region inputs of a captioner.

    Args:
        file: The result of `read_regions`.
        inputs: The names of the model's inputs, as in `Captioner.inputs`.
        metadata: The model's metadata, as in `Captioner.metadata`.

    Call arguments:
        path: The image file.
        image_id: The image's id in the captions file, if it has one.

    Returns:
        `boxes` (N, 4), `image_size` (2,), `classes` (N,), `confidences` (N,) and the scalar `region_count`; and, if
        they are in `inputs`, `region_features` (N, C) and `masks` (N, side, side).
    """

    def __init__(self, file: RegionFile, inputs: Collection[str], metadata: Mapping[str, Any]) -> None:
        if not {"boxes", "region_features"} & set(inputs):
            raise UserError(f"This model reads no regions, so omit {file.path}.")
        self.file = file
        self.inputs = inputs
        self.metadata = Metadata.from_dict(metadata)
        if self.metadata.feature_width not in (None, file.feature_width):
            actual = "none" if file.feature_width is None else f"features of width {file.feature_width}"
            raise UserError(
                f"This model reads region features of width {self.metadata.feature_width}, but {file.path} holds "
                f"{actual}."
            )
        class_names = self.metadata.class_names or []
        self.class_ids = {name.casefold(): class_id for class_id, name in enumerate(class_names, start=1)}
        if any(name.isdigit() for name in class_names):
            # The model was trained on unnamed ids, some of which may have been given COCO's names.
            for category_id, name in COCO_CATEGORIES.items():
                if name in self.class_ids:
                    self.class_ids.setdefault(str(category_id), self.class_ids[name])
        elif class_names and file.feature_width is None and "".join(file.class_names).isdigit():
            raise UserError(
                f"This model's classes have names, such as {class_names[0]!r}, but the category ids of {file.path} "
                "have none, and may be numbered from 0 to 79 rather than as in COCO. "
                'Add "category_name" to its records, or "categories" to the file.'
            )

    def __call__(self, path: Path, image_id: int | str | None = None) -> Arrays:
        if image_id is None and self.file.has_bare_ids and self.metadata.ids_differ_from_file_names:
            raise UserError(
                f"{self.file.path} lists images by number, but in this model's training data the file names did not "
                "match the numbers. Write each image's file name as its image_id."
            )
        regions = self.file.of(str(path), image_id)
        size = regions.image_size or read_image_size(path)
        if not len(regions):  # attention needs one unmasked position, so use the whole image with an unknown class
            features = np.zeros((1, self.file.feature_width or 0), np.float32)
            regions = Regions(np.array([[0, 0, *size]], np.float32), [""], np.ones(1, np.float32), features)
        # The id matches if the model was trained on unnamed ids.
        classes = [
            self.class_ids.get(name.casefold()) or self.class_ids.get(category_id, 0)
            for name, category_id in zip_longest(regions.names, regions.category_ids)
        ]
        arrays = {
            "boxes": regions.boxes,
            "image_size": np.array(size, np.float32),
            "classes": np.array(classes, np.int32),
            "confidences": regions.confidences,
            "region_count": np.array(len(regions), np.int32),
        }
        if "region_features" in self.inputs:
            arrays["region_features"] = np.asarray(regions.features)
        if "masks" in self.inputs:
            if self.metadata.mask_side is None:
                raise UserError("`metadata` must have a `mask_side`, since `inputs` includes `masks`.")
            arrays["masks"] = regions.masks(size, self.metadata.mask_side)
        return arrays
