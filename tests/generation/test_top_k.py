import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from keras import ops

from keras_align.generation.top_k import top_k


@given(
    column_count=st.sampled_from([9, 997, 1024, 8000]),
    k=st.integers(1, 7),
    suppressed=st.sampled_from([[], [0, 1], [3, -1]]),
    seed=st.integers(0, 99),
)
def test_blockwise_top_k_equals_a_full_sort(column_count, k, suppressed, seed):
    scores = np.random.default_rng(seed).standard_normal((3, column_count)).astype("float32")
    scores[0, :k] += 5  # all top values in one block
    scores[1, suppressed] = 9  # blocks whose maximum is a suppressed column
    suppressed_ids = [column % column_count for column in suppressed]
    values, indices = top_k(ops.convert_to_tensor(scores), k, 3, suppressed_ids)
    scores[:, suppressed] = -np.inf
    np.testing.assert_array_equal(indices, np.argsort(-scores)[:, :k])
    np.testing.assert_array_equal(values, -np.sort(-scores)[:, :k])
