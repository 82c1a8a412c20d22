"""Times one decoding step with each search option, through Keras, ONNX and LiteRT.

    python benchmarks/search_options.py [--vocabulary 1000 32128] [--format keras onnx litert] [--batch 1 32]

The model is a one-layer Transformer with random weights, whose step is cheap and whose flat distribution is the worst
case for `top_p`. It cannot generate EOS, so every search runs the same number of steps. Times are CPU milliseconds
per step. The files are converted without the verification of `ka.export`, which the tests cover.
"""

import argparse
import functools
import itertools
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import keras
import numpy as np
from timing import print_header, print_row

import keras_align as ka
from keras_align.exporting.functions import GenerationFunction
from keras_align.exporting.litert.exporter import LiteRTExporter
from keras_align.exporting.onnx.exporter import OnnxExporter
from keras_align.exporting.options import ExportOptions

STEP_COUNT = 30
ROUND_COUNT = 3
EXPORTER_CLASSES = {"onnx": OnnxExporter, "litert": LiteRTExporter}
CASES = {
    "greedy": {"beam_size": 1},
    "min_length": {"beam_size": 1, "min_length": 20},
    "no_repeat_ngram_size": {"beam_size": 1, "no_repeat_ngram_size": 3},
    "temperature": {"temperature": 0.8},
    "top_k": {"top_k": 50},
    "top_p": {"top_p": 0.9},
}


def build_model(vocabulary_size: int) -> ka.Seq2Seq:
    keras.utils.set_random_seed(0)
    model = ka.models.build("transformer", vocabulary_size, width=128, num_layers=1)
    search = ka.SearchOptions(max_length=STEP_COUNT, max_length_ratio=None)
    return model.with_changes(special_ids=ka.SpecialIds(end=vocabulary_size), search=search)


def open_search(model: ka.Seq2Seq, format_name: str, directory: Path) -> Callable[[dict], dict]:
    if format_name == "keras":
        return lambda inputs: model.generate(inputs["source"], seed=inputs.get("seed"))
    exporter = EXPORTER_CLASSES[format_name](GenerationFunction(model, model.search), ExportOptions(), directory)
    exporter.convert(directory / exporter.file_name)
    return exporter.open_session(directory / exporter.file_name)


def time_step(search: Callable[[], dict]) -> float:
    """Returns the CPU milliseconds per step of the fastest call after the first."""
    assert (search()["lengths"] == STEP_COUNT).all()
    durations = []
    for _ in range(ROUND_COUNT):
        start = time.process_time()
        search()
        durations.append(time.process_time() - start)
    return 1000 * min(durations) / STEP_COUNT


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--vocabulary", type=int, nargs="+", default=[1000, 32128])
    parser.add_argument("--format", nargs="+", choices=["keras", *EXPORTER_CLASSES], default=["keras", "onnx"])
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 32])
    parser.add_argument("--case", nargs="+", choices=CASES, default=list(CASES))
    arguments = parser.parse_args()
    print_header(["Vocabulary", "Format", "Option", *(f"Batch {size}" for size in arguments.batch)])
    for vocabulary_size in arguments.vocabulary:
        base_model = build_model(vocabulary_size)
        for format_name, case in itertools.product(arguments.format, arguments.case):
            model = base_model.with_changes(search=base_model.search.with_changes(**CASES[case]))
            with tempfile.TemporaryDirectory() as directory:
                search = open_search(model, format_name, Path(directory))
            cells = []
            for batch_size in arguments.batch:
                inputs = {"source": np.random.default_rng(0).integers(3, vocabulary_size, (batch_size, 12), np.int32)}
                if model.search.is_sampling:
                    inputs["seed"] = np.arange(batch_size, dtype=np.int32)
                cells.append(f"{time_step(functools.partial(search, inputs)):.2f}")
            print_row([vocabulary_size, format_name, case, *cells])


if __name__ == "__main__":
    main()
