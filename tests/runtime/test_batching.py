"""Grouping by length and padding."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from keras_align.runtime.batching import group_by_length, pad_to_shape, stack_padded


@given(st.lists(st.integers(0, 30)), st.integers(1, 60), st.integers(1, 5))
def test_each_non_empty_item_is_in_one_batch_within_the_limits(lengths, max_tokens, max_rows):
    batches = group_by_length(lengths, max_tokens, max_rows)
    indices = [index for batch in batches for index in batch]
    assert sorted(indices) == np.flatnonzero(lengths).tolist()
    assert [lengths[index] for index in indices] == sorted(filter(None, lengths), reverse=True)
    for batch in batches:
        assert len(batch) <= max_rows
        assert len(batch) == 1 or len(batch) * lengths[batch[0]] <= max_tokens


def test_batches_are_as_large_as_the_limits_allow():
    assert group_by_length([2, 5, 2, 0, 2, 4, 2], max_tokens=10, max_rows=3) == [[1, 5], [0, 2, 4], [6]]


def test_every_axis_is_padded():
    batch = stack_padded([np.ones((1, 2), "int8"), np.ones((2, 1), "int8")], padding_value=7)
    assert batch.dtype == "int8"
    assert batch.tolist() == [[[1, 1], [7, 7]], [[1, 7], [1, 7]]]
    assert stack_padded([np.array(3), np.array(4)]).tolist() == [3, 4]
    assert pad_to_shape(np.array([[1]]), (2, 2), padding_value=9).tolist() == [[1, 9], [9, 9]]
