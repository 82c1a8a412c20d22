"""Compares the dense, blockwise and fused attention with NumPy and with each other.

It runs on every backend and device, and imports only Keras, its backend, NumPy and pytest.
"""

import dataclasses
import importlib.util
import os
import subprocess
import sys

import keras
import numpy as np
import pytest
from keras import ops

from keras_align.layers.core.dropout import Dropout
from keras_align.ops import attention, blockwise_attention
from keras_align.ops.attention import compute_attention
from keras_align.ops.attention_masks import AttentionMasks

BACKEND = keras.backend.backend()
BATCH_SIZE = 3
NUM_HEADS = 4
tensorflow_only = pytest.mark.skipif(BACKEND != "tensorflow", reason="Only TensorFlow traces dynamic shapes.")


@dataclasses.dataclass
class Case:
    name: str
    query_length: int = 11
    key_length: int = 11
    key_heads: int = NUM_HEADS
    width: int = 8
    value_width: int = 8
    has_padding: bool = False
    has_bias: bool = False
    mask_shape: tuple | None = None
    is_causal: bool = False
    sliding_window: int | None = None

    def __str__(self):
        return self.name

    def draw_inputs(self):
        """Returns the queries, keys, values and, with `has_bias`, the distance bias."""
        shapes = [
            (BATCH_SIZE, NUM_HEADS, self.query_length, self.width),
            (BATCH_SIZE, self.key_heads, self.key_length, self.width),
            (BATCH_SIZE, self.key_heads, self.key_length, self.value_width),
        ]
        if self.has_bias:
            shapes.append((NUM_HEADS, self.query_length + self.key_length - 1))
        return [np.random.default_rng(seed).standard_normal(shape, "float32") for seed, shape in enumerate(shapes)]

    def draw_masks(self):
        rng = np.random.default_rng(0)
        masks = AttentionMasks(is_causal=self.is_causal, sliding_window=self.sliding_window)
        if self.has_padding:
            key_mask = rng.random((BATCH_SIZE, self.key_length)) < 0.8
            key_mask[0] = False
            key_mask[1, : self.key_length // 2] = False
            masks = masks._replace(query_mask=rng.random((BATCH_SIZE, self.query_length)) < 0.8, key_mask=key_mask)
        return masks._replace(attention_mask=self.mask_shape and rng.random(self.mask_shape) < 0.7)

    def attend(self, *inputs, **options):
        masks = [ops.convert_to_tensor(x) if isinstance(x, np.ndarray) else x for x in self.draw_masks()]
        return compute_attention(*inputs[:3], AttentionMasks(*masks), *inputs[3:], **options)[0]

    def attend_densely(self, *inputs):
        return self.attend(*inputs, return_weights=True)

    def compute_expected_output(self):
        queries, keys, values, *bias = (x.astype("float64") for x in self.draw_inputs())
        keys, values = (np.repeat(x, NUM_HEADS // self.key_heads, axis=1) for x in (keys, values))
        distances = np.arange(self.key_length) - np.arange(self.query_length)[:, None]
        scores = queries @ keys.swapaxes(2, 3) / np.sqrt(self.width)
        weights = np.exp(scores + (bias[0][:, distances + self.query_length - 1] if bias else 0))
        masks = self.draw_masks()
        if self.has_padding:
            weights *= masks.query_mask[:, None, :, None] & masks.key_mask[:, None, None, :]
        if self.mask_shape:
            weights *= masks.attention_mask
        if self.is_causal:
            weights *= distances <= 0
        if self.sliding_window:
            weights *= np.abs(distances) < self.sliding_window
        return weights / np.maximum(weights.sum(-1, keepdims=True), 1e-300) @ values


PLAIN = Case("plain")
ALL_OPTIONS = Case(
    "all_options", 11, 14, 2, 8, 5, has_padding=True, has_bias=True, mask_shape=(3, 4, 11, 14), sliding_window=6
)
OTHER_CASES = [
    Case("causal", is_causal=True),
    Case("causal_with_more_keys", 7, 17, is_causal=True, has_padding=True),
    Case("causal_with_more_queries", 17, 7, is_causal=True, has_bias=True),
    Case("causal_window", 16, 16, is_causal=True, sliding_window=5),
    Case("window_beyond_the_keys", 19, 6, sliding_window=2),
    Case("one_key_head", key_heads=1),
    Case("shared_mask", mask_shape=(1, 1, 11, 11)),
    Case("mask_of_keys", mask_shape=(3, 1, 1, 11)),
    Case("mask_of_queries_per_head", mask_shape=(1, 4, 11, 1)),
]
CASES = [PLAIN, ALL_OPTIONS, *(pytest.param(case, marks=pytest.mark.slow) for case in OTHER_CASES)]


@pytest.fixture(autouse=True)
def _use_float32_matmuls():
    """JAX would use TF32 on a GPU."""
    if BACKEND != "jax":
        yield
        return
    import jax

    with jax.default_matmul_precision("highest"):
        yield


@pytest.fixture
def small_tiles(monkeypatch):
    """Makes 6 positions a long sequence, with several blocks and groups of heads that need padding."""
    monkeypatch.setattr(attention, "MAX_DENSE_LENGTH", 5)
    monkeypatch.setattr(blockwise_attention, "MAX_BLOCK_SIZE", 4)
    monkeypatch.setattr(blockwise_attention, "CPU_TILE_ELEMENTS", 5 * 4 * 4)


def differentiate(function):
    """Returns the function that computes the gradients of `sum(sin(function(*inputs)))`, flattened to one vector."""

    def compute_loss(*inputs):
        return ops.sum(ops.sin(ops.cast(function(*inputs), "float32")))

    def compute_gradients(*inputs):
        if BACKEND == "jax":
            import jax

            gradients = jax.grad(compute_loss, range(len(inputs)))(*inputs)
        elif BACKEND == "torch":
            import torch

            inputs = [x.requires_grad_() for x in inputs]
            gradients = torch.autograd.grad(compute_loss(*inputs), inputs, create_graph=True)
        else:
            import tensorflow as tf

            with tf.GradientTape() as tape:
                tape.watch(inputs)
                loss = compute_loss(*inputs)
            gradients = tape.gradient(loss, inputs)
        return ops.concatenate([ops.reshape(x, (-1,)) for x in gradients])

    return compute_gradients


def evaluate(function, inputs, dtype="float32"):
    return ops.convert_to_numpy(ops.cast(function(*(ops.cast(x, dtype) for x in inputs)), "float32"))


def trace_with_dynamic_shapes(function, case, **options):
    import tensorflow as tf

    shapes = [(None, x.shape[1], None, x.shape[3]) if x.ndim == 4 else (NUM_HEADS, None) for x in case.draw_inputs()]
    return tf.function(function, [tf.TensorSpec(shape) for shape in shapes], autograph=False, **options)


def assert_close(actual, expected, tolerance=1e-5):
    np.testing.assert_allclose(actual, expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("case", [PLAIN, ALL_OPTIONS, *OTHER_CASES], ids=str)
def test_dense_output_equals_numpy(case):
    assert_close(evaluate(case.attend, case.draw_inputs()), case.compute_expected_output())


@pytest.mark.parametrize("case", CASES, ids=str)
def test_long_output_equals_numpy_and_gradients_equal_dense(case, small_tiles):
    inputs = case.draw_inputs()
    assert_close(evaluate(case.attend, inputs), case.compute_expected_output())
    assert_close(evaluate(differentiate(case.attend), inputs), evaluate(differentiate(case.attend_densely), inputs))


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float16", 5e-3), ("bfloat16", 4e-2)])
@pytest.mark.parametrize(
    "case",
    [
        Case("plain", 600, 1101, key_heads=2),
        Case("causal", 601, 601, is_causal=True),
        Case("all_options", 600, 601, has_padding=True, has_bias=True, mask_shape=(3, 1, 600, 601), sliding_window=99),
    ],
    ids=str,
)
def test_default_tiles_in_each_precision(case, dtype, tolerance):
    inputs = case.draw_inputs()
    assert keras.backend.standardize_dtype(case.attend(*(ops.cast(x, dtype) for x in inputs)).dtype) == dtype
    assert_close(evaluate(case.attend, inputs, dtype), case.compute_expected_output(), tolerance)
    expected = evaluate(differentiate(case.attend_densely), inputs)
    error = evaluate(differentiate(case.attend), inputs, dtype) - expected
    assert np.linalg.norm(error) < tolerance * np.linalg.norm(expected)


def test_large_scores_do_not_overflow(small_tiles):
    inputs = [30 * x for x in ALL_OPTIONS.draw_inputs()]
    assert_close(evaluate(ALL_OPTIONS.attend, inputs), evaluate(ALL_OPTIONS.attend_densely, inputs), 1e-2)
    assert np.isfinite(evaluate(differentiate(ALL_OPTIONS.attend), inputs)).all()


@pytest.mark.slow
@pytest.mark.parametrize("case", [PLAIN, ALL_OPTIONS, Case("padding", has_padding=True)], ids=str)
def test_second_derivatives_equal_dense_or_raise(case, small_tiles):
    inputs = case.draw_inputs()
    compute_second_derivatives = differentiate(differentiate(case.attend))
    if BACKEND == "torch" and case is PLAIN:
        with pytest.raises(RuntimeError, match="derivative for .* is not implemented"):
            evaluate(compute_second_derivatives, inputs)
    elif BACKEND == "jax" and case.sliding_window:
        with pytest.raises(ValueError, match="Reverse-mode differentiation does not work"):
            evaluate(compute_second_derivatives, inputs)
    else:
        expected = evaluate(differentiate(differentiate(case.attend_densely)), inputs)
        assert_close(evaluate(compute_second_derivatives, inputs), expected, 1e-4)


class SeededDropout:
    """Drops the same weights in every call."""

    rate = 0.25

    def draw_seed(self, x):
        return keras.random.SeedGenerator(7).next()


@pytest.mark.integration
def test_dropout_is_unbiased_and_equal_in_both_passes(small_tiles):
    case = Case("dropout", 16, 16, value_width=16)
    queries, keys, values = inputs = case.draw_inputs()

    def attend_with_dropout(*inputs):
        return case.attend(*inputs, dropout=SeededDropout())

    # With identity matrices as values, the output is the weights.
    keep_mask = evaluate(attend_with_dropout, [queries, keys, np.eye(16, dtype="float32") + 0 * values]) > 0
    assert abs(keep_mask.mean() - 0.75) < 0.03
    tiles = keep_mask.reshape(-1, 4, 4, 4, 4).swapaxes(2, 3).reshape(-1, 16)
    assert len(np.unique(tiles, axis=0)) > 0.8 * len(tiles)

    def attend_with_keep_mask(*inputs):
        factors = ops.convert_to_tensor(keep_mask / 0.75, "float32")
        return case.attend(*inputs, dropout=lambda weights: weights * factors, return_weights=True)

    assert_close(evaluate(attend_with_dropout, inputs), evaluate(attend_with_keep_mask, inputs))
    expected_gradients = evaluate(differentiate(attend_with_keep_mask), inputs)
    assert_close(evaluate(differentiate(attend_with_dropout), inputs), expected_gradients)


def test_dropout_seed_is_drawn_only_in_training():
    class SeedReader(keras.layers.Layer):
        def __init__(self):
            super().__init__()
            self.dropout = Dropout(0.5)
            self.built = True

        def call(self, x):
            return self.dropout.draw_seed(x)

    reader = SeedReader()
    x = ops.ones((1, 2))
    assert reader(x) is None
    assert not ops.all(reader(x, training=True) == reader(x, training=True))


@tensorflow_only
@pytest.mark.parametrize("max_dense_length", [5, 50], ids=["long", "short"])
@pytest.mark.parametrize(
    ("order", "jit_compile"),
    [
        pytest.param(1, False, marks=pytest.mark.integration, id="gradient"),
        pytest.param(1, True, marks=pytest.mark.slow, id="xla_gradient"),
        pytest.param(2, False, marks=pytest.mark.slow, id="second_derivative"),
    ],
)
def test_dynamic_shapes_equal_dense(order, jit_compile, max_dense_length, small_tiles, monkeypatch):
    monkeypatch.setattr(attention, "MAX_DENSE_LENGTH", max_dense_length)
    inputs = ALL_OPTIONS.draw_inputs()
    function = ALL_OPTIONS.attend
    dense_function = ALL_OPTIONS.attend_densely
    for _ in range(order):
        function = differentiate(function)
        dense_function = differentiate(dense_function)
    traced = trace_with_dynamic_shapes(function, ALL_OPTIONS, jit_compile=jit_compile)
    assert_close(evaluate(traced, inputs), evaluate(dense_function, inputs), 1e-4)


@tensorflow_only
@pytest.mark.slow
@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_this_module_passes_on_backend(backend):
    if importlib.util.find_spec(backend) is None:
        pytest.skip(f"{backend} is not installed.")
    command = [sys.executable, "-m", "pytest", "-q", "--noconftest", "-m", "slow or not slow", __file__]
    process = subprocess.run(command, env=os.environ | {"KERAS_BACKEND": backend}, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout[-4000:]
