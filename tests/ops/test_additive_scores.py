import keras
import numpy as np
import pytest
from keras import ops

from keras_align.ops import additive_scores
from support.autodiff import compile_function, compute_gradients, convert_to_numpy
from support.formulas import draw_normal


def compute_reference_scores(queries, keys, v):
    return ops.einsum("btsu,u->bts", ops.tanh(queries[:, :, None] + keys[:, None]), v[:, 0])


def compute_scores_and_gradients(compute_scores, *inputs):
    upstream = draw_normal(2, 3, 5)
    gradients = compute_gradients(lambda *arguments: ops.multiply(compute_scores(*arguments), upstream), *inputs)
    return compute_scores(*inputs), *gradients


@pytest.mark.parametrize("has_static_shapes", [True, False])
def test_sliced_scores_and_gradients_match_unsliced(has_static_shapes, monkeypatch):
    monkeypatch.setattr(additive_scores, "_MAX_HIDDEN_ELEMENTS", 2 * 3 * 5 * 4)  # splits 11 units into 4, 4 and 3
    inputs = [ops.convert_to_tensor(draw_normal(*shape)) for shape in [(2, 3, 11), (2, 5, 11), (11, 1)]]

    def run_sliced(queries, keys, v):
        return compute_scores_and_gradients(additive_scores.compute_sliced_additive_scores, queries, keys, v)

    if has_static_shapes and keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        compiled = tf.function(run_sliced, autograph=False, jit_compile=True)
    else:
        compiled = compile_function(run_sliced, [(None, None, 11), (None, None, 11), (11, 1)])
    expected_results = convert_to_numpy(compute_scores_and_gradients(compute_reference_scores, *inputs))
    for actual, expected in zip(convert_to_numpy(compiled(*inputs)), expected_results, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)
