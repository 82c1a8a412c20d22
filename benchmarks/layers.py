"""Times the forward and backward pass of every public layer at two lengths, and compares with built-in Keras layers.

python benchmarks/layers.py [--memory] [NAME ...]
"""

import argparse
import functools
import os
import sys
from collections.abc import Callable

os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")  # as the keras-align command does
if "--memory" in sys.argv:
    os.environ["TF_CPU_ALLOCATOR_USE_BFC"] = "true"  # the default allocator's statistics omit small tensors

import keras
import numpy as np
import tensorflow as tf
from layer_cases import LAYER_CASES, Implementation, LayerCase, generate_inputs
from timing import print_table, read_peak_memory_mib, time_call, time_interleaved

import keras_align as ka

SHORT_LENGTH = 27
LONG_LENGTH = 270
UNTIMED_LAYERS = {"Decoder", "ShortlistHead"}  # an abstract class, and a layer that decoding.py times

# Keyed by (library, pass name).
TracedPasses = dict[tuple[str, str], Callable]


def get_dynamic_length_spec(tensor: tf.Tensor) -> tf.TensorSpec:
    is_adjacency_matrix = tensor.shape[1:] == (SHORT_LENGTH, SHORT_LENGTH)
    shape = [None if size == SHORT_LENGTH or is_adjacency_matrix else size for size in tensor.shape]
    return tf.TensorSpec(shape, tensor.dtype)


def trace_passes(library: str, implementation: Implementation, sample_inputs: list[tf.Tensor]) -> TracedPasses:
    """Returns the inference forward pass and the training forward and backward passes, traced for any length."""
    layer = implementation.create_layer()
    implementation.call_layer(layer, *sample_inputs)
    weights = [weight.value for sublayer in keras.tree.flatten([layer]) for weight in sublayer.trainable_weights]

    def run_forward(*inputs):
        return implementation.call_layer(layer, *inputs)

    def run_forward_and_backward(*inputs):
        float_inputs = [tensor for tensor in inputs if tensor.dtype.is_floating]
        with tf.GradientTape() as tape:
            tape.watch(float_inputs)
            output = implementation.call_layer(layer, *inputs, training=True)
            loss = tf.reduce_sum(tf.cast(output, tf.float32) ** 2)
        return loss, tape.gradient(loss, [*float_inputs, *weights])

    has_image_input = isinstance(layer, ka.layers.PatchEmbedding | keras.layers.Conv2D)
    signature = None if has_image_input else list(map(get_dynamic_length_spec, sample_inputs))
    return {
        (library, "forward"): tf.function(run_forward, signature, autograph=False),
        (library, "both"): tf.function(run_forward_and_backward, signature, autograph=False),
    }


def measure_milliseconds(passes: TracedPasses, inputs: list[tf.Tensor]) -> dict[tuple[str, str], float]:
    workloads = {key: functools.partial(function, *inputs) for key, function in passes.items()}
    slowest_seconds = max(min(time_call(workload)[0] for _ in range(2)) for workload in workloads.values())
    round_count = int(np.clip(0.2 / slowest_seconds, 3, 51))
    return {key: 1000 * seconds for key, seconds in time_interleaved(workloads, round_count).items()}


def measure_peak_mib(function: Callable, inputs: list[tf.Tensor]) -> float:
    """Returns TensorFlow's peak allocation during one call, minus its allocation before the call."""
    function(*inputs)
    tf.config.experimental.reset_memory_stats("CPU:0")
    initial_bytes = tf.config.experimental.get_memory_info("CPU:0")["current"]
    function(*inputs)
    return (tf.config.experimental.get_memory_info("CPU:0")["peak"] - initial_bytes) / 2**20


def benchmark_long_additive_attention() -> None:
    layer = ka.layers.BahdanauAttention(256)
    x = tf.random.normal((8, 1000, 256))
    layer(x[:, :2], x[:, :2])
    with tf.GradientTape() as tape:
        forward_seconds, output = time_call(lambda: layer(x, x))
    backward_seconds, _ = time_call(lambda: tape.gradient(output, layer.trainable_weights))
    print(
        f"Additive attention, 8×1,000×1,000×256, both passes: {forward_seconds + backward_seconds:.0f} s; "
        f"peak process memory {read_peak_memory_mib(os.getpid()) / 1024:.2f} GiB.\n"
    )


def measure_time_cells(passes: TracedPasses, case: LayerCase) -> list[str]:
    short_ms = measure_milliseconds(passes, generate_inputs(case.input_kinds, SHORT_LENGTH))
    long_ms = measure_milliseconds(passes, generate_inputs(case.input_kinds, LONG_LENGTH))
    cells = []
    baseline_ratios = []
    for pass_name in ("forward", "both"):
        for milliseconds in (short_ms, long_ms):
            cells.append(f"{milliseconds['keras_align', pass_name]:.2f}")
            if case.baseline:
                ratio = milliseconds["keras", pass_name] / milliseconds["keras_align", pass_name]
                baseline_ratios.append(f"{ratio:.2f}")
    growth = long_ms["keras_align", "both"] / short_ms["keras_align", "both"]
    return [*cells, " / ".join(baseline_ratios), f"{growth:.0f}"]


def measure_memory_cells(passes: TracedPasses, case: LayerCase) -> list[str]:
    short_mib = measure_peak_mib(passes["keras_align", "both"], generate_inputs(case.input_kinds, SHORT_LENGTH))
    long_mib = measure_peak_mib(passes["keras_align", "both"], generate_inputs(case.input_kinds, LONG_LENGTH))
    return [f"{short_mib:.1f}", f"{long_mib:.1f}", f"{long_mib / short_mib:.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--memory", action="store_true", help="measure peak memory instead of time")
    parser.add_argument("names", nargs="*", help="layer class names (default: all)")
    arguments = parser.parse_args()
    cases = {type(case.create_layer()).__name__: case for case in LAYER_CASES}
    assert cases.keys() == set(ka.layers.__all__) - UNTIMED_LAYERS, "every public layer must be in LAYER_CASES"
    if not arguments.names and not arguments.memory:
        benchmark_long_additive_attention()

    measure_cells = measure_memory_cells if arguments.memory else measure_time_cells
    rows = []
    for name in arguments.names or cases:
        case = cases[name]
        sample_inputs = generate_inputs(case.input_kinds, SHORT_LENGTH)
        passes = trace_passes("keras_align", Implementation(case.create_layer, case.call_layer), sample_inputs)
        if case.baseline:
            passes |= trace_passes("keras", case.baseline, sample_inputs)
        expected_growth = (LONG_LENGTH // SHORT_LENGTH) ** case.length_exponent
        rows.append([f"`{name}`", *measure_cells(passes, case), expected_growth])
    if arguments.memory:
        columns = ["Both passes, MiB", "Long"]
    else:
        columns = ["Forward, ms", "Long", "Both passes", "Long", "Keras time / keras_align time"]
    print_table(["Layer", *columns, "Growth", "Asymptotic growth"], rows)


if __name__ == "__main__":
    main()
