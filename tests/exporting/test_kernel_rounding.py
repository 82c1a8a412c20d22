import numpy as np
import pytest

from keras_align.exporting.quantization import round_convolution_kernel


@pytest.mark.parametrize("window", [(3, 3), (1, 1)])
def test_rounding_errors_cancel_in_each_window_and_output_channel(window):
    values = np.random.default_rng(0).uniform(-126, 126, (*window, 64, 16))
    integers = round_convolution_kernel(values, input_axis=2, output_axis=3)
    errors = integers - values
    assert integers.dtype == np.int8
    assert np.abs(errors).max() < 1
    assert np.abs(errors.sum(axis=(0, 1))).max() < 1
    assert np.abs(errors.sum(axis=(0, 1, 2))).max() <= 0.5
    output_first = round_convolution_kernel(values.transpose(3, 0, 1, 2), input_axis=-1, output_axis=0)
    np.testing.assert_array_equal(output_first, integers.transpose(3, 0, 1, 2))
