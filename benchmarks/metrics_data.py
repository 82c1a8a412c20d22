"""Reads the caption datasets that the metric benchmarks share. Each reader returns five captions per image."""

from pathlib import Path

from keras_align.metrics.corpus_reader import read_references


def read_coco_captions(data_directory: Path) -> list[list[str]]:
    images = read_references([data_directory / "coco_captions/annotations/captions_val2017.json"])
    return [captions[:5] for captions in images]


def read_flickr8k_captions(data_directory: Path) -> list[list[str]]:
    return read_references([data_directory / "flickr8k_text/Flickr8k.token.txt"])


def split_first_caption(images: list[list[str]]) -> tuple[list[str], list[list[str]]]:
    """Returns each image's first caption as its hypothesis, and the other captions as its references."""
    return [captions[0] for captions in images], [captions[1:] for captions in images]


def build_pycocoevalcap_inputs(images: list[list[str]]) -> tuple[dict[int, list[str]], dict[int, list[str]]]:
    """Returns the references and hypotheses of `split_first_caption` in pycocoevalcap's format."""
    hypotheses, references = split_first_caption(images)
    return dict(enumerate(references)), {index: [caption] for index, caption in enumerate(hypotheses)}
