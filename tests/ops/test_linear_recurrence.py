import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from keras import ops

from keras_align.ops.linear_recurrence import solve_recurrence, solve_recurrence_blockwise
from support.autodiff import convert_to_numpy


@pytest.mark.parametrize("solve", [solve_recurrence, solve_recurrence_blockwise])
@given(length=st.integers(1, 70), max_log_decay=st.sampled_from([0.01, 1.0, 46.0]))
@example(length=1000, max_log_decay=46.0)
def test_solver_matches_sequential_recurrence(solve, length, max_log_decay):
    generator = np.random.default_rng(length)
    log_decay = np.float32(-max_log_decay * generator.random((2, length)) ** 4)
    inputs = np.float32(generator.random((2, length)))
    expected = inputs.astype(float)
    for index in range(1, length):
        expected[:, index] += np.exp(log_decay[:, index]) * expected[:, index - 1]
    actual = solve(ops.convert_to_tensor(log_decay), ops.convert_to_tensor(inputs))
    np.testing.assert_allclose(convert_to_numpy(actual), expected, rtol=1e-5)
