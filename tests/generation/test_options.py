import dataclasses
import json

import numpy as np
import pytest

import keras_align as ka


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("beam_size", 0),
        ("beam_size", 65),
        ("n_best", 5),
        ("length_penalty", -1),
        ("coverage_penalty", float("nan")),
        ("min_length", -1),
        ("min_length", 10**6),
        ("no_repeat_ngram_size", -1),
        ("no_repeat_ngram_size", 2.5),
        ("temperature", 0),
        ("temperature", float("inf")),
        ("top_k", 0),
        ("top_k", 0.9),
        ("top_p", 0),
        ("top_p", 40),
    ],
)
def test_invalid_arguments_raise(name, value):
    with pytest.raises(ka.errors.UserError, match=f"Received: {name}={value}"):
        ka.SearchOptions(**{name: value})


def test_numpy_scalars_are_json_serializable():
    options = ka.SearchOptions(beam_size=np.int64(2), length_penalty=np.float32(0.5))
    assert ka.SearchOptions(**json.loads(json.dumps(dataclasses.asdict(options)))) == ka.SearchOptions(2, 1, 0.5)


def test_sampling_replaces_an_inherited_beam_size_but_rejects_an_explicit_one():
    options = ka.SearchOptions(beam_size=4, n_best=2)
    assert options.with_changes(top_p=0.9) == ka.SearchOptions(beam_size=1, top_p=0.9)
    assert options.with_changes(top_p=None) == options
    assert options.with_changes(top_p=0.9).with_changes(beam_size=3) == ka.SearchOptions(beam_size=3)
    with pytest.raises(ka.errors.UserError, match="Sampling needs `beam_size=1`"):
        options.with_changes(top_p=0.9, beam_size=4)
