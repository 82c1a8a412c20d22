"""Padding the batches of `fit` and `evaluate` on JAX, which compiles the step once per shape."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import keras
import numpy as np

from keras_align.backend.static_shapes import get_replica_count, round_up_row_count, round_up_to_static_size
from keras_align.runtime.batching import pad_to_shape
from keras_align.types import Shape, Tensor

_UNPADDED_SHAPE_COUNT = 2  # arrays give two shapes: the full batches and the last one
_WARNING_SHAPE_COUNT = 100


class PaddingStepFunction:
    """Wraps Keras's `train_function` or `test_function`. From the third batch shape on, it pads to static sizes.

    The added labels are padding, so the loss and its gradient do not change.

    Args:
        function: Takes the state and an iterator of batches.
        model: The `Seq2Seq`.
        can_pad_source: Whether the encoder is known to ignore padding. If not, only the target's length is padded.
    """

    def __init__(self, function: Callable[..., Any], model: Any, can_pad_source: bool) -> None:
        self._function = function
        self._model = model
        self._can_pad_source = can_pad_source
        self._compiled_shapes: set[tuple[Shape, ...]] = set()

    def __call__(self, state: Any, batches: Iterator[Any]) -> Any:
        return self._function(state, map(self._pad_if_new_shape, batches))

    def _pad_if_new_shape(self, batch: Any) -> Any:
        if _get_shapes(batch) in self._compiled_shapes:
            return batch
        if len(self._compiled_shapes) >= _UNPADDED_SHAPE_COUNT:
            batch = self._pad_batch(batch)
        shapes = _get_shapes(batch)
        if shapes not in self._compiled_shapes and len(self._compiled_shapes) + 1 == _WARNING_SHAPE_COUNT:
            warnings.warn(
                f"JAX has compiled the step for {_WARNING_SHAPE_COUNT} batch shapes. Pad the batches to a few shapes, "
                f"as `EncodedCorpus.dataset(static_shapes=True)` does. Received: shapes={shapes}",
                stacklevel=2,
            )
        self._compiled_shapes.add(shapes)
        return batch

    def _pad_batch(self, batch: Any) -> Any:
        model = self._model
        inputs, labels, weights = keras.utils.unpack_x_y_sample_weight(batch)
        *sources, target = [inputs[x.name] for x in model.inputs] if isinstance(inputs, dict) else inputs
        row_count = round_up_row_count(len(labels), get_replica_count()) if self._can_pad_source else len(labels)
        target_shape = (row_count, _round_up_length(labels.shape[1], model.decoder.max_length))
        if self._can_pad_source:
            sources = [self._pad_source(*pair, row_count) for pair in zip(sources, model.encoder.inputs, strict=True)]
        arrays = [*sources, _pad(target, target_shape, model.special_ids.pad)]
        if isinstance(inputs, dict):
            padded_inputs = {x.name: array for x, array in zip(model.inputs, arrays, strict=True)}
        else:
            padded_inputs = type(inputs)(arrays)
        if weights is not None:
            is_per_token = weights.shape == labels.shape
            weights = _pad(weights, target_shape if is_per_token else (row_count, *weights.shape[1:]), 0)
        return (padded_inputs, _pad(labels, target_shape, model.special_ids.pad), weights)[: len(batch)]

    def _pad_source(self, source: Tensor, encoder_input: keras.KerasTensor, row_count: int) -> Tensor:
        shape = [row_count, *source.shape[1:]]
        if encoder_input.shape[1:2] == (None,):
            shape[1] = _round_up_length(shape[1], self._model.max_source_length)
        return _pad(source, tuple(shape), self._model.special_ids.pad if self._model.source_spec.is_text else 0)


def add_batch_padding(function: Callable[..., Any], model: Any, can_pad_source: bool) -> Callable[..., Any]:
    """Returns `function` as a `PaddingStepFunction`, unless Keras stacks the batches or spreads them over processes."""
    if isinstance(function, PaddingStepFunction) or model.steps_per_execution > 1 or jax.process_count() > 1:
        return function
    return PaddingStepFunction(function, model, can_pad_source)


def _get_shapes(batch: Any) -> tuple[Shape, ...]:
    return tuple(x.shape for x in jax.tree.leaves(batch))


def _round_up_length(length: int, max_length: int | None) -> int:
    static_length = round_up_to_static_size(length)
    return max(min(static_length, max_length or static_length), length)


def _pad(x: Tensor, shape: Shape, padding_value: int) -> Tensor:
    # On the host, since `jax.numpy.pad` would compile once per shape too.
    return x if x.shape == shape else jax.device_put(pad_to_shape(np.asarray(x), shape, padding_value), x.sharding)
