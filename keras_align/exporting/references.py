"""Chooses the shapes of the batches that verify an export, and computes Keras's outputs for them."""

import collections
import itertools
import math
from collections.abc import Iterable, Sequence

import numpy as np

from keras_align.errors import ExportError
from keras_align.exporting.functions import ForwardFunction, ReferenceBatch
from keras_align.exporting.samples import Axis, AxisSizes, RandomSampler, Sampler, TilingSampler, list_probe_sizes
from keras_align.exporting.static_shape import split_sample
from keras_align.models.traversal import list_layers
from keras_align.types import Arrays

_SHORT_SHAPES = ((1, 3), (3, 11), (12, 6))  # (batch size, length)
_LONG_LENGTHS = (1000, 512, 256, 128, 64, 32)  # the longest that the model accepts is used
_MAX_LONG_BATCH_COUNT = 3
_MAX_LONG_INPUT_POSITIONS = 4096  # bounds an input with several long axes, such as an adjacency matrix
_MAX_LONG_OUTPUT_ELEMENTS = 32_000_000
_MAX_PROBE_COUNT = 40
_MAX_TILED_ROW_COUNT = 8
# A search runs for a number of steps proportional to the number of valid source positions, so few are valid.
_MAX_SEARCH_SOURCE_LENGTH = 64
_SPARSE_SOURCE_TOKEN_COUNT = 8


class ReferenceBuilder:
    """Finds input shapes that the Keras model accepts, by running it.

    Args:
        function: The function to verify.
        user_batch: The user's sample, from which the other batches are derived. If `None`, they are random.
        max_length: An upper bound on the size of the dynamic axes.

    Attributes:
        axis_groups: The dynamic axes, in the smallest groups whose size can change independently.
    """

    def __init__(self, function: ForwardFunction, user_batch: Arrays | None, max_length: int | None) -> None:
        self.function = function
        self.user_batch = user_batch
        self.max_length = max_length or _LONG_LENGTHS[0]
        self._layer_limits = _list_length_limits(function)
        self._max_short_length = min([self.max_length, *self._layer_limits])
        self._last_error: Exception | None = None
        self._sampler: Sampler
        if user_batch is None:
            self._sampler = RandomSampler(function)
            self._base_sizes = dict.fromkeys(self._sampler.dynamic_axes, min(6, max(self._max_short_length // 2, 1)))
        else:
            self._sampler = TilingSampler(function, user_batch)
            self._base_sizes = {(name, axis): user_batch[name].shape[axis] for name, axis in self._sampler.dynamic_axes}
        self.axis_groups = self._find_axis_groups()

    def build_short_batches(self) -> list[ReferenceBatch]:
        """Returns batches of several sizes, with padded rows and with unequal lengths on independent axes."""
        if self.user_batch is None:
            return self._build_random_batches()
        user_batches = [self._run_first_accepted([x]) for x in split_sample(self.user_batch, self.function.input_specs)]
        if not all(user_batches):
            raise self._create_rejection_error("check `sample`") from self._last_error
        # The first row alone shows that the batch size is dynamic.
        first_row = self._run_first_accepted([self._sampler.create_batch(1, self._base_sizes)])
        return [batch for batch in (*user_batches, first_row, self._build_tiled_batch(self._sampler)) if batch]

    def build_random_id_batches(self) -> list[ReferenceBatch]:
        """Returns the user's batch with ids from the whole range of each table. Empty if there is no such batch."""
        has_ids = any(usage.vocabulary_size for usage in self.function.input_usages.values())
        if self.user_batch is None or not has_ids:
            return []
        batch = self._build_tiled_batch(TilingSampler(self.function, self.user_batch, draw_ids=True))
        return [batch] if batch else []

    def build_long_batches(self) -> list[ReferenceBatch]:
        """Returns one row for each group of axes, in which that group is long and the others are short."""
        batches = []
        for group in self.axis_groups[:_MAX_LONG_BATCH_COUNT]:
            candidates = (self._create_long_inputs(group, length) for length in self._list_long_lengths(group))
            batches.append(self._run_first_accepted(candidates, use_graph=True))
        return [batch for batch in batches if batch]

    def build_synthetic_inputs(self) -> Arrays | None:
        """Returns one random row that the model accepts, or `None`. It contains no values of the user's sample."""
        sampler = RandomSampler(self.function)
        short_sizes = dict.fromkeys(sampler.dynamic_axes, min(3, self._max_short_length))
        batch = self._run_first_accepted(sampler.create_batch(1, sizes) for sizes in (short_sizes, self._base_sizes))
        return batch.inputs if batch else None

    def _build_random_batches(self) -> list[ReferenceBatch]:
        batches = []
        for batch_size, length in _SHORT_SHAPES:
            length = min(length, self._max_short_length)
            unequal_sizes = {}
            for index, group in enumerate(self.axis_groups):
                offset = index if length + index <= self._max_short_length else -index
                unequal_sizes.update(dict.fromkeys(group, max(length + offset, 1)))
            candidate_sizes = (unequal_sizes, dict.fromkeys(unequal_sizes, length))
            batches.append(self._run_first_accepted(self._sampler.create_batch(batch_size, x) for x in candidate_sizes))
        accepted_batches = [batch for batch in batches if batch]
        if len(accepted_batches) < 2:  # one batch cannot show that an axis is dynamic
            raise self._create_rejection_error("pass `sample=` with inputs that it accepts") from self._last_error
        return accepted_batches

    def _build_tiled_batch(self, sampler: Sampler) -> ReferenceBatch | None:
        assert self.user_batch is not None
        row_count = max(len(np.atleast_1d(array)) for array in self.user_batch.values())
        batch_size = min(row_count + 2, _MAX_TILED_ROW_COUNT)
        changed_sizes = [sizes for group in self.axis_groups[:1] for sizes in self._list_changed_sizes(group)]
        candidate_sizes = [x for x in changed_sizes if max(x.values()) <= self._get_max_long_length()]
        return self._run_first_accepted(
            sampler.create_batch(batch_size, x) for x in (*candidate_sizes, self._base_sizes)
        )

    def _find_axis_groups(self) -> list[list[Axis]]:
        """Partitions the dynamic axes into the smallest groups whose size can change independently."""
        remaining_axes = list(self._sampler.dynamic_axes)
        groups = []
        # Every dynamic axis of a model with regions counts those regions.
        has_regions = self.function.source_spec is not None and self.function.source_spec.has_regions
        subsets = itertools.chain.from_iterable(
            itertools.combinations(self._sampler.dynamic_axes, size) for size in range(1, len(remaining_axes) // 2 + 1)
        )
        candidates = (x for x in subsets if set(x) < set(remaining_axes))
        for subset in itertools.islice(candidates, 0 if has_regions else _MAX_PROBE_COUNT):
            if self._run_first_accepted(self._sampler.create_batch(1, x) for x in self._list_changed_sizes(subset)):
                groups.append(list(subset))
                remaining_axes = [axis for axis in remaining_axes if axis not in subset]
        return [*groups, remaining_axes] if remaining_axes else groups

    def _list_changed_sizes(self, axes: Sequence[Axis]) -> list[AxisSizes]:
        """Returns the base sizes with `axes` doubled, and halved for a sample that has the model's maximum length."""
        probe_sizes = zip(*(list_probe_sizes(self._base_sizes[axis]) for axis in axes), strict=False)
        return [{**self._base_sizes, **dict(zip(axes, sizes, strict=True))} for sizes in probe_sizes]

    def _get_max_long_length(self) -> int:
        if self.function.source_spec is None or self._is_masked_text():
            return self.max_length
        return min(self.max_length, _MAX_SEARCH_SOURCE_LENGTH)

    def _is_masked_text(self) -> bool:
        usage = next(iter(self.function.input_usages.values()))
        return self.function.takes_token_source and usage.padding_value is not None

    def _list_long_lengths(self, group: Sequence[Axis]) -> list[int]:
        """Returns the lengths to try for `group` in descending order, without those that need too much memory."""
        axes_per_input = max(collections.Counter(name for name, _ in group).values())
        base_length = max(self._base_sizes[axis] for axis in group)
        max_length = min(self._get_max_long_length(), _LONG_LENGTHS[0])
        return [
            length
            for length in sorted({*_LONG_LENGTHS, *self._layer_limits, max_length}, reverse=True)
            if 2 * base_length <= length <= max_length
            and length**axes_per_input <= _MAX_LONG_INPUT_POSITIONS
            and self._estimate_output_size(length) <= _MAX_LONG_OUTPUT_ELEMENTS
        ]

    def _estimate_output_size(self, length: int) -> int:
        if self.function.source_spec is not None:
            return 0  # the number of decoding steps bounds the outputs of a search
        shapes = [list(spec.shape) for spec in self.function.output_specs.values() if spec.shape.rank]
        # At most two axes, such as those of self-attention scores, are assumed to be long.
        return max((math.prod(filter(None, x)) * length ** min(x[1:].count(None), 2) for x in shapes), default=0)

    def _create_long_inputs(self, group: Sequence[Axis], length: int) -> Arrays:
        inputs = self._sampler.create_batch(1, {**self._base_sizes, **dict.fromkeys(group, length)})
        if self._is_masked_text() and length > _MAX_SEARCH_SOURCE_LENGTH:
            for name in self.function.source_specs:
                # The encoder processes every position, and the valid tokens are at both ends.
                edge = _SPARSE_SOURCE_TOKEN_COUNT // 2
                inputs[name][:, edge:-edge] = self._sampler.get_padding_value(name)
        return inputs

    def _run_first_accepted(self, candidates: Iterable[Arrays], use_graph: bool = False) -> ReferenceBatch | None:
        for inputs in candidates:
            try:
                batch = self.function.compute_reference(inputs, use_graph)
                valid_rows = self._find_rows_without_nan(batch)
                if valid_rows is not None:
                    # The rows are removed, because their ids and classes are undefined too.
                    return self.function.compute_reference({name: x[valid_rows] for name, x in inputs.items()})
                return batch
            except Exception as error:  # a layer may reject its input with any exception type
                self._last_error = error
        return None

    def _find_rows_without_nan(self, batch: ReferenceBatch) -> np.ndarray | None:
        """Returns a boolean index of the rows to keep, or `None` to keep the whole batch."""
        batch_shapes = {array.shape[:1] for array in (*batch.inputs.values(), *batch.outputs.values())}
        if self._sampler.static_batch_size or len(batch_shapes) > 1 or () in batch_shapes:
            return None
        has_nan = np.zeros(batch_shapes.pop(), bool)
        for output in batch.outputs.values():
            if output.dtype.kind == "f":
                has_nan |= np.isnan(output).any(axis=tuple(range(1, output.ndim)))
        return ~has_nan if has_nan.any() and not has_nan.all() else None

    def _create_rejection_error(self, advice: str) -> ExportError:
        return ExportError(f"The Keras model fails on the inputs that verify its export; {advice}. {self._last_error}")


def _list_length_limits(function: ForwardFunction) -> list[int]:
    """Returns the lengths of the position tables in keras_align (`max_length`) and KerasHub (`sequence_length`)."""
    model = function.model if function.source_spec is None else function.model.encoder
    limits = [getattr(layer, name, None) for layer in list_layers(model) for name in ("max_length", "sequence_length")]
    return [limit for limit in limits if isinstance(limit, int) and limit > 0]
