"""Quantization changes the model's weights and no other constant."""

import keras
import numpy as np
import pytest

import keras_align as ka
from support.runtimes import run_export

pytestmark = pytest.mark.integration

LENGTH = 1000


def test_litert_float16_keeps_position_frequencies_exact(tmp_path):
    keras.utils.set_random_seed(0)
    frames = keras.Input((None, 64), name="frames")
    encoded = ka.layers.TransformerEncoderBlock(2, 64, name="encoded")(ka.layers.SinusoidalEncoding()(frames))
    model = keras.Model(frames, encoded)
    path = ka.export(model, tmp_path, ["litert"], quantize="float16")["litert"]
    inputs = {"frames": np.random.default_rng(0).standard_normal((1, LENGTH, 64), np.float32)}
    np.testing.assert_allclose(run_export(tmp_path, "litert", inputs)["encoded"], model(inputs["frames"]), atol=0.01)
    assert path.stat().st_size < 0.7 * 4 * model.count_params()


@pytest.mark.parametrize("format_name", ["onnx", "litert"])
@pytest.mark.parametrize("mode", ["int8", pytest.param("float16", marks=pytest.mark.slow)])
def test_large_constants_that_are_not_weights_stay_exact(tmp_path, format_name, mode):
    keras.utils.set_random_seed(0)
    filter_bank = np.random.default_rng(0).standard_normal((48, 40), np.float32)
    frames = keras.Input((50, 48), name="frames")
    outputs = {
        "positions": ka.layers.SinusoidalEncoding()(frames),  # a folded table, as the length is static
        "filtered": keras.layers.Lambda(lambda x: keras.ops.matmul(x, filter_bank))(frames),
        "projected": keras.layers.BatchNormalization()(keras.layers.Dense(64)(frames)),
    }
    model = keras.Model(frames, outputs)
    ka.export(model, tmp_path, [format_name], quantize=mode)
    inputs = {"frames": np.random.default_rng(1).standard_normal((2, 50, 48), np.float32)}
    actual = run_export(tmp_path, format_name, inputs)
    expected = model(inputs["frames"])
    for name in ("positions", "filtered"):
        np.testing.assert_allclose(actual[name], expected[name], atol=2e-5, err_msg=name)
    assert 1e-4 < np.abs(actual["projected"] - expected["projected"]).max() < 0.2
