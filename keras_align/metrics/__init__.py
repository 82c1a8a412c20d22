"""Metrics that match the published scorers. Every score is scaled by 100."""

from keras_align.metrics.alignment_error_rate import aer, read_alignments
from keras_align.metrics.caption_bleu import coco_bleu
from keras_align.metrics.cider_d import DocumentFrequencies, cider
from keras_align.metrics.coco_tokenizer import tokenize_caption
from keras_align.metrics.official_meteor import meteor
from keras_align.metrics.rouge import rouge_l
from keras_align.metrics.scene_graphs.notation import read_scene_graph
from keras_align.metrics.scene_graphs.parser import parse_captions
from keras_align.metrics.scene_graphs.scoring import spice
from keras_align.metrics.score import Score
from keras_align.metrics.translation_bleu import bleu

__all__ = [
    "DocumentFrequencies",
    "Score",
    "aer",
    "bleu",
    "cider",
    "coco_bleu",
    "meteor",
    "parse_captions",
    "read_alignments",
    "read_scene_graph",
    "rouge_l",
    "spice",
    "tokenize_caption",
]
