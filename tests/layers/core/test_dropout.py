import keras
import numpy as np
import pytest

from keras_align.layers.core.dropout import Dropout
from support.autodiff import convert_to_numpy


@pytest.mark.parametrize("rate", [0.1, 0.5, 0.995])
def test_drops_the_given_fraction_and_rescales(rate):
    keras.utils.set_random_seed(0)
    output = convert_to_numpy(Dropout(rate)(np.ones(100_000, "float32"), training=True))
    np.testing.assert_allclose(np.unique(output), [0, 1 / (1 - rate)], rtol=1e-6)
    assert np.mean(output == 0) == pytest.approx(rate, abs=0.007)
