"""Checks how a layer reports invalid input values in each execution mode."""

import numpy as np
import pytest
import tensorflow as tf

from keras_align.errors import UserError


def assert_second_batch_item_is_rejected(layer, inputs, message):
    """Expects an error in eager and graph execution, and NaN for only that batch item under XLA."""
    expected = layer(*(array[:1] for array in inputs))
    with pytest.raises(UserError, match=message):
        layer(*inputs)
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        tf.function(layer, autograph=False)(*inputs)
    output = tf.function(layer, autograph=False, jit_compile=True)(*inputs)
    np.testing.assert_allclose(output[:1], expected, atol=1e-5, equal_nan=False)
    assert np.isnan(output[1]).all()
