"""Runs a request's rows through the search in groups, so that a row's cost does not depend on the other rows."""

from collections.abc import Callable, Iterable, Sequence

import tensorflow as tf

from keras_align.exporting.functions import GenerationFunction
from keras_align.exporting.saved_model.static_shape import build_static_search, pad_batch_axis
from keras_align.types import Tensor

Tensors = dict[str, Tensor]

# Rows of up to 64 tokens share one bucket: below that, padding costs less than a second decoding loop.
_BUCKET_LENGTHS = [2**exponent for exponent in range(6, 31)]
_MAX_GROUP_TOKENS = 16_384  # padding included
_MAX_GROUP_ROWS = 32  # for inputs other than token ids, such as images


class GroupedSearch:
    """The search of one export. It is traced once, however many signatures call it.

    Rows that are not valid are not searched. Their outputs hold the padding id in `ids`, and zeros elsewhere.

    Args:
        function: The encoder and search.
        static_shape: The batch size and source length for which XLA compiles the search, if any.
    """

    def __init__(self, function: GenerationFunction, static_shape: tuple[int, int] | None) -> None:
        declared_batch_size = next((x.shape[0] for x in function.input_specs.values() if x.shape[0]), None)

        def run_dynamic_search(*inputs: Tensor) -> Tensors:
            named_inputs = dict(zip(function.input_specs, inputs, strict=True))
            if declared_batch_size is None:
                return function(named_inputs)
            outputs = function({name: pad_batch_axis(x, declared_batch_size) for name, x in named_inputs.items()})
            return {name: output[: tf.shape(inputs[0])[0]] for name, output in outputs.items()}

        self.function = function
        self.static_shape = static_shape
        self._static_batch_size = static_shape[0] if static_shape else declared_batch_size
        self._input_specs = [tf.TensorSpec([None, *x.shape[1:]], x.dtype) for x in function.input_specs.values()]
        search = build_static_search(function) if static_shape else run_dynamic_search
        self._search = tf.function(search, self._input_specs, autograph=False)
        self._symbolic_outputs = self._search.get_concrete_function().structured_outputs

    def search_tokens(
        self,
        sources: tf.RaggedTensor,
        is_valid: Tensor,
        width: Tensor,
        output_names: Iterable[str] | None = None,
        seeds: Tensor | None = None,
    ) -> Tensors:
        """Searches token ids, in groups of similar length.

        Args:
            sources: The ids of each row, int32 (B, None).
            is_valid: Which rows to search, bool (B,).
            width: The width of the request's padded ids. The group of the longest rows keeps it, unless it exceeds
                their bucket's length.
            output_names: The outputs to collect; all by default.
            seeds: For sampling, the seed of each row, int32 (B,).

        Returns:
            The outputs, in the order of `sources`, each padded to the largest shape of any group.
        """
        input_spec = self._input_specs[0]
        lengths = tf.cast(sources.row_lengths(), tf.int32)
        row_starts = tf.cast(sources.row_starts(), tf.int32)
        max_length = tf.reduce_max(tf.where(is_valid, lengths, 0))
        # The appended padding id is at the index `padding_index`.
        flat_ids = tf.concat([sources.values, [self.function.model.special_ids.pad]], 0)
        padding_index = tf.size(sources.values)

        def gather_inputs(rows: Tensor) -> list[Tensor]:
            row_lengths = tf.gather(lengths, rows)
            group_length = tf.reduce_max(row_lengths)
            request_width = tf.minimum(width, _get_bucket_lengths([max_length])[0])
            group_width = input_spec.shape[1] or tf.where(group_length == max_length, request_width, group_length)
            indices = tf.expand_dims(tf.gather(row_starts, rows), 1) + tf.range(group_width)
            indices = tf.where(tf.sequence_mask(row_lengths, group_width), indices, padding_index)
            ids = tf.cast(tf.gather(flat_ids, indices), input_spec.dtype)
            return [ids] if seeds is None else [ids, tf.gather(seeds, rows)]

        if self._static_batch_size:
            group_sizes = tf.fill(tf.shape(lengths), self._static_batch_size)
            return self._search_groups(gather_inputs, is_valid, tf.zeros_like(lengths), group_sizes, output_names)
        bucket_lengths = _get_bucket_lengths(lengths)
        group_sizes = tf.maximum(_MAX_GROUP_TOKENS // bucket_lengths, 1)
        return self._search_groups(gather_inputs, is_valid, bucket_lengths, group_sizes, output_names)

    def search_tensors(
        self, inputs: Sequence[Tensor], is_valid: Tensor, output_names: Iterable[str] | None = None
    ) -> Tensors:
        """Searches the encoder's inputs as they are, in groups of a bounded row count.

        Args:
            inputs: The encoder's inputs, in order.
            is_valid: Which rows to search, bool (B,).
            output_names: The outputs to collect; all by default.

        Returns:
            The outputs, in the order of the input rows, each padded to the largest shape of any group.
        """

        def gather_inputs(rows: Tensor) -> list[Tensor]:
            return [tf.gather(x, rows) for x in inputs]

        group_sizes = tf.fill(tf.shape(is_valid), self._static_batch_size or _MAX_GROUP_ROWS)
        return self._search_groups(gather_inputs, is_valid, tf.zeros_like(group_sizes), group_sizes, output_names)

    def get_padding_value(self, output_name: str) -> Tensor:
        """Returns the scalar that pads the output `output_name`."""
        value = self.function.model.special_ids.pad if output_name == "ids" else 0
        return tf.cast(value, self._symbolic_outputs[output_name].dtype)

    def _search_groups(
        self,
        gather_inputs: Callable[[Tensor], list[Tensor]],
        is_valid: Tensor,
        buckets: Tensor,
        group_sizes: Tensor,
        output_names: Iterable[str] | None,
    ) -> Tensors:
        """A group has rows of one value of `buckets`, and at most as many as their value of `group_sizes`."""
        valid_rows = tf.cast(tf.where(is_valid)[:, 0], tf.int32)
        # In ascending order, the collected outputs reach their largest shape only in the last iterations.
        sorted_rows = tf.gather(valid_rows, tf.argsort(tf.gather(buckets, valid_rows), stable=True))
        sorted_buckets = tf.gather(buckets, sorted_rows)
        bucket_ends = tf.searchsorted(sorted_buckets, sorted_buckets, side="right")

        def search_next_group(start: Tensor, collected: Tensors) -> tuple[Tensor, Tensors]:
            end = tf.minimum(start + group_sizes[sorted_rows[start]], bucket_ends[start])
            outputs = self._search(*gather_inputs(sorted_rows[start:end]))
            return end, {
                name: _concatenate_padded(x, outputs[name], self.get_padding_value(name))
                for name, x in collected.items()
            }

        empty_row = {name: self._build_empty_row(name) for name in output_names or self._symbolic_outputs}
        shape_invariants = {name: tf.TensorShape([None] * x.shape.rank) for name, x in empty_row.items()}
        _, collected = tf.while_loop(
            lambda start, collected: start < tf.size(sorted_rows),
            search_next_group,
            (tf.constant(0), empty_row),
            shape_invariants=(tf.TensorShape([]), shape_invariants),
            parallel_iterations=1,
        )
        # Index 0 is the empty row, which every row that was not searched receives.
        indices = tf.math.unsorted_segment_sum(tf.range(tf.size(sorted_rows)) + 1, sorted_rows, tf.size(is_valid))
        return {
            name: tf.ensure_shape(tf.gather(x, indices), [None, *self._symbolic_outputs[name].shape[1:]])
            for name, x in collected.items()
        }

    def _build_empty_row(self, output_name: str) -> Tensor:
        trailing_shape = [size or 1 for size in self._symbolic_outputs[output_name].shape[2:]]
        return tf.fill([1, self.function.options.n_best, *trailing_shape], self.get_padding_value(output_name))


def pad_to_shape(x: Tensor, shape: Tensor, padding_value: Tensor) -> Tensor:
    """The graph counterpart of `runtime.batching.pad_to_shape`. An axis that exceeds `shape` keeps its size."""
    padding_sizes = tf.maximum(shape - tf.shape(x), 0)
    paddings = tf.stack([tf.zeros_like(padding_sizes), padding_sizes], axis=1)
    return tf.ensure_shape(tf.pad(x, paddings, constant_values=padding_value), [None] * x.shape.rank)


def _get_bucket_lengths(lengths: Tensor) -> Tensor:
    return tf.gather(_BUCKET_LENGTHS, tf.searchsorted(_BUCKET_LENGTHS, lengths))


def _concatenate_padded(first: Tensor, second: Tensor, padding_value: Tensor) -> Tensor:
    row_shape = tf.maximum(tf.shape(first), tf.shape(second))[1:]
    shape = tf.concat([[0], row_shape], 0)
    return tf.concat([pad_to_shape(x, shape, padding_value) for x in (first, second)], 0)
