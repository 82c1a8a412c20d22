"""Verified exports to SavedModel, ONNX and LiteRT."""

from keras_align.errors import ExportError
from keras_align.exporting.api import FORMATS, export
from keras_align.exporting.validation import QUANTIZATIONS

__all__ = ["FORMATS", "QUANTIZATIONS", "ExportError", "export"]
