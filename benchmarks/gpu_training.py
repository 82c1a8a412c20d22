"""Times `fit` of the base Transformer on JAX against PyTorch, both in mixed bfloat16. `gpu.py` runs it."""

import argparse
import functools
import importlib.util

import keras
import numpy as np
from timing import print_table, time_interleaved

import keras_align as ka
from keras_align.data.examples import shift_labels_right

LEARNING_RATE = 1e-4
MAX_LOSS_DIFFERENCE = 0.02
TOY_SIZE = ka.models.Size(width=16, num_layers=1, intermediate_dim=32, num_heads=2)


def draw_arrays(row_count: int, length: int, vocabulary_size: int) -> list[np.ndarray]:
    """Returns the source, the target and the labels. As in batches sorted by length, about an eighth is padding."""
    rng = np.random.default_rng(0)
    ids = rng.integers(3, vocabulary_size, (2, row_count, length), dtype="int32")
    source, labels = ids * (np.arange(length) < rng.integers(length * 3 // 4, length + 1, (2, row_count, 1)))
    return [source, shift_labels_right(labels, ka.SpecialIds()), labels]


def build_model(vocabulary_size: int, size: ka.models.Size) -> ka.Seq2Seq:
    keras.utils.set_random_seed(0)
    keras.config.set_dtype_policy("mixed_bfloat16")
    model = ka.models.build("transformer", vocabulary_size, size)
    keras.config.set_dtype_policy("float32")
    model.compile(keras.optimizers.Adam(LEARNING_RATE, global_clipnorm=1.0))
    return model


def create_peer(model: ka.Seq2Seq, size: ka.models.Size, arrays: list[np.ndarray]) -> object:
    """Returns the PyTorch model with the weights of `model`, after comparing their losses on `arrays`."""
    from gpu_torch_peer import TorchTranslator

    peer = TorchTranslator(model, size)
    loss = model.test_on_batch(arrays[:2], arrays[2])
    peer_loss = peer.evaluate(arrays)
    print(f"Loss with the same weights: {loss:.4f} in keras_align, {peer_loss:.4f} in PyTorch\n", flush=True)
    if not abs(loss - peer_loss) < MAX_LOSS_DIFFERENCE:
        raise SystemExit("The losses differ.")
    return peer


def run_benchmark(arguments: argparse.Namespace) -> None:
    size, vocabulary_size, step_count = (TOY_SIZE, 50, 2) if arguments.toy else (ka.models.PRESETS["base"], 32000, 50)
    model = build_model(vocabulary_size, size)
    has_torch = importlib.util.find_spec("torch") is not None
    # With few tokens, an error in the peer does not average out.
    peer = create_peer(model, size, draw_arrays(2, 8, vocabulary_size)) if has_torch else None
    rows = []
    for batch_size, length in [(4, 8)] if arguments.toy else [(64, 64), (256, 96)]:
        arrays = draw_arrays(step_count * batch_size, length, vocabulary_size)
        epochs = {
            "keras_align": functools.partial(model.fit, arrays[:2], arrays[2], batch_size, shuffle=False, verbose=0)
        }
        if has_torch:
            from gpu_torch_peer import create_epoch_function

            epochs["PyTorch"] = create_epoch_function(peer, arrays, batch_size, LEARNING_RATE, is_compiled=False)
            if arguments.torch_compile:
                epochs["torch.compile"] = create_epoch_function(
                    peer, arrays, batch_size, LEARNING_RATE, is_compiled=True
                )
        first_seconds = time_interleaved(epochs, 1)
        seconds = time_interleaved(epochs, arguments.rounds)
        rows += [
            [
                f"{batch_size} × {length}",
                name,
                f"{1000 * value / step_count:.1f}",
                f"{value / seconds['keras_align']:.2f}",
                f"{first_seconds[name] - value:.0f}",
            ]
            for name, value in seconds.items()
        ]
    print(f"Training, {model.count_params():,} parameters, mixed bfloat16, dropout, Adam with clipping\n")
    print_table(["Rows × tokens", "Side", "ms per step", "Time / keras_align's", "Warm-up seconds"], rows)
