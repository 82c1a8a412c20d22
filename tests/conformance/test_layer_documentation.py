"""Every public layer has a conformance case and a docstring with a runnable example."""

import doctest
import inspect
import re

import keras
import numpy as np
import pytest

import keras_align as ka
from support.conformance import collect_layer_cases
from support.conformance.parametrize import requires_tensorflow

CONCRETE_LAYER_NAMES = sorted(set(ka.layers.__all__) - {"Decoder"})


def test_every_public_layer_has_a_case():
    assert {case.layer_class.__name__ for case in collect_layer_cases()} == set(CONCRETE_LAYER_NAMES)
    exposed_names = {name for name, value in vars(ka.layers).items() if inspect.isclass(value)}
    assert exposed_names == set(ka.layers.__all__)


@requires_tensorflow
@pytest.mark.parametrize("name", CONCRETE_LAYER_NAMES)
def test_docstring_has_shapes_and_a_passing_example(name):
    docstring = inspect.getdoc(getattr(ka.layers, name))
    assert re.search(r"\((B|\.\.\.)[,)]", docstring), "The docstring gives no shape, such as (B, T, D)."
    assert "Call arguments:" in docstring
    example = doctest.DocTestParser().get_doctest(docstring, {"ka": ka, "keras": keras, "np": np}, name, None, None)
    results = doctest.DocTestRunner().run(example)
    assert results.attempted > 0
    assert results.failed == 0
