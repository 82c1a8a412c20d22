"""Compares the int8 ONNX export with CTranslate2, from text to text, with the same weights.

    python benchmarks/decoding.py RUN MULTI30K_DIRECTORY [--checkpoint NAME] [--other-domain SOURCE REFERENCE]

RUN is a Transformer that `keras-align train` wrote, or a checkpoint that `keras-align import` read together with
sentence pairs. For the latter, `--checkpoint` is the original, and transformers' `generate` is timed too.

The exports run in a `Translator` with its default threads. CTranslate2's fastest precision and thread layout is
selected on validation sentences. The test sentences are split into chunks, and each implementation translates one
chunk in turn: at batch size 1 with one call per sentence, and at batch size 32 sorted by length.
"""

import argparse
import functools
import itertools
import statistics
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from decoding_peers import CTranslate2Model, TranslateFunction, load_transformers
from multi30k_files import read_pairs, read_test_set
from timing import CPU_COUNT, find_fastest, make_translation_workload, print_header, print_row, time_call

import keras_align as ka
from keras_align.runner import Translator

CHUNK_COUNT = 4
OURS = "Ours"
PEER = "CTranslate2"
OURS_SHORTLIST = "Ours, shortlist"
PEER_SHORTLIST = "CTranslate2, shortlist"
TRANSFORMERS = "transformers"
RATIOS = {"Ratio": (OURS, PEER), "Shortlist ratio": (OURS_SHORTLIST, PEER), "Both": (OURS_SHORTLIST, PEER_SHORTLIST)}


class Measurement(NamedTuple):
    sentences_per_second: float
    translations: list[str]


def select_peer_setting(load: Callable[..., TranslateFunction], batch_size: int, sentences: list[str]) -> tuple:
    """Returns CTranslate2's fastest `(precision, workers, threads per worker)`."""
    layouts = [(1, CPU_COUNT), (1, 1) if batch_size == 1 else (CPU_COUNT, 1)]
    settings = [(precision, *layout) for precision in ("int8", "float32") for layout in layouts]
    workloads = {setting: make_translation_workload(load(*setting), sentences, batch_size) for setting in settings}
    return find_fastest(workloads)


def measure_interleaved(
    implementations: Mapping[str, TranslateFunction], batch_size: int, sentences: list[str], warmup: list[str]
) -> dict[str, Measurement]:
    seconds = dict.fromkeys(implementations, 0.0)
    translations = {name: [] for name in implementations}
    for translate in implementations.values():
        make_translation_workload(translate, warmup, batch_size)()
    chunk_size = -(-len(sentences) // CHUNK_COUNT)
    for start in range(0, len(sentences), chunk_size):
        for name, translate in implementations.items():
            workload = make_translation_workload(translate, sentences[start : start + chunk_size], batch_size)
            chunk_seconds, chunk_translations = time_call(workload)
            seconds[name] += chunk_seconds
            translations[name] += chunk_translations
    return {name: Measurement(len(sentences) / seconds[name], translations[name]) for name in implementations}


def export_once(model: ka.Seq2Seq, directory: Path, beam_size: int) -> Path:
    if not (directory / "model.onnx").exists():
        ka.export(model, directory, ["onnx"], quantize="int8", beam_size=beam_size)
    return directory / "model.onnx"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("--checkpoint", help="the Hugging Face checkpoint that RUN was imported from")
    parser.add_argument("--other-domain", nargs=2, type=Path, help="parallel text for the shortlist's cost in BLEU")
    parser.add_argument("--single-count", type=int, default=1000, help="the test sentences to use at batch size 1")
    parser.add_argument("--exports", type=Path, help="a directory that keeps the converted models between runs")
    return parser.parse_args()


def run_benchmark(arguments: argparse.Namespace, directory: Path) -> None:
    model = ka.training.load_run(arguments.run)
    shortlist_model = ka.models.with_shortlist(model, *ka.training.load_lexicon(arguments.run))
    peer = CTranslate2Model(shortlist_model, arguments.checkpoint, directory / "ctranslate2")
    sources, references = read_test_set(arguments.data)
    validation_sources = [source for source, _ in read_pairs(arguments.data, "val")]
    peer.require_agreement(model, validation_sources[:100])

    names = [OURS, PEER, OURS_SHORTLIST, PEER_SHORTLIST, *([TRANSFORMERS] if arguments.checkpoint else [])]
    print_header(["Beam", "Batch", *names, *RATIOS, "CTranslate2's setting"])
    ratios = {label: [] for label in RATIOS}
    for beam_size, batch_size in itertools.product((1, 4), (1, 32)):
        tuning_sources = validation_sources[: 64 if batch_size > 1 else max(arguments.single_count // 20, 1)]
        load_peer = functools.partial(peer.load, beam_size, batch_size)
        setting = select_peer_setting(load_peer, batch_size, tuning_sources)
        implementations = {
            OURS: Translator.load(export_once(model, directory / f"full-{beam_size}", beam_size)).translate,
            PEER: load_peer(*setting),
            OURS_SHORTLIST: Translator.load(
                export_once(shortlist_model, directory / f"shortlist-{beam_size}", beam_size)
            ).translate,
            PEER_SHORTLIST: load_peer(*setting, use_vmap=True),
        }
        if arguments.checkpoint:
            implementations[TRANSFORMERS] = load_transformers(arguments.checkpoint, model, beam_size, batch_size)
        count = len(sources) if batch_size > 1 else arguments.single_count
        results = measure_interleaved(implementations, batch_size, sources[:count], tuning_sources)
        cells = [
            f"{speed:,.{1 if speed < 100 else 0}f} ({ka.metrics.bleu(translations, references[:count]).score:.1f})"
            for speed, translations in results.values()
        ]
        for label, (numerator, denominator) in RATIOS.items():
            ratios[label].append(results[numerator].sentences_per_second / results[denominator].sentences_per_second)
        ratio_cells = [f"{values[-1]:.2f}" for values in ratios.values()]
        print_row([beam_size, batch_size, *cells, *ratio_cells, "{}, {}×{}".format(*setting)])
    means = [f"{statistics.geometric_mean(values):.2f}" for values in ratios.values()]
    print_row(["Geometric mean", "", *[""] * len(names), *means, ""])

    if arguments.other_domain:
        other_sources, targets = zip(*ka.data.ParallelText(*arguments.other_domain), strict=True)
        for name in (OURS, PEER, OURS_SHORTLIST, PEER_SHORTLIST):
            bleu = ka.metrics.bleu(implementations[name](list(other_sources)), [[target] for target in targets])
            print(f"Other domain, beam {beam_size}, {name}: BLEU {bleu.score:.1f}")


def main() -> None:
    arguments = parse_arguments()
    with tempfile.TemporaryDirectory() as temporary_directory:
        run_benchmark(arguments, arguments.exports or Path(temporary_directory))


if __name__ == "__main__":
    main()
