"""pytest decorators that run a test on many conformance cases."""

import keras
import pytest

from support.conformance.layer_cases import collect_layer_cases

requires_tensorflow = pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="Uses TensorFlow's API.")


def parametrize_cases(cases, expensive=False):
    """Parametrizes `case`. If `expensive`, representative cases are marked `integration` and the others `slow`."""
    parameters = []
    for case in cases:
        marks = [pytest.mark.xdist_group(f"conformance-{case}")]  # One worker builds the case's shared layer or model.
        if expensive:
            marks.append(pytest.mark.integration if case.representative else pytest.mark.slow)
        parameters.append(pytest.param(case, id=str(case), marks=marks))
    return pytest.mark.parametrize("case", parameters)


def parametrize_layers(predicate=None, expensive=False):
    """Parametrizes `case` over the layer cases that satisfy `predicate`."""
    return parametrize_cases(filter(predicate, collect_layer_cases()), expensive)


def parametrize_layer_groups(group_count):
    """Parametrizes `cases` over the representative layer cases and, marked `slow`, `group_count` groups of all."""
    cases = collect_layer_cases()
    representatives = [case for case in cases if case.representative]
    parameters = [pytest.param(representatives, id="representatives", marks=pytest.mark.integration)]
    for index in range(group_count):
        parameters.append(pytest.param(cases[index::group_count], id=f"group{index}", marks=pytest.mark.slow))
    return pytest.mark.parametrize("cases", parameters)
