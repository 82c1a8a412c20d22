"""Compares the fused kernels under padding masks with dense float32 attention.

On a GPU this runs cuDNN's or torch's kernel. On a CPU it runs the same code with the backend's reference kernel.
"""

import functools

import keras
import numpy as np
import pytest
from keras import ops

from keras_align.backend.blocks import has_accelerator
from keras_align.ops import attention
from keras_align.ops.attention_masks import AttentionMasks

BACKEND = keras.backend.backend()
pytestmark = pytest.mark.skipif(BACKEND == "tensorflow", reason="TensorFlow has no fused kernel.")


@pytest.fixture(autouse=True)
def _require_fused_kernel(monkeypatch):
    monkeypatch.setattr(attention, "MAX_DENSE_LENGTH", 5)
    monkeypatch.setattr(attention, "compute_blockwise_attention", lambda *_: pytest.fail("No fused kernel was used."))
    if has_accelerator():
        return
    monkeypatch.setattr(attention, "has_fused_attention", lambda *_: True)
    if BACKEND == "jax":
        import jax

        attend = jax.nn.dot_product_attention
        monkeypatch.setattr(jax.nn, "dot_product_attention", lambda *x, implementation, **kwargs: attend(*x, **kwargs))


def draw_mask(length):
    """Returns rows without padding, with right padding, left padding, holes, one valid position, and none."""
    indices = np.arange(length)
    holes = np.random.default_rng(length).random(length) < 0.6
    rows = [indices >= 0, indices < length // 3, indices > length // 2, holes, indices == 3, indices < 0]
    return ops.convert_to_tensor(np.stack(rows))


def create_masks(name, query_length, key_length):
    key_mask = draw_mask(key_length)
    return {
        "keys": AttentionMasks(key_mask=key_mask),
        "shared_keys": AttentionMasks(key_mask=key_mask[3:4]),
        "queries": AttentionMasks(query_mask=draw_mask(query_length)),
        "cross": AttentionMasks(ops.roll(draw_mask(query_length), 2, axis=0), key_mask),
        "self": AttentionMasks(key_mask, key_mask),
        "causal": AttentionMasks(key_mask, key_mask, is_causal=True),
    }[name]


def compute_output_and_gradients(function, inputs, upstream):
    if BACKEND == "jax":
        import jax

        def differentiate(*inputs):
            output, compute_gradients = jax.vjp(function, *inputs)
            return output, *compute_gradients(upstream.astype(output.dtype))

        with jax.default_matmul_precision("highest"):
            results = jax.jit(differentiate)(*inputs)
    else:
        import torch

        output = function(*(x.requires_grad_() for x in inputs))
        results = (output, *torch.autograd.grad(output, inputs, upstream.to(output.dtype)))
    return [ops.convert_to_numpy(ops.cast(x, "float32")) for x in results]


@pytest.mark.parametrize("name", ["keys", "shared_keys", "queries", "cross", "self", "causal"])
def test_output_and_gradients_equal_dense(name):
    dtype, tolerance, query_length = ("bfloat16", 2e-2, 701) if has_accelerator() else ("float32", 1e-5, 11)
    key_length = query_length if name in ("self", "causal") else query_length + 6
    rng = np.random.default_rng(0)
    lengths = (query_length, key_length, key_length, query_length)
    *inputs, upstream = (ops.cast(rng.standard_normal((6, 2, length, 64), "float32"), dtype) for length in lengths)
    masks = create_masks(name, query_length, key_length)

    def attend(queries, keys, values, return_weights=False):
        return attention.compute_attention(queries, keys, values, masks, return_weights=return_weights)[0]

    float32_inputs = [ops.copy(ops.cast(x, "float32")) for x in inputs]
    expected = compute_output_and_gradients(functools.partial(attend, return_weights=True), float32_inputs, upstream)
    actual = compute_output_and_gradients(attend, inputs, upstream)
    for actual_array, expected_array in zip(actual, expected, strict=True):
        np.testing.assert_allclose(actual_array, expected_array, atol=tolerance * np.abs(expected_array).max())
        is_masked_row = ~expected_array.any(axis=(1, 2, 3)) & ~expected[0].any(axis=(1, 2, 3))
        assert not actual_array[is_masked_row].any()
