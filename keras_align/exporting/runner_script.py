"""Translates or captions with an ONNX or LiteRT export of a keras_align model, without TensorFlow.

pip install -r requirements-onnx.txt  # or requirements-litert.txt for model.tflite
python runner.py model.onnx < source.txt > translated.txt
python runner.py model.onnx photo.jpg
"""

import sys
from pathlib import Path

# The runtime package is beside this file, whose directory is not on the path if it is imported by its location.
sys.path.append(str(Path(__file__).resolve().parent))

from keras_align_runtime.captioner import Caption, Captioner
from keras_align_runtime.command import main
from keras_align_runtime.errors import InvalidItemsError
from keras_align_runtime.images import read_image
from keras_align_runtime.lines import read_lines
from keras_align_runtime.translator import Translation, Translator

__all__ = ["Caption", "Captioner", "InvalidItemsError", "Translation", "Translator", "read_image", "read_lines"]

if __name__ == "__main__":
    main()
