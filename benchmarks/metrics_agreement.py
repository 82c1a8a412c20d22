"""Compares the caption metrics with pycocoevalcap's, scoring each image's first caption against the other four.

python benchmarks/metrics_agreement.py DATA
"""

import argparse
from pathlib import Path

import numpy as np
from metrics_data import build_pycocoevalcap_inputs, read_coco_captions, read_flickr8k_captions, split_first_caption
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.meteor.meteor import Meteor
from pycocoevalcap.rouge.rouge import Rouge
from pycocoevalcap.tokenizer.ptbtokenizer import PTBTokenizer

from keras_align import metrics


def compute_official_scores(images: list[list[str]]) -> dict[str, tuple[float, list[float]]]:
    """Returns each metric's corpus score and sentence scores."""
    inputs = build_pycocoevalcap_inputs(images)
    bleu_by_order = zip(*Bleu().compute_score(*inputs, verbose=0), strict=True)
    scores = {f"BLEU-{order}": result for order, result in enumerate(bleu_by_order, start=1)}
    for name, scorer_class in {"CIDEr-D": Cider, "ROUGE-L": Rouge, "METEOR": Meteor}.items():
        scores[name] = scorer_class().compute_score(*inputs)
    return scores


def compute_scores(images: list[list[str]], tokenized: bool) -> dict[str, metrics.Score]:
    hypotheses, references = split_first_caption(images)
    bleu_by_order = metrics.coco_bleu(hypotheses, references, tokenized=tokenized)
    return {
        **{f"BLEU-{order}": result for order, result in bleu_by_order.items()},
        "CIDEr-D": metrics.cider(hypotheses, references, tokenized=tokenized),
        "ROUGE-L": metrics.rouge_l(hypotheses, references, tokenized=tokenized),
        "METEOR": metrics.meteor(hypotheses, references, tokenized=tokenized),
    }


def compare_scorers(dataset_name: str, images: list[list[str]]) -> None:
    entries = {index: [{"caption": caption} for caption in captions] for index, captions in enumerate(images)}
    tokenized_images = list(PTBTokenizer().tokenize(entries).values())
    is_equal = np.array([list(map(metrics.tokenize_caption, captions)) for captions in images]) == tokenized_images
    print(f"\n{dataset_name}: {len(images)} images; {is_equal.sum()} of {is_equal.size} captions tokenized identically")
    print("metric    official keras_align  relative error, raw text  maximum absolute error, tokenized")
    raw_text_scores = compute_scores(images, tokenized=False)
    tokenized_scores = compute_scores(tokenized_images, tokenized=True)
    for name, (corpus_score, sentence_scores) in compute_official_scores(tokenized_images).items():
        expected = 100 * np.array([corpus_score, *sentence_scores])
        actual = np.array([tokenized_scores[name].score, *tokenized_scores[name].sentences])
        max_error = np.abs(actual - expected).max()
        raw_text_score = raw_text_scores[name].score
        relative_error = abs(raw_text_score / expected[0] - 1)
        print(f"{name:8} {expected[0]:9.4f} {raw_text_score:11.4f} {relative_error:25.4%} {max_error:34.1e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a directory with coco_captions/ and flickr8k_text/")
    data_directory = parser.parse_args().data
    compare_scorers("COCO", read_coco_captions(data_directory))
    compare_scorers("Flickr8k", read_flickr8k_captions(data_directory))


if __name__ == "__main__":
    main()
