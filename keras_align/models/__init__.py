"""`Seq2Seq`, and one builder per architecture."""

from keras_align.models.captioners.backbone import with_backbone, without_backbone
from keras_align.models.mask_layers import MaskOf
from keras_align.models.pretrained.importing import load_pretrained
from keras_align.models.registry import CAPTIONERS, TRANSLATORS, build
from keras_align.models.seq2seq import Seq2Seq
from keras_align.models.shortlist import with_shortlist
from keras_align.models.sizes import PRESETS, Size
from keras_align.runtime.metadata import Metadata
from keras_align.runtime.source_spec import SourceKind, SourceSpec

__all__ = [
    "CAPTIONERS",
    "PRESETS",
    "TRANSLATORS",
    "MaskOf",
    "Metadata",
    "Seq2Seq",
    "Size",
    "SourceKind",
    "SourceSpec",
    "build",
    "load_pretrained",
    "with_backbone",
    "with_shortlist",
    "without_backbone",
]
