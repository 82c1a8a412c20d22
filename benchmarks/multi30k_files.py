"""Reads Multi30k's raw English and German files, as examples/multi30k.py downloads them."""

from pathlib import Path
from typing import NamedTuple

import keras_align as ka


class TestSet(NamedTuple):
    sources: list[str]
    references: list[list[str]]


def read_pairs(directory: Path, split: str) -> list[tuple[str, str]]:
    return list(ka.data.ParallelText(directory / f"{split}.en.gz", directory / f"{split}.de.gz"))


def read_test_set(directory: Path) -> TestSet:
    """Returns the 1,000 sources of test_2016_flickr and their references."""
    pairs = read_pairs(directory, "test_2016_flickr")
    return TestSet([source for source, _ in pairs], [[target] for _, target in pairs])
