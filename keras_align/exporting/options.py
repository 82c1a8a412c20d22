"""The validated arguments of `ka.export`. They can be pickled, and importing them does not import TensorFlow."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

StaticShape = tuple[int, int] | Mapping[str, Sequence[int]]


@dataclasses.dataclass(frozen=True)
class ExportOptions:
    """The arguments of `ka.export` that affect conversion. `ka.export` documents them.

    `static_shape` is always a batch size and a length; the function's `static_specs` has the shape of each input.
    """

    quantize: str | None = None
    static_shape: tuple[int, int] | None = None
    ids_only: bool = False
    warmup_sample: Any = None
    opset: int | None = None


@dataclasses.dataclass(frozen=True)
class ExportRequest:
    """Every argument of `ka.export` except for the model and `verbose`. `ka.export` documents them."""

    output_directory: Path
    format_names: list[str]
    options: ExportOptions
    sample: Any
    static_shape: StaticShape | None
    tolerance: float | None
    split_sentences: bool | None
    search: dict[str, Any]
