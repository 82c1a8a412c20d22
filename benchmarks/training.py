"""Compares training throughput with KerasHub and PyTorch, on the same Multi30k batches.

    python benchmarks/training.py RUN MULTI30K_DIRECTORY [--precisions float32 mixed_bfloat16]

RUN supplies the vocabulary. Each library and setting runs in a separate process, and the timed rounds are interleaved.
"""

import argparse
import itertools
import os
import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf
from multi30k_files import read_pairs
from timing import CPU_COUNT, WorkerProcess, print_table, serve_requests, time_call, time_interleaved

import keras_align as ka
from keras_align.training.step import DistributedStep, compile_for_training
from keras_align.training.workers import WorkerGroup

BATCH_COUNT = 8
ROUND_COUNT = 3
PRECISIONS = ("float32", "mixed_bfloat16")

# Keyed by (library, setting).
Workers = dict[tuple[str, str], WorkerProcess]


def serve_training(precision: str, corpus: ka.data.EncodedCorpus, batches: list[np.ndarray]) -> None:
    """Serves the training step of `keras-align train`, including its batch assembly."""
    model = ka.models.build("transformer", corpus.tokenizer)
    compile_for_training(model, precision)
    model.optimizer.learning_rate = 1e-4
    train_step = DistributedStep(model, corpus, ka.training.TrainingOptions(precision=precision), WorkerGroup())
    serve_requests(lambda: [train_step(rows, index)[0] for index, rows in enumerate(batches)])


def start_tensorflow_workers(library: str, precisions: list[str], script_name: str, *arguments: object) -> Workers:
    """Starts one worker per precision and thread count. The precision is the script's last argument."""
    workers = {}
    for precision, thread_count in itertools.product(precisions, {1, CPU_COUNT}):
        worker = WorkerProcess(script_name, *arguments, precision, intra_op_threads=thread_count)
        workers[library, f"{precision}, {thread_count} intra-op threads"] = worker
    return workers


def compare_throughput(workers: Workers, token_count: int) -> None:
    """Prints one table, and closes the workers."""
    first_calls = {key: time_call(worker) for key, worker in workers.items()}
    median_seconds = time_interleaved(workers, ROUND_COUNT)
    best_seconds = min(seconds for (library, _), seconds in median_seconds.items() if library == "keras_align")
    rows = []
    for (library, setting), worker in workers.items():
        first_call_seconds, initial_losses = first_calls[library, setting]
        assert np.mean(worker()) < np.mean(initial_losses), f"the loss of {library} ({setting}) did not decrease"
        seconds = median_seconds[library, setting]
        speedup = "" if library == "keras_align" else f"{seconds / best_seconds:.2f}"
        rows.append([library, setting, f"{token_count / seconds:,.0f}", speedup, f"{first_call_seconds - seconds:.0f}"])
        worker.close()
    print_table(["Library", "Setting", "Unmasked target tokens/s", "Best keras_align speedup", "Warm-up, s"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=["float32"])
    parser.add_argument("--serve", choices=PRECISIONS, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.serve and os.environ["TF_NUM_INTRAOP_THREADS"] == "1":  # as `keras-align train` does on few cores
        tf.config.threading.set_intra_op_parallelism_threads(1)
    tokenizer = ka.training.load_run(arguments.run).tokenizer
    assert tokenizer is not None
    corpus = ka.data.EncodedCorpus(read_pairs(arguments.data, "train"), tokenizer)
    batches = corpus.batch_rows(2048, seed=0)[:BATCH_COUNT]
    if arguments.serve:
        serve_training(arguments.serve, corpus, batches)
        return

    token_count = sum(int(corpus.lengths[rows, 1].sum()) for rows in batches)
    serve_command = ("training.py", arguments.run, arguments.data, "--serve")
    with tempfile.NamedTemporaryFile(suffix=".npz") as batches_file:
        # The peers read each batch's source, target and labels, followed by the vocabulary size.
        arrays = [array for inputs, labels, *_ in map(corpus.batch, batches) for array in (*inputs, labels)]
        np.savez(batches_file.name, *arrays, tokenizer.vocabulary_size)

        workers = start_tensorflow_workers("keras_align", arguments.precisions, *serve_command)
        workers |= start_tensorflow_workers("KerasHub", arguments.precisions, "peer_keras_hub.py", batches_file.name)
        workers["KerasHub", "float32, XLA"] = WorkerProcess("peer_keras_hub.py", batches_file.name, "float32", "xla")
        for precision in arguments.precisions:
            workers["PyTorch", precision] = WorkerProcess("peer_torch.py", batches_file.name, precision)
        compare_throughput(workers, token_count)


if __name__ == "__main__":
    main()
