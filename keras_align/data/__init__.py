"""Readers of parallel text, captions and regions, and batches for training."""

from keras_align.data.captions.reader import CaptionedImage, CaptionSplits, read_captions
from keras_align.data.dates import date_pairs
from keras_align.data.examples import Examples
from keras_align.data.regions.reader import read_regions
from keras_align.data.regions.region_file import RegionFile, Regions
from keras_align.data.regions.region_inputs import RegionInputs
from keras_align.data.regions.relations import read_relations, relation_class_ids
from keras_align.data.text.corpus import EncodedCorpus
from keras_align.data.text.lexicon import Lexicon, learn_lexicon
from keras_align.data.text.parallel_text import ParallelTable, ParallelText

__all__ = [
    "CaptionSplits",
    "CaptionedImage",
    "EncodedCorpus",
    "Examples",
    "Lexicon",
    "ParallelTable",
    "ParallelText",
    "RegionFile",
    "RegionInputs",
    "Regions",
    "date_pairs",
    "learn_lexicon",
    "read_captions",
    "read_regions",
    "read_relations",
    "relation_class_ids",
]
