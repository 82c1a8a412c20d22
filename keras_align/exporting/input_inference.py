"""Infers the inputs of a model that does not declare them, and finds which of their axes may be dynamic."""

import itertools
import logging
import re
from collections.abc import Collection, Sequence
from typing import Any

import keras
import numpy as np

from keras_align.errors import ExportError
from keras_align.exporting.comparison import compare_float32
from keras_align.exporting.functions import ForwardFunction
from keras_align.exporting.model_inputs import get_declared_inputs, standardize_structure
from keras_align.exporting.samples import Axis, RandomSampler, list_probe_sizes, standardize_sample
from keras_align.exporting.tensor_names import get_input_names
from keras_align.exporting.verification import FLOAT32_TOLERANCE
from keras_align.models.traversal import list_layers
from keras_align.types import Arrays, Nest

_DEFAULT_INPUT_NAME_PATTERN = re.compile(r"(keras_tensor|input_layer)(_\d+)?")
_MAX_PROBE_COUNT = 64  # for each set of axes that have the same size
_PROBE_BATCH_SIZE = 2

_logger = logging.getLogger(__name__)


def create_forward_function(model: keras.Model, sample: Any) -> tuple[ForwardFunction, Arrays | None]:
    """Returns the function to export, and the `sample` argument of `ka.export` as arrays by input name."""
    if get_declared_inputs(model) is None:
        return _infer_from_sample(model, sample)
    function = ForwardFunction(model)
    if isinstance(model, keras.Sequential):
        function = _generalize_sequential_input(function, sample)
    return function, None if sample is None else standardize_sample(function, sample)


def _infer_from_sample(model: keras.Model, sample: Any) -> tuple[ForwardFunction, Arrays]:
    structure = standardize_structure(sample)
    arrays = keras.tree.flatten(structure)
    names = ["inputs"] if len(arrays) == 1 else [f"inputs_{index}" for index in range(len(arrays))]
    tensors = [
        keras.KerasTensor(array.shape, "string" if array.dtype == object else array.dtype.name, name=name)
        for name, array in zip(names, arrays, strict=True)
    ]
    inputs = keras.tree.pack_sequence_as(structure, tensors)
    batch = dict(zip(get_input_names(inputs), arrays, strict=True))
    function = ForwardFunction(model, inputs)
    for use_graph, failure in ((False, "fails on `sample`"), (True, "cannot be traced into a graph")):
        try:
            function.compute_reference(batch, use_graph)
        except Exception as error:  # a model may reject its input with any exception type
            raise ExportError(f"The model '{model.name}' {failure}: {error}") from error
    axes = [(name, index) for name, array in batch.items() for index in range(array.ndim)]
    return _AxisProber(model, inputs, batch).create_function(axes), batch


def _generalize_sequential_input(function: ForwardFunction, sample: Any) -> ForwardFunction:
    """Undoes what a `Sequential` without an `Input` takes from its first batch: float32, and that batch's shape.

    Keras does not record whether it inferred an input, and an unnamed `Input` declares the same one. So the input is
    kept unless it has a static batch size, holds token ids, feeds a sequence layer, or differs from `sample`.
    """
    model = function.model
    ((name, spec),) = function.input_specs.items()
    if not _DEFAULT_INPUT_NAME_PATTERN.fullmatch(name) or not spec.dtype.is_floating or not spec.shape.rank:
        return function
    if not spec.shape[1:].is_fully_defined():  # only a declaration makes such an axis dynamic
        return function
    contains_ids = _takes_only_ids(function)
    sequence_classes = (keras.layers.RNN, keras.layers.Masking)
    is_sequence = spec.shape.rank > 2 and any(isinstance(layer, sequence_classes) for layer in list_layers(model))
    sample_arrays = [] if sample is None else keras.tree.flatten(standardize_structure(sample))
    differs_from_sample = any(not spec.shape.is_compatible_with(array.shape) for array in sample_arrays)
    if spec.shape[0] is None and not (contains_ids or is_sequence or differs_from_sample):
        return function
    dtype = "int32" if contains_ids else spec.dtype.name
    batch = {name: RandomSampler(function).create_batch(_PROBE_BATCH_SIZE, {})[name].astype(dtype)}
    inputs = keras.KerasTensor(batch[name].shape, dtype, name=name)
    return _AxisProber(model, inputs, batch).create_function([(name, index) for index in range(spec.shape.rank)])


def _takes_only_ids(function: ForwardFunction) -> bool:
    """Returns whether the only input indexes a table, and has no column of features whose fractions matter."""
    ((name, usage),) = function.input_usages.items()
    if usage.vocabulary_size is None:
        return False
    ids = RandomSampler(function).create_batch(_PROBE_BATCH_SIZE, {})[name]
    fractional_ids = np.where(ids == usage.padding_value, ids, ids + 0.5)
    try:
        expected, actual = (function.compute_reference({name: x}).outputs for x in (ids, fractional_ids))
        _compare_outputs(actual, expected)
    except Exception:  # a layer may reject its input with any exception type
        return False
    return True


def _compare_outputs(actual: Arrays, expected: Arrays) -> None:
    for name in expected:
        compare_float32(name, actual[name], expected[name], FLOAT32_TOLERANCE)


class _AxisProber:
    """Makes an axis dynamic if the model accepts another size, and a graph traced without the size agrees.

    Args:
        model: The model.
        inputs: The symbolic inputs, with the shapes of `batch`.
        batch: Inputs that the model accepts, by name.
    """

    def __init__(self, model: keras.Model, inputs: Nest, batch: Arrays) -> None:
        self._model = model
        self._inputs = inputs
        self._batch = batch
        self._dynamic_axes: set[Axis] = set()

    def create_function(self, axes: Sequence[Axis]) -> ForwardFunction:
        """Returns the model's function, in which as many of `axes` as possible are dynamic."""
        batch_axes = [axis for axis in axes if axis[1] == 0 and self._get_size(axis) == self._get_size(axes[0])]
        if batch_axes:
            batch_size = self._get_size(axes[0])
            probe_size = _PROBE_BATCH_SIZE + (batch_size == _PROBE_BATCH_SIZE)
            if self._try_axes(batch_axes, [probe_size]):
                self._batch = self._resize(batch_axes, probe_size)  # which makes the other probes cheap
        # An axis of size 1 is usually a channel or is broadcast, so it stays static.
        other_axes = [axis for axis in axes if axis not in batch_axes and self._get_size(axis) > 1]
        for size in sorted(set(map(self._get_size, other_axes))):
            self._probe_equal_axes([axis for axis in other_axes if self._get_size(axis) == size], size)
        return self._create_dynamic_function(self._dynamic_axes)

    def _probe_equal_axes(self, axes: Sequence[Axis], size: int) -> None:
        """Tries the smallest subsets first, since some axes, such as those of ids and a mask, change only together."""
        subsets = itertools.chain.from_iterable(itertools.combinations(axes, n) for n in range(1, len(axes) + 1))
        candidates = (subset for subset in subsets if self._dynamic_axes.isdisjoint(subset))
        for subset in itertools.islice(candidates, _MAX_PROBE_COUNT):
            self._try_axes(subset, list_probe_sizes(size))

    def _try_axes(self, axes: Sequence[Axis], sizes: Sequence[int]) -> bool:
        function = self._create_dynamic_function({*self._dynamic_axes, *axes})
        for size in sizes:
            inputs = self._resize(axes, size)
            try:
                expected = function.compute_reference(inputs).outputs
            except Exception:  # a layer may reject its input with any exception type
                continue
            try:
                _compare_outputs(function.compute_reference(inputs, use_graph=True).outputs, expected)
            except Exception:  # likewise
                _logger.warning(
                    "The export has a fixed size on %s. The model accepts other sizes, but only when they are known "
                    "at trace time; read them with `keras.ops.shape(x)` instead of `x.shape`.",
                    " and ".join(f"axis {index} of '{name}'" for name, index in axes),
                )
                return False
            self._dynamic_axes.update(axes)
            return True
        return False

    def _get_size(self, axis: Axis) -> int:
        return int(self._batch[axis[0]].shape[axis[1]])

    def _resize(self, axes: Sequence[Axis], size: int) -> Arrays:
        batch = dict(self._batch)
        for name, index in axes:
            batch[name] = batch[name].take(np.arange(size), index, mode="wrap")
        return batch

    def _create_dynamic_function(self, dynamic_axes: Collection[Axis]) -> ForwardFunction:
        tensors = []
        for name, x in zip(self._batch, keras.tree.flatten(self._inputs), strict=True):
            shape = tuple(None if (name, index) in dynamic_axes else size for index, size in enumerate(x.shape))
            tensors.append(keras.KerasTensor(shape, x.dtype, name=x.name))
        return ForwardFunction(self._model, keras.tree.pack_sequence_as(self._inputs, tensors))
