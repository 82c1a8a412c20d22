"""Opening regions files of any supported format."""

import os
from collections.abc import Sequence

from keras_align.data.json_files import starts_with_json
from keras_align.data.regions.coco import CocoRegions
from keras_align.data.regions.feature_files import FeatureRegions
from keras_align.data.regions.region_file import RegionFile
from keras_align.errors import UserError
from keras_align.runtime.lines import read_lines
from keras_align.types import FilePath


def read_regions(path: FilePath | Sequence[FilePath]) -> RegionFile:
    """Opens COCO instances JSON, COCO detection-results JSON, or bottom-up-attention TSV files.

    Args:
        path: One file, or several that describe different images and are either all JSON or all TSV.

    Returns:
        A `RegionFile` over all of the files.
    """
    paths = [path] if isinstance(path, str | os.PathLike) else list(path)
    is_json = set(map(_is_json, paths))
    if len(is_json) != 1:
        raise UserError(f"`path` must be only JSON files or only feature files. Received: path={list(map(str, paths))}")
    return CocoRegions(paths) if is_json.pop() else FeatureRegions(paths)


def _is_json(path: FilePath) -> bool:
    if not os.path.isfile(path):
        raise UserError(f"The regions file {path} does not exist or is not a regular file.")
    is_json = starts_with_json(read_lines(path))
    if not is_json and os.fspath(path).lower().endswith(".gz"):
        raise UserError(f"Decompress {path} first: a feature file needs random access.")
    return is_json
