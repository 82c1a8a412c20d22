"""`LiteRTSession` keeps one interpreter with XNNPACK for inputs of every shape."""

import keras
import numpy as np
import pytest

import keras_align as ka
from keras_align.runtime.sessions import LiteRTSession
from support.export_models import build_classifier

pytestmark = pytest.mark.integration


def test_results_stay_correct_when_shapes_change_between_calls(tmp_path):
    model = build_classifier()
    session = LiteRTSession(ka.export(model, tmp_path, ["litert"])["litert"])
    rng = np.random.default_rng(0)
    # An axis of size 1 is broadcast, and some shapes have the element count of the previous one.
    for shape in [(1, 1), (4, 6), (6, 4), (1, 24), (24, 1), (9, 70), (1, 1), (4, 6)]:
        words = rng.integers(0, 50, shape, np.int32)
        words[:, 0] = 1
        np.testing.assert_allclose(session({"Words": words})["topic"], model(words)[0], atol=1e-5)


def test_int8_result_of_a_row_is_independent_of_its_batch(tmp_path):
    keras.utils.set_random_seed(0)
    x = keras.Input((None, 64), name="x")
    model = keras.Model(x, {"y": keras.layers.Dense(64)(keras.layers.Dense(64, "relu")(x))})
    session = LiteRTSession(ka.export(model, tmp_path, ["litert"], quantize="int8")["litert"])
    batch = np.random.default_rng(0).standard_normal((8, 3, 64), np.float32)
    batch[1:] *= 1000  # one scale for the whole batch would round the first row to zero
    alone = session({"x": batch[:1]})["y"]
    assert np.abs(alone - model(batch[:1])["y"]).max() > 1e-4  # the products are quantized
    np.testing.assert_allclose(session({"x": batch})["y"][:1], alone, atol=1e-6)
