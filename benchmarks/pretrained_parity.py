"""Compares an imported checkpoint with transformers on Multi30k's validation sentences. Exits with 1 if they differ.

    python benchmarks/pretrained_parity.py CHECKPOINT MULTI30K [--source-prefix TEXT] [--formats FORMAT ...]

It compares the teacher-forced logits, the greedy text from Keras and from each float export, and BLEU with beam 4.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from multi30k_files import read_pairs
from timing import print_header, print_row

import keras_align as ka
from keras_align.loading import load_translator

BATCH_SIZE = 25
MAX_LENGTH = 100  # bounds the time that a repeating output takes
MAX_LOGIT_DIFFERENCE = 1e-3
MIN_IDENTICAL_FRACTION = 0.99
MAX_BLEU_DIFFERENCE = 0.3


class Peer:
    """The checkpoint in transformers."""

    def __init__(self, checkpoint: str, source_prefix: str) -> None:
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
        self.model = transformers.AutoModelForSeq2SeqLM.from_pretrained(checkpoint, dtype=torch.float32)
        self.source_prefix = source_prefix

    def encode(self, sources: list[str], targets: list[str] | None = None) -> transformers.BatchEncoding:
        texts = [self.source_prefix + source for source in sources]
        return self.tokenizer(texts, text_target=targets, padding=True, return_tensors="pt")

    def translate(self, sources: list[str], beam_size: int) -> list[str]:
        options = {"num_beams": beam_size, "max_length": MAX_LENGTH + 1, "forced_eos_token_id": None}
        translations = []
        for start in range(0, len(sources), BATCH_SIZE):
            ids = self.model.generate(**self.encode(sources[start : start + BATCH_SIZE]), **options)
            translations += self.tokenizer.batch_decode(ids, skip_special_tokens=True)
        return translations


def compute_logit_difference(model: ka.Seq2Seq, peer: Peer, sources: list[str], targets: list[str]) -> float:
    batch = peer.encode(sources, targets)
    decoder_input = peer.model.prepare_decoder_input_ids_from_labels(batch["labels"])
    with torch.no_grad():
        expected = peer.model(**batch).logits.numpy()
    logits = np.asarray(model([batch["input_ids"].numpy(), decoder_input.numpy()]))
    return float(np.abs(logits - expected)[batch["labels"].numpy() != model.special_ids.pad].max())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint")
    parser.add_argument("multi30k", type=Path)
    parser.add_argument("--source-prefix", default="")
    parser.add_argument("--formats", nargs="*", default=ka.exporting.FORMATS)
    parser.add_argument("--sentences", type=int, default=200)
    arguments = parser.parse_args()
    pairs = sorted(read_pairs(arguments.multi30k, "val")[: arguments.sentences], key=lambda pair: len(pair[0]))
    sources, targets = map(list, zip(*pairs, strict=True))
    references = [[target] for target in targets]
    model = ka.models.load_pretrained(arguments.checkpoint, arguments.source_prefix)
    # Both sides get the same length limit, for the outputs that never end.
    model.search = model.search.with_changes(beam_size=1, max_length=MAX_LENGTH, max_length_ratio=None)
    peer = Peer(arguments.checkpoint, arguments.source_prefix)
    results = []

    def report(name: str, value: str, has_passed: bool) -> None:
        print_row([name, value, "pass" if has_passed else "FAIL"])
        results.append(has_passed)

    def compare_greedy(name: str, translations: list[str]) -> None:
        count = sum(actual == expected for actual, expected in zip(translations, expected_greedy, strict=True))
        report(f"Identical greedy text, {name}", f"{count}/{len(pairs)}", count >= MIN_IDENTICAL_FRACTION * len(pairs))

    print_header([arguments.checkpoint, "Value", "Result"])
    difference = compute_logit_difference(model, peer, sources[::10], targets[::10])
    report("Largest logit difference", f"{difference:.1e}", difference <= MAX_LOGIT_DIFFERENCE)
    expected_greedy = peer.translate(sources, beam_size=1)
    compare_greedy("Keras", model.translate(sources))
    bleu = ka.metrics.bleu(model.translate(sources, beam_size=4), references).score
    expected_bleu = ka.metrics.bleu(peer.translate(sources, beam_size=4), references).score
    is_close = abs(bleu - expected_bleu) <= MAX_BLEU_DIFFERENCE
    report("Beam 4 BLEU, Keras and transformers", f"{bleu:.2f}, {expected_bleu:.2f}", is_close)
    for format_name in arguments.formats:
        with tempfile.TemporaryDirectory() as directory:
            path = ka.export(model, directory, [format_name])[format_name]
            compare_greedy(format_name, load_translator(path).translate(sources))
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
