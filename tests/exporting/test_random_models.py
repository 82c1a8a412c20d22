"""Exports random models. `RANDOM_MODEL_COUNT` and `RANDOM_MODEL_FIRST_SEED` select more of them, or others."""

import os

import numpy as np
import pytest

import keras_align as ka
from support.random_models import MAX_LENGTH, RandomModel
from support.runtimes import FORMATS, load_export

MODEL_COUNT = int(os.environ.get("RANDOM_MODEL_COUNT", "2"))
FIRST_SEED = int(os.environ.get("RANDOM_MODEL_FIRST_SEED", "0"))


@pytest.mark.integration
@pytest.mark.filterwarnings("ignore:.*was passed an input with a mask")  # some stock layers discard the mask
@pytest.mark.parametrize("seed", range(FIRST_SEED, FIRST_SEED + MODEL_COUNT))
def test_each_runtime_matches_keras_on_new_inputs(tmp_path, seed):
    random_model = RandomModel(seed)
    ka.export(random_model.model, tmp_path)
    # The export's own verification uses none of these batch sizes.
    batches = [random_model.draw_inputs(*shape) for shape in [(2, 1), (5, 9), (4, MAX_LENGTH)]]
    expected_outputs = [random_model.predict(inputs) for inputs in batches]
    for format_name in FORMATS:
        run = load_export(tmp_path, format_name)
        for inputs, expected in zip(batches, expected_outputs, strict=True):
            actual = run(inputs)
            assert actual.keys() == expected.keys(), format_name
            for name in expected:
                assert np.isfinite(expected[name]).all()
                np.testing.assert_allclose(
                    actual[name], expected[name], rtol=1e-4, atol=1e-4, strict=True, err_msg=f"{format_name}: {name}"
                )
