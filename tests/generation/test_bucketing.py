import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from keras_align.generation import bucketing


@given(row_count=st.integers(1, 200))
def test_any_row_count_runs_in_one_of_three_batch_sizes(row_count):
    def return_inputs(inputs):
        assert len(inputs["x"]) in (1, 8, 64)
        return inputs

    outputs = bucketing.run_in_batch_buckets(return_inputs, {"x": np.arange(row_count)})
    assert outputs["x"].tolist() == list(range(row_count))


@given(length=st.integers(1, 1024))
def test_lengths_are_padded_to_a_power_of_two_within_the_limit(length):
    source = np.ones((1, length))
    bucket = min(size for size in (16, 32, 64, 128, 256, 512, 1024) if size >= length)
    assert bucketing.pad_to_bucket(source, 7)[0].tolist() == [1] * length + [7] * (bucket - length)
    assert bucketing.pad_to_bucket(source, 7, max_length=length + 1).shape[1] == min(bucket, length + 1)
