"""Interprets the `static_shape` argument of `ka.export`."""

from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from keras_align.errors import ExportError
from keras_align.exporting.options import StaticShape
from keras_align.types import Arrays

Specs = dict[str, tf.TensorSpec]

_MAX_SAMPLE_BATCH_COUNT = 16


def resolve_static_specs(input_specs: Specs, static_shape: StaticShape) -> Specs:
    """Returns `input_specs` with the size of every dynamic axis taken from `static_shape`."""
    if isinstance(static_shape, Mapping):
        shapes = dict(static_shape)
    elif _is_positive_shape(static_shape) and len(static_shape) == 2:
        shapes = {name: _fill_dynamic_axes(spec, *static_shape) for name, spec in input_specs.items()}
    else:
        raise ExportError(
            "`static_shape` must be a positive batch size and source length, or a dictionary with the shape of each "
            f"input. Received: {static_shape=}"
        )
    declared_shapes = {name: tuple(spec.shape) for name, spec in input_specs.items()}
    is_valid = shapes.keys() == input_specs.keys() and all(
        _is_positive_shape(shapes[name]) and spec.shape.is_compatible_with(shapes[name])
        for name, spec in input_specs.items()
    )
    if not is_valid:
        raise ExportError(
            f"`static_shape` must replace each `None` in the input shapes {declared_shapes} with a positive size, and "
            f"keep the other sizes. Received: {static_shape=}"
        )
    batch_sizes = {shapes[name][0] for name, shape in declared_shapes.items() if shape[:1] == (None,)}
    if len(batch_sizes) > 1:
        raise ExportError(f"`static_shape` must give every input the same batch size. Received: {static_shape=}")
    return {name: tf.TensorSpec(shapes[name], spec.dtype, spec.name) for name, spec in input_specs.items()}


def get_batch_size_and_length(input_specs: Specs, static_specs: Specs) -> tuple[int, int]:
    """Returns the static batch size, and the smallest size that another dynamic axis was given.

    Without such an axis, the length is the declared one of a first input (B, S), and else 1.
    """
    batch_size = next((spec.shape[0] for spec in static_specs.values() if spec.shape.rank), 1)
    lengths = [
        static_specs[name].shape[axis]
        for name, spec in input_specs.items()
        for axis, size in enumerate(spec.shape)
        if axis and size is None
    ]
    first_shape = next(iter(static_specs.values())).shape
    return batch_size, min(lengths, default=first_shape[1] if first_shape.rank == 2 else 1)


def split_sample(sample: Arrays, input_specs: Specs) -> list[Arrays]:
    """Splits `sample` into batches with the static sizes of `input_specs`. An axis that is too short is repeated."""
    batch_size = next((spec.shape[0] for spec in input_specs.values() if spec.shape.rank and spec.shape[0]), None)
    if batch_size is None:
        return [sample]
    row_count = max(len(np.atleast_1d(array)) for array in sample.values())
    first_rows = range(0, row_count, batch_size)[:_MAX_SAMPLE_BATCH_COUNT]
    return [
        {name: _take_window(sample[name], spec, first_row) for name, spec in input_specs.items()}
        for first_row in first_rows
    ]


def _take_window(array: np.ndarray, spec: tf.TensorSpec, first_row: int) -> np.ndarray:
    for axis, size in enumerate(spec.shape):
        if size is not None:
            start = 0 if axis else first_row
            array = array.take(np.arange(start, start + size), axis, mode="wrap")
    return array


def _is_positive_shape(shape: object) -> bool:
    return isinstance(shape, list | tuple) and all(isinstance(size, int) and size > 0 for size in shape)


def _fill_dynamic_axes(spec: tf.TensorSpec, batch_size: int, length: int) -> tuple[int, ...]:
    return tuple(size or length if axis else batch_size for axis, size in enumerate(spec.shape))
