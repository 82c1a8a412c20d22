"""Times self-attention with its projections, forward and backward, on JAX. `gpu.py` runs it."""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np
from timing import print_table, time_interleaved
from transformer_weights import reorder_fused_weights

import keras_align as ka

WIDTH = 512
NUM_HEADS = 8
CALLS_PER_ROUND = 10
MAX_RELATIVE_ERROR = 0.02  # bfloat16 has 8 significant bits
# The weights, and a function of them, `x` (B, T, D), `mask` (B, T) or `None`, and `is_causal`.
Side = tuple[Any, Callable[..., jax.Array]]


def create_sides() -> dict[str, Side]:
    """Returns three implementations with the same weights."""
    layer = ka.layers.MultiHeadAttention(NUM_HEADS, dtype="mixed_bfloat16")
    layer.build((None, None, WIDTH))
    kernel, bias = reorder_fused_weights(layer.query_key_value, NUM_HEADS, 3)
    output_kernel, output_bias = layer.combine.get_weights()

    keras_layer = keras.layers.MultiHeadAttention(NUM_HEADS, WIDTH // NUM_HEADS, dtype="mixed_bfloat16")
    keras_layer.build((None, None, WIDTH), (None, None, WIDTH))
    projections = [x for pair in zip(np.split(kernel, 3, axis=1), np.split(bias, 3), strict=True) for x in pair]
    arrays = [*projections, output_kernel, output_bias]
    keras_weights = [jnp.reshape(x, weight.shape) for x, weight in zip(arrays, keras_layer.weights, strict=True)]

    def call_layer(weights: Any, x: jax.Array, mask: jax.Array | None, is_causal: bool) -> jax.Array:
        return layer.stateless_call(weights, [], x, query_mask=mask, use_causal_mask=is_causal)[0]

    def call_keras_layer(weights: Any, x: jax.Array, mask: jax.Array | None, is_causal: bool) -> jax.Array:
        return keras_layer.stateless_call(weights, [], x, x, value_mask=mask, use_causal_mask=is_causal)[0]

    return {
        "keras_align": ([weight.value for weight in layer.weights], call_layer),
        "kernel": ([jnp.asarray(x) for x in (kernel, bias, output_kernel, output_bias)], call_fused_kernel),
        "Keras": (keras_weights, call_keras_layer),
    }


def call_fused_kernel(weights: Any, x: jax.Array, mask: jax.Array | None, is_causal: bool) -> jax.Array:
    """Calls cuDNN with a length per sequence, so that it skips the padding. A CPU has only XLA's dense attention."""
    kernel, bias, output_kernel, output_bias = (weight.astype(x.dtype) for weight in weights)
    operands = [part.reshape(*x.shape[:2], NUM_HEADS, -1) for part in jnp.split(x @ kernel + bias, 3, axis=2)]
    lengths = None if mask is None else mask.sum(axis=1, dtype="int32")
    heads = jax.nn.dot_product_attention(
        *operands,
        is_causal=is_causal,
        query_seq_lengths=lengths,
        key_value_seq_lengths=lengths,
        implementation="cudnn" if jax.default_backend() == "gpu" else "xla",
    )
    return heads.reshape(x.shape) @ output_kernel + output_bias


@functools.partial(jax.jit, static_argnames=("function", "is_causal"))
def differentiate(function: Any, weights: Any, x: jax.Array, mask: Any, upstream: jax.Array, is_causal: bool) -> Any:
    """Returns the output, the gradient of `x` and the gradients of `weights`."""
    output, compute_gradients = jax.vjp(lambda x, weights: function(weights, x, mask, is_causal), x, weights)
    return output, *compute_gradients(upstream)


def compute_relative_error(actual: Any, expected: Any, mask: np.ndarray) -> float:
    """Returns the larger error of the output and of the gradient of `x`, at the valid positions."""
    pairs = [[np.asarray(x[index], "float32")[mask] for x in (actual, expected)] for index in range(2)]
    return float(np.max([np.linalg.norm(left - right) / np.linalg.norm(right) for left, right in pairs]))


def repeat_call(function: Callable[[], Any]) -> None:
    for _ in range(CALLS_PER_ROUND):
        result = function()
    jax.block_until_ready(result)


def run_benchmark(arguments: argparse.Namespace) -> None:
    batch_size, length = (2, 32) if arguments.toy else (8, 4096)
    rng = np.random.default_rng(0)
    padding_mask = np.arange(length) < np.linspace(length, length // 2, batch_size)[:, None]
    x = jnp.asarray(rng.standard_normal((batch_size, length, WIDTH), "float32"), "bfloat16")
    upstream = jnp.asarray(rng.standard_normal(x.shape, "float32") * padding_mask[..., None], "bfloat16")
    sides = create_sides()
    cases = {"no mask": (False, False), "causal": (True, False), "padded": (False, True), "both": (True, True)}
    rows = []
    for case_name, (is_causal, is_padded) in cases.items():
        mask = jnp.asarray(padding_mask) if is_padded else None
        steps = {
            name: functools.partial(differentiate, function, weights, x, mask, upstream, is_causal)
            for name, (weights, function) in sides.items()
        }
        results = {name: step() for name, step in steps.items()}
        error = np.max([compute_relative_error(results["keras_align"], x, padding_mask) for x in results.values()])
        if not error < MAX_RELATIVE_ERROR:
            raise SystemExit(f"The implementations differ in case {case_name!r}: relative error {error:.3f}.")
        rounds = {name: functools.partial(repeat_call, step) for name, step in steps.items()}
        seconds = time_interleaved(rounds, arguments.rounds)
        milliseconds = [f"{1000 * value / CALLS_PER_ROUND:.2f}" for value in seconds.values()]
        rows.append([case_name, *milliseconds, f"{seconds['keras_align'] / seconds['kernel']:.2f}", f"{error:.4f}"])
    print(f"Self-attention, forward and backward, bfloat16: batch {batch_size}, length {length}, width {WIDTH}\n")
    print_table(["Mask", *(f"{name} ms" for name in sides), "Time / kernel's", "Relative error"], rows)
