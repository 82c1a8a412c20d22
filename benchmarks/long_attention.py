"""Measures peak memory and time of `MultiHeadAttention` on a long sequence, forward and backward, against PyTorch.

Each side runs in its own process, with its framework's default settings, and the sides take turns.

    python benchmarks/long_attention.py
    python benchmarks/long_attention.py --sides tensorflow dynamic causal jax keras_torch torch
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

WIDTH = 256
NUM_HEADS = 8
WINDOW = 256
SIDES = {
    "torch": "PyTorch: projections and `scaled_dot_product_attention`",
    "tensorflow": "TensorFlow",
    "window": f"TensorFlow, window of {WINDOW}",
    "causal": "TensorFlow, causal",
    "dynamic": "TensorFlow, traced for any length",
    "jax": "JAX",
    "keras_torch": "Keras on torch",
}
Step = Callable[[np.ndarray], object]


def create_torch_step() -> Step:
    import torch

    project = torch.nn.Linear(WIDTH, 3 * WIDTH)
    combine = torch.nn.Linear(WIDTH, WIDTH)

    def run_step(x: np.ndarray) -> object:
        projections = project(torch.from_numpy(x)).unflatten(2, (3, NUM_HEADS, -1)).permute(2, 0, 3, 1, 4)
        heads = torch.nn.functional.scaled_dot_product_attention(*projections)
        loss = combine(heads.transpose(1, 2).flatten(2)).square().mean()
        return torch.autograd.grad(loss, [*project.parameters(), *combine.parameters()])

    return run_step


def create_keras_step(side: str, length: int) -> Step:
    os.environ["KERAS_BACKEND"] = {"jax": "jax", "keras_torch": "torch"}.get(side, "tensorflow")
    import keras

    import keras_align as ka

    layer = ka.layers.MultiHeadAttention(NUM_HEADS, **({"sliding_window": WINDOW} if side == "window" else {}))
    layer.build((None, None, WIDTH))
    weights = [variable.value for variable in layer.trainable_variables]

    if side == "jax":
        import jax

        compute_gradients = jax.jit(jax.grad(lambda weights, x: (layer.stateless_call(weights, [], x)[0] ** 2).mean()))
        return lambda x: jax.block_until_ready(compute_gradients(weights, x))
    if side == "keras_torch":
        import torch

        return lambda x: torch.autograd.grad(layer(x).square().mean(), weights)[0].cpu()
    import tensorflow as tf

    @tf.function(input_signature=[tf.TensorSpec((None, None, WIDTH) if side == "dynamic" else (1, length, WIDTH))])
    def run_step(x: tf.Tensor) -> list[tf.Tensor]:
        with tf.GradientTape() as tape:
            loss = keras.ops.mean(layer(x, use_causal_mask=side == "causal") ** 2)
        return tape.gradient(loss, weights)

    return lambda x: run_step(x)[0].numpy()


def read_memory_gib(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[0]) / 2**20


def serve_steps(side: str, length: int) -> None:
    """Runs one step per input line. The peak memory includes tracing, and is relative to the built layer."""
    run_step = create_torch_step() if side == "torch" else create_keras_step(side, length)
    x = np.random.default_rng(0).standard_normal((1, length, WIDTH), "float32")
    baseline = read_memory_gib("VmRSS")
    for _ in sys.stdin:
        start_time = time.perf_counter()
        start_cpu_time = time.process_time()
        run_step(x)
        seconds = time.perf_counter() - start_time
        print(
            json.dumps([seconds, time.process_time() - start_cpu_time, read_memory_gib("VmHWM") - baseline]), flush=True
        )


def request_step(process: subprocess.Popen) -> list[float]:
    print(file=process.stdin, flush=True)
    return json.loads(process.stdout.readline() or sys.exit(f"{process.args} failed."))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=["torch", "tensorflow", "window"])
    parser.add_argument("--length", type=int, default=8192)
    parser.add_argument("--rounds", type=int, default=5, help="Timed steps per side, after one untimed step.")
    parser.add_argument("--serve", choices=SIDES, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.serve:
        serve_steps(arguments.serve, arguments.length)
        return

    command = [sys.executable, __file__, "--length", str(arguments.length), "--serve"]
    processes = {
        side: subprocess.Popen([*command, side], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        for side in arguments.sides
    }
    rounds = [{side: request_step(processes[side]) for side in processes} for _ in range(arguments.rounds + 1)]
    print("| Side | Seconds | CPU seconds | Peak GiB |\n| --- | --- | --- | --- |")
    for side, process in processes.items():
        process.communicate()
        seconds, cpu_seconds, peaks = zip(*(results[side] for results in rounds[1:]), strict=True)
        figures = (statistics.median(seconds), statistics.median(cpu_seconds), max(peaks))
        print(f"| {SIDES[side]} |", *(f"{figure:.2f} |" for figure in figures))


if __name__ == "__main__":
    main()
