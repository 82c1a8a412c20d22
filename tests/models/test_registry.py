import numpy as np
import pytest

import keras_align as ka
from keras_align.errors import UserError
from keras_align.runtime.tokenizer import MAX_PIECES

TRANSFORMER_PARAMETER_COUNT = 2_350_000
SMALL_SIZE = ka.models.Size(width=8, num_layers=1, intermediate_dim=8, num_heads=2)


@pytest.mark.parametrize(
    ("name", "options"), [("rnn", {}), ("bahdanau", {"cell": "lstm"}), ("luong", {}), ("convs2s", {})], ids=str
)
def test_default_parameter_count_is_close_to_the_transformers(name, options):
    parameter_count = ka.models.build(name, 8000, **options).count_params()
    assert parameter_count == pytest.approx(TRANSFORMER_PARAMETER_COUNT, rel=0.1)


def test_convs2s_accepts_the_maximum_sentence_length():
    ids = np.full((1, MAX_PIECES), 3, np.int32)
    assert ka.models.build("convs2s", 5, width=8, num_layers=1)([ids, ids]).shape == (1, MAX_PIECES, 5)


@pytest.mark.parametrize(
    ("name", "option", "value"),
    [("rnn", "cell", "elman"), ("luong", "units", 0), ("convs2s", "kernel_size", 4), ("convs2s", "channels", 0)],
)
def test_invalid_options_raise(name, option, value):
    with pytest.raises(UserError, match=f"{option}={value!r}"):
        ka.models.build(name, 11, **{option: value})


@pytest.mark.parametrize(
    ("name", "options", "ignored_option"),
    [
        ("rnn", {"num_heads": 2}, "num_heads"),
        ("luong", {"units": 4, "num_layers": 3}, "num_layers"),
        ("convs2s", {"channels": 4, "intermediate_dim": 3}, "intermediate_dim"),
        ("universal", {"ponder_penalty": 0.01}, "ponder_penalty"),
        ("universal", {"halting_bias": 1.0}, "halting_bias"),
        ("show-tell", {"grid": (2, 2, 3), "num_layers": 2}, "num_layers"),
        ("gcn-lstm", {"feature_width": 3, "semantic_share": 0.5}, "semantic_share"),
    ],
)
def test_options_without_effect_raise(name, options, ignored_option):
    with pytest.raises(UserError, match=f"`{ignored_option}`.* has no effect"):
        ka.models.build(name, 11, SMALL_SIZE, **options)


def test_sizes_that_determine_the_default_units_apply():
    small = ka.models.build("rnn", 11, width=32, num_layers=1)
    large = ka.models.build("rnn", 11, width=32, num_layers=4)
    assert large.count_params() > 2 * small.count_params()
