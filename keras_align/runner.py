"""The public names for running an ONNX or LiteRT export."""

from keras_align.runtime.captioner import Caption, Captioner
from keras_align.runtime.images import read_image
from keras_align.runtime.lines import read_lines
from keras_align.runtime.translator import Translation, Translator

__all__ = ["Caption", "Captioner", "Translation", "Translator", "read_image", "read_lines"]
