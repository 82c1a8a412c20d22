"""Compares LiteRT with ONNX Runtime on a translator, from text to text, on one thread.

    python benchmarks/litert_speed.py RUN MULTI30K_DIRECTORY [--sentences 1000]

It also counts the sentences whose LiteRT translation is the same alone and in a batch of 32.
"""

import argparse
import tempfile
import time
from pathlib import Path

from multi30k_files import read_test_set
from timing import make_translation_workload, print_header, print_row

import keras_align as ka
from keras_align.runner import Translator
from keras_align.training.run_directory import open_model

BATCH_SIZES = (1, 32)
CHUNK_SIZE = 250  # sentences; the formats alternate, so that machine load affects both equally


def measure_formats(
    paths: dict[str, Path], batch_size: int, sentences: list[str]
) -> tuple[dict[str, float], dict[str, list[str]]]:
    """Returns the CPU seconds and the translations of each format."""
    translators = {name: Translator.load(path, batch_size, workers=1) for name, path in paths.items()}
    seconds = dict.fromkeys(paths, 0.0)
    translations: dict[str, list[str]] = {name: [] for name in paths}
    for translator in translators.values():
        make_translation_workload(translator.translate, sentences[:32], batch_size)()
    for start in range(0, len(sentences), CHUNK_SIZE):
        chunk = sentences[start : start + CHUNK_SIZE]
        for name, translator in translators.items():
            workload = make_translation_workload(translator.translate, chunk, batch_size)
            start_time = time.process_time()
            translations[name] += workload()
            seconds[name] += time.process_time() - start_time
    return seconds, translations


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path)
    parser.add_argument("multi30k", type=Path)
    parser.add_argument("--sentences", type=int, default=1000)
    arguments = parser.parse_args()
    model = open_model(arguments.run)
    sentences = read_test_set(arguments.multi30k).sources[: arguments.sentences]

    print_header(["Weights", "Batch", "ONNX, sentences/s", "LiteRT, sentences/s", "Time ratio", "Same as at batch 1"])
    for quantize in (None, "int8"):
        with tempfile.TemporaryDirectory() as directory:
            paths = ka.export(model, directory, ["onnx", "litert"], quantize=quantize, verbose=False)
            results = {batch_size: measure_formats(paths, batch_size, sentences) for batch_size in BATCH_SIZES}
        _, unbatched_translations = results[1]
        for batch_size, (seconds, translations) in results.items():
            pairs = zip(translations["litert"], unbatched_translations["litert"], strict=True)
            equal_count = sum(batched == unbatched for batched, unbatched in pairs)
            speeds = [f"{len(sentences) / seconds[name]:.0f}" for name in ("onnx", "litert")]
            ratio = f"{seconds['litert'] / seconds['onnx']:.2f}"
            print_row([quantize or "float32", batch_size, *speeds, ratio, f"{equal_count} of {len(sentences)}"])


if __name__ == "__main__":
    main()
