"""The score options of `LuongAttention`."""

import numpy as np
import pytest

from keras_align import layers as L
from support.formulas import draw_normal, softmax

MEMORY = draw_normal(2, 6, 7)


def test_dot_score_matches_reference_and_has_no_weights():
    attention = L.LuongAttention("dot")
    query = draw_normal(2, 3, 7)
    np.testing.assert_allclose(attention(query, MEMORY), softmax(query @ MEMORY.swapaxes(1, 2)) @ MEMORY, atol=1e-5)
    assert not attention.weights


def test_invalid_arguments_raise():
    with pytest.raises(ValueError, match=r"query.*5.*memory.*7"):
        L.LuongAttention("dot")(draw_normal(2, 5), MEMORY)
    with pytest.raises(ValueError, match="temperature=0"):
        L.LuongAttention(temperature=0)
