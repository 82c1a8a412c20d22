"""Times `generate` on JAX against transformers, for a T5 of t5-small's size with random weights. `gpu.py` runs it.

Both sides use float32 weights and TF32 matmuls, and produce the same fixed number of tokens.
"""

import argparse
import functools
import importlib.util
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from timing import print_table, time_interleaved

import keras_align as ka
from keras_align.models.pretrained import t5
from keras_align.models.pretrained.config import Config
from keras_align.models.pretrained.weights import CheckpointWeights

SPECIAL_IDS = ka.SpecialIds(pad=0, start=0, end=1)
SMALL_SIZES = {"vocab_size": 32128, "d_model": 512, "d_ff": 2048, "num_layers": 6, "num_heads": 8, "d_kv": 64}
TOY_SIZES = {"vocab_size": 64, "d_model": 16, "d_ff": 32, "num_layers": 1, "num_heads": 2, "d_kv": 8}
MAX_TOKEN_LOG_PROB_ERROR = 0.01  # TF32 has 11 significant bits


def build_model(sizes: dict[str, int]) -> ka.Seq2Seq:
    """Builds T5's architecture without transformers."""
    size = ka.models.Size(sizes["d_model"], sizes["num_layers"], sizes["d_ff"], sizes["num_heads"])
    options = {"position_encoding": "relative", "normalization": "rms", "use_bias": False}
    return ka.models.build("transformer", sizes["vocab_size"], size, **options)


def build_model_and_peer(sizes: dict[str, int]) -> tuple[ka.Seq2Seq, Any]:
    """Returns the model of transformers, second, and the import of its weights."""
    import torch
    import transformers

    torch.manual_seed(0)
    torch.set_float32_matmul_precision("high")
    transformers.logging.disable_progress_bar()
    peer = transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, decoder_start_token_id=0)).eval()
    with tempfile.TemporaryDirectory() as directory:
        peer.save_pretrained(directory)
        weights = CheckpointWeights([Path(directory, "model.safetensors")])
        components = t5.import_t5(Config(t5.DEFAULTS["t5"] | peer.config.to_dict(), "config.json"), weights)
    model = ka.Seq2Seq(**components._asdict(), special_ids=SPECIAL_IDS)
    return model, peer.to("cuda" if torch.cuda.is_available() else "cpu")


def generate_with_peer(peer: Any, source: np.ndarray, beam_size: int, length: int) -> np.ndarray:
    import torch

    ids = torch.tensor(source, device=peer.device).long()
    options = {"num_beams": beam_size, "min_new_tokens": length, "max_new_tokens": length}
    # keras_align never outputs the padding id.
    return peer.generate(ids, attention_mask=ids != 0, suppress_tokens=[0], **options)[:, 1:].cpu().numpy()


def compare_with_peer(peer: Any, source: np.ndarray, outputs: dict[str, np.ndarray], peer_ids: np.ndarray) -> str:
    """Checks the log-probabilities of `outputs` under `peer`, and returns how many outputs equal `peer_ids`."""
    import torch

    ids, labels = (torch.tensor(array, device=peer.device).long() for array in (source, outputs["ids"][:, 0]))
    with torch.no_grad():
        log_probs = peer(ids, attention_mask=ids != 0, labels=labels).logits.log_softmax(dim=2)
    expected = log_probs.gather(2, labels[..., None]).sum(dim=(1, 2)).cpu().numpy()
    error = np.abs(outputs["log_probs"][:, 0] - expected).max() / labels.shape[1]
    if outputs["ids"][:, 0].shape != peer_ids.shape or not error < MAX_TOKEN_LOG_PROB_ERROR:
        raise SystemExit(f"The outputs differ in length or log-probability: {error:.4f} per token.")
    return f"{(outputs['ids'][:, 0] == peer_ids).all(axis=1).sum()} of {len(source)}"


def run_benchmark(arguments: argparse.Namespace) -> None:
    sizes, length = (TOY_SIZES, 6) if arguments.toy else (SMALL_SIZES, 32)
    has_peer = all(importlib.util.find_spec(name) for name in ("torch", "transformers"))
    model, peer = build_model_and_peer(sizes) if has_peer else (build_model(sizes), None)
    rng = np.random.default_rng(0)
    rows = []
    for beam_size, batch_size in [(4, 3)] if arguments.toy else [(1, 1), (1, 32), (4, 1), (4, 32)]:
        mask = np.arange(length) < np.linspace(length, length // 2, batch_size)[:, None]
        source = rng.integers(3, sizes["vocab_size"], (batch_size, length), dtype="int32") * mask
        options = {"beam_size": beam_size, "min_length": length, "max_length": length}
        searches = {"keras_align": functools.partial(model.generate, source, **options)}
        if has_peer:
            searches["transformers"] = functools.partial(generate_with_peer, peer, source, beam_size, length)
        first_seconds = time_interleaved(searches, 1)
        identical = compare_with_peer(peer, source, *(search() for search in searches.values())) if has_peer else ""
        seconds = time_interleaved(searches, arguments.rounds)
        milliseconds = [
            f"{1000 * seconds[name]:.1f}" if name in seconds else "" for name in ("keras_align", "transformers")
        ]
        speedup = f"{seconds['transformers'] / seconds['keras_align']:.2f}" if has_peer else ""
        rows.append([beam_size, batch_size, *milliseconds, speedup, identical, f"{first_seconds['keras_align']:.0f}"])
    print(f"Search, {model.count_params():,} parameters, float32: up to {length} tokens in, {length} tokens out\n")
    print_table(["Beam", "Batch", "keras_align ms", "transformers ms", "Speedup", "Identical", "Compile seconds"], rows)
