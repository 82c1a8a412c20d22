"""Converts a custom model to ONNX, and runs it with only ONNX Runtime, at any batch size and length.

python examples/convert_to_onnx.py [OUTPUT_DIRECTORY]
"""

import sys

import keras
import numpy as np
import onnxruntime

import keras_align as ka

output_directory = sys.argv[1] if len(sys.argv) > 1 else "exports/classifier"

words = keras.Input((None,), dtype="int32", name="words")
x = keras.layers.Embedding(1000, 64, mask_zero=True)(words)
x = ka.layers.SinusoidalEncoding()(x)
x = ka.layers.TransformerEncoderBlock(num_heads=4, intermediate_dim=128, activation="gelu")(x)
x = keras.layers.GlobalAveragePooling1D()(x)
model = keras.Model(words, keras.layers.Dense(5, name="topic")(x))

onnx_path = ka.export(model, output_directory, formats=["onnx"])["onnx"]

batch = np.array([[12, 7, 431, 88], [5, 902, 0, 0]], np.int32)
(topic_logits,) = onnxruntime.InferenceSession(onnx_path).run(["topic"], {"words": batch})
print(f"{onnx_path}: maximum absolute difference from Keras {np.abs(topic_logits - model(batch)).max():.1e}")
