"""Generates the values of the inputs on which an export is verified."""

import abc
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from keras_align.errors import ExportError
from keras_align.exporting.functions import ForwardFunction
from keras_align.runtime.seeds import SEED_COUNT, SEED_INPUT, create_row_seeds
from keras_align.types import Arrays

Axis = tuple[str, int]  # an input's name and the index of one of its axes
AxisSizes = Mapping[Axis, int]

_IMAGE_SIDE = 100
_DEFAULT_MIN_LENGTH = 6  # bounds lengths and horizons for a model without dynamic axes


class Sampler(abc.ABC):
    """Creates batches of any size for one function. In a batch of several rows, all but the first may be padded.

    Attributes:
        dynamic_axes: Every axis of unknown size, except for the batch axes.
        static_batch_size: The batch size that the model declares, or `None`.
    """

    def __init__(self, function: ForwardFunction) -> None:
        self.function = function
        self.rng = np.random.default_rng(0)
        specs = function.input_specs
        self.dynamic_axes = [
            (name, index) for name, spec in specs.items() for index, size in enumerate(spec.shape) if index and not size
        ]
        self.static_batch_size = next((x.shape[0] for x in specs.values() if x.shape.rank and x.shape[0]), None)
        lengths = [spec.shape[1] for spec in specs.values() if spec.shape.rank > 1]
        self._static_lengths = [length for length in lengths if length and length > 1]

    def create_batch(self, batch_size: int, sizes: AxisSizes) -> Arrays:
        """Returns a batch in which each dynamic axis has its size in `sizes`."""
        batch_size = self.static_batch_size or batch_size
        batch = {}
        # Inputs of equal length share their padding, so that token ids agree with an explicit mask.
        masks_by_shape: dict[tuple[int, ...], np.ndarray] = {}
        min_length = min(sizes.values() or [_DEFAULT_MIN_LENGTH, *self._static_lengths])
        for name, spec in self.function.source_specs.items():
            shape = tuple(size or sizes.get((name, index), batch_size) for index, size in enumerate(spec.shape))
            values = self._create_values(name, shape, min_length)
            padding_value = self.get_padding_value(name)
            if padding_value is not None and len(shape) >= 2:
                if shape[:2] not in masks_by_shape:
                    masks_by_shape[shape[:2]] = self._draw_padding_mask(*shape[:2])
                values[~masks_by_shape[shape[:2]]] = padding_value
            batch[name] = values.astype(spec.dtype.as_numpy_dtype)
        if self.function.is_sampling:
            batch[SEED_INPUT] = self.rng.integers(0, SEED_COUNT, batch_size, np.int32)
        return batch

    def get_padding_value(self, name: str) -> float | None:
        """Returns the value that marks a padded position of the input `name`, or `None` if there is none."""
        if self.function.takes_token_source:
            return int(self.function.model.special_ids.pad)
        usage = self.function.input_usages[name]
        if usage.padding_value is None:
            return 0 if usage.is_mask and self.function.input_specs[name].shape.rank == 2 else None
        is_out_of_range = usage.vocabulary_size is not None and not 0 <= usage.padding_value < usage.vocabulary_size
        return None if is_out_of_range else usage.padding_value

    @abc.abstractmethod
    def _create_values(self, name: str, shape: tuple[int, ...], min_length: int) -> np.ndarray:
        """Returns a new unpadded array. `min_length` is the size of the shortest dynamic axis in the batch."""

    def _draw_padding_mask(self, batch_size: int, length: int) -> np.ndarray:
        lengths = self.rng.integers(1, length + 1, batch_size)
        if self.static_batch_size != 1:  # otherwise no batch would contain padding
            lengths[0] = length
        return np.arange(length) < lengths[:, None]

    def _draw_ids(self, name: str, shape: tuple[int, ...], vocabulary_size: int) -> np.ndarray:
        if self.function.tokenizer is not None:
            vocabulary_size = min(vocabulary_size, self.function.tokenizer.source_vocabulary_size)
        ids = self.rng.integers(0, vocabulary_size, shape)
        return np.where(ids == self.get_padding_value(name), (ids + 1) % vocabulary_size, ids)


class RandomSampler(Sampler):
    """Draws every input at random, from the range that its use in the model implies."""

    def _create_values(self, name: str, shape: tuple[int, ...], min_length: int) -> np.ndarray:
        dtype = self.function.input_specs[name].dtype
        usage = self.function.input_usages[name]
        if dtype == tf.string:
            return np.asarray(self.rng.choice(np.array([b"a", b"b c"], object), shape), object)
        region_values = None if self.function.source_spec is None else self._draw_region_values(name, shape, min_length)
        if region_values is not None:
            return region_values
        if usage.vocabulary_size is not None:
            max_id_count = dtype.max + 1 if dtype.is_integer else usage.vocabulary_size
            return self._draw_ids(name, shape, min(usage.vocabulary_size, int(max_id_count)))
        if dtype.is_integer and usage.is_length and np.prod(shape[1:]) == 1:
            return self.rng.integers(1, min_length + 1, shape)
        padding_value = self.get_padding_value(name)
        if padding_value == 0 and len(shape) == 2 and (usage.is_mask or not dtype.is_floating):
            return np.ones(shape)
        if dtype.is_floating:
            return self.rng.standard_normal(shape)
        if dtype in (tf.int32, tf.int64) and shape[2:] == (2,):
            # As an edge list, each pair must index the nodes, which are no fewer than the shortest sequence.
            return self.rng.integers(0, min([min_length, *self._static_lengths]), shape)
        values = self.rng.integers(0, 256 if dtype == tf.uint8 else 2, shape)
        if dtype.is_integer and len(shape) == 2 and shape[1] > 1:
            values[:, 0] = 0  # makes each row valid as a tree's parent indices, with node 0 as a root
        return values

    def _draw_region_values(self, name: str, shape: tuple[int, ...], region_count: int) -> np.ndarray | None:
        """A captioner's regions must be valid, because it may take the logarithm of a box's width."""
        if name == "boxes":
            return np.sort(self.rng.uniform(0, _IMAGE_SIDE, shape))
        if name == "image_size":
            return np.full(shape, _IMAGE_SIDE)
        if name == "confidences":
            return self.rng.random(shape)
        if name == "region_count":
            return self.rng.integers(1, region_count + 1, shape)
        return None


class TilingSampler(Sampler):
    """Repeats the user's batch along its axes, so that the values remain valid for the model.

    Args:
        function: The function to create inputs for.
        user_batch: The user's sample.
        draw_ids: Whether to replace the inputs that index a table with random ids from its whole range.
    """

    def __init__(self, function: ForwardFunction, user_batch: Arrays, draw_ids: bool = False) -> None:
        super().__init__(function)
        self.user_batch = user_batch
        self.draw_ids = draw_ids

    def _create_values(self, name: str, shape: tuple[int, ...], min_length: int) -> np.ndarray:
        vocabulary_size = self.function.input_usages[name].vocabulary_size
        if self.draw_ids and vocabulary_size is not None:
            return self._draw_ids(name, shape, vocabulary_size)
        values = self.user_batch[name].copy()
        for axis, size in enumerate(shape):
            values = values.take(np.arange(size), axis, mode="wrap")
        return values


def list_probe_sizes(size: int) -> list[int]:
    """Returns other sizes to try for an axis: a larger one, and a smaller one that does not broadcast."""
    smaller_size = max(size // 2, 2)
    return [2 * size, smaller_size] if smaller_size < size else [2 * size]


def standardize_sample(function: ForwardFunction, sample: Any) -> Arrays:
    """Converts the `sample` argument of `ka.export` to arrays by input name, and validates their shapes."""
    names = list(function.source_specs)
    if not isinstance(sample, Mapping):
        if function.takes_dictionary and len(names) > 1:
            raise ExportError(f"`sample` must be a dictionary with the keys {names}, as the model's input is.")
        is_list_of_arrays = isinstance(sample, list | tuple) and all(hasattr(x, "shape") for x in sample)
        arrays = sample if is_list_of_arrays or len(names) > 1 else [sample]
    elif sample.keys() == set(names):
        arrays = [sample[name] for name in names]
    else:
        raise ExportError(f"`sample` must contain the inputs {names}. Received: keys {list(sample)}")
    if len(arrays) != len(names):
        raise ExportError(f"`sample` must contain the inputs {names}. Received: {len(arrays)} arrays")
    batch = {}
    for (name, spec), array in zip(function.source_specs.items(), arrays, strict=True):
        batch[name] = np.asarray(array, spec.dtype.as_numpy_dtype)
        if not spec.shape.is_compatible_with(batch[name].shape) or not batch[name].size:
            raise ExportError(
                f"`sample` must contain a non-empty batch of shape {spec.shape} for the input '{name}'. "
                f"Received: shape={batch[name].shape}"
            )
    if function.is_sampling:
        batch[SEED_INPUT] = create_row_seeds(0, row_count=len(batch[names[0]]))
    return batch
