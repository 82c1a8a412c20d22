"""Type aliases. docs/reference/layers.md has the legend of tensor axes."""

import os
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

Tensor: TypeAlias = Any  # a tensor of the active Keras backend
Nest: TypeAlias = Any  # a tensor, or nested tuples, lists and dictionaries of tensors
Shape: TypeAlias = tuple[Any, ...]
FilePath: TypeAlias = str | os.PathLike[str]
Arrays: TypeAlias = dict[str, np.ndarray]
RunFunction: TypeAlias = Callable[[Mapping[str, np.ndarray]], Arrays]  # a model in any runtime
