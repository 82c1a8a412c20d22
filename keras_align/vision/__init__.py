"""Pretrained image backbones, and a disk cache of their features."""

from keras_align.vision.backbones import DEFAULT_BACKBONE, load_backbone
from keras_align.vision.cache import FeatureCache

__all__ = ["DEFAULT_BACKBONE", "FeatureCache", "load_backbone"]
