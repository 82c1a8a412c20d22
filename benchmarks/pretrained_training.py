"""Compares fine-tuning throughput with transformers in PyTorch, on the same length-bucketed Multi30k batches.

    python benchmarks/pretrained_training.py CHECKPOINT MULTI30K [--precision PRECISION]

Both sides train with the checkpoint's dropout, gradient clipping and a fused Adam, in separate processes whose timed
rounds are interleaved. Only keras_align smooths labels, and only transformers applies dropout after T5's final norms.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from multi30k_files import read_pairs
from timing import WorkerProcess, serve_requests
from training import PRECISIONS, compare_throughput

import keras_align as ka
from keras_align.training.step import DistributedStep, compile_for_training
from keras_align.training.workers import WorkerGroup


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint")
    parser.add_argument("multi30k", type=Path)
    parser.add_argument("--source-prefix", default="translate English to German: ")
    parser.add_argument("--precision", choices=PRECISIONS, default="float32")
    parser.add_argument("--batches", type=int, default=1, help="the number of steps per timed round")
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    ka.training.use_one_core_a_kernel()  # as `keras-align train` does
    options = ka.training.TrainingOptions(precision=arguments.precision)
    model = ka.models.load_pretrained(arguments.checkpoint, arguments.source_prefix)
    corpus = ka.data.EncodedCorpus(read_pairs(arguments.multi30k, "train"), model.tokenizer)
    batches = corpus.batch_rows(options.batch_tokens, seed=0)[: arguments.batches]
    if arguments.serve:
        compile_for_training(model, arguments.precision)
        model.optimizer.learning_rate = 1e-4
        train_step = DistributedStep(model, corpus, options, WorkerGroup())
        serve_requests(lambda: [train_step(rows, index)[0] for index, rows in enumerate(batches)])
        return

    flags = [
        f"--{name.replace('_', '-')}={vars(arguments)[name]}" for name in ("source_prefix", "precision", "batches")
    ]
    with tempfile.NamedTemporaryFile(suffix=".npz") as batches_file:
        arrays = [array for inputs, labels in map(corpus.batch, batches) for array in (*inputs, labels)]
        np.savez(batches_file.name, *arrays)
        commands = {
            "keras_align": ["pretrained_training.py", arguments.checkpoint, arguments.multi30k, *flags, "--serve"],
            "transformers": [
                "peer_transformers_training.py",
                arguments.checkpoint,
                batches_file.name,
                options.precision,
            ],
        }
        workers = {(library, options.precision): WorkerProcess(*command) for library, command in commands.items()}
        compare_throughput(workers, sum(int(corpus.lengths[rows, 1].sum()) for rows in batches))


if __name__ == "__main__":
    main()
