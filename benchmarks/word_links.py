"""Scores the word links of English-German runs against a statistical aligner's, by layer and step offset.

    pip install eflomal
    python benchmarks/word_links.py MULTI30K_DIRECTORY RUN...

Multi30k has no gold links, so the reference is model-labelled: eflomal aligns the whole corpus in both directions.
The intersection gives the sure links, and the union the possible links. eflomal samples, so results vary slightly.
"""

import argparse
import string
import tempfile
from pathlib import Path
from typing import NamedTuple

import eflomal
from multi30k_files import read_pairs
from timing import print_header, print_row

import keras_align as ka
from keras_align.metrics.alignment_error_rate import Link

VALIDATION_PAIR_COUNT = 400


class AlignedPairs(NamedTuple):
    pairs: list[tuple[str, str]]
    sure_links: list[set[Link]]
    possible_links: list[set[Link]]

    def select_range(self, start: int, count: int) -> "AlignedPairs":
        rows = slice(start, start + count)
        return AlignedPairs(self.pairs[rows], self.sure_links[rows], self.possible_links[rows])

    def format_aer(self, predicted_links: list[list[Link]]) -> str:
        return f"{ka.metrics.aer(predicted_links, self.sure_links, self.possible_links).score:.1f}"


def strip_punctuation(sentence: str) -> str:
    """Keeps punctuation-only words, so that word indices do not change."""
    return " ".join(word.strip(string.punctuation) or word for word in sentence.split())


def align_with_eflomal(pairs: list[tuple[str, str]]) -> AlignedPairs:
    sources = [strip_punctuation(source) for source, _ in pairs]
    targets = [strip_punctuation(target) for _, target in pairs]
    with tempfile.TemporaryDirectory() as temporary_directory:
        forward_path = f"{temporary_directory}/forward"
        reverse_path = f"{temporary_directory}/reverse"
        eflomal.Aligner(n_samplers=1).align(sources, targets, forward_path, reverse_path)
        forward, reverse = ka.metrics.read_alignments(forward_path, reverse_path, hypotheses_base=0, references_base=0)
    sure_links = list(map(set.intersection, forward.sure, reverse.sure))
    possible_links = list(map(set.union, forward.sure, reverse.sure))
    return AlignedPairs(pairs, sure_links, possible_links)


def align_diagonally(source: str, target: str) -> list[Link]:
    source_length = len(source.split())
    target_length = len(target.split())
    return [(int((index + 0.5) * source_length / target_length), index) for index in range(target_length)]


def evaluate_model(model: ka.Seq2Seq, reference: AlignedPairs, layer: int | None = None, offset: int = 0) -> str:
    return reference.format_aer([result.links for result in ka.align_words(model, reference.pairs, layer, offset)])


def count_attention_layers(model: ka.Seq2Seq) -> int:
    assert model.tokenizer is not None
    ids = model.tokenizer.pad(model.tokenizer.encode(["a"]))
    memory, memory_mask, _ = model.encode([ids])
    return len(model.decoder.layer_alignments(ids, memory, memory_mask))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("runs", type=Path, nargs="+")
    arguments = parser.parse_args()
    test_pairs = read_pairs(arguments.data, "test_2016_flickr")
    corpus = align_with_eflomal(test_pairs + read_pairs(arguments.data, "val") + read_pairs(arguments.data, "train"))
    test_set = corpus.select_range(0, len(test_pairs))
    validation_set = corpus.select_range(len(test_pairs), VALIDATION_PAIR_COUNT)

    print_header(["Run", "Each layer, offset 0", "Each layer, offset 1", "Default", "Default, test"])
    for run_directory in arguments.runs:
        model = ka.training.load_run(run_directory)
        layers = range(count_attention_layers(model))
        cells = [
            ", ".join(evaluate_model(model, validation_set, layer, offset) for layer in layers) for offset in (0, 1)
        ]
        print_row([run_directory, *cells, evaluate_model(model, validation_set), evaluate_model(model, test_set)])
    baseline_cells = [
        split.format_aer([align_diagonally(*pair) for pair in split.pairs]) for split in (validation_set, test_set)
    ]
    print_row(["Diagonal baseline", "", "", *baseline_cells])


if __name__ == "__main__":
    main()
