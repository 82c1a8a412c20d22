"""Trains a small translator, and exports it for TF Serving with string inputs and outputs.

    python examples/export_for_serving.py [OUTPUT_DIRECTORY]

Each run adds a new version directory. docs/guides/tf-serving.md shows how to serve the result.
"""

import sys

import keras
import tensorflow as tf
import tensorflow_text  # noqa: F401  (registers the tokenizer's ops, which the standard TF Serving build includes)

import keras_align as ka

EPOCHS = 10

output_directory = sys.argv[1] if len(sys.argv) > 1 else "exports/dates"
keras.utils.set_random_seed(0)

pairs = ka.data.date_pairs(4000)
tokenizer = ka.Tokenizer.learn((sentence for pair in pairs for sentence in pair), vocabulary_size=400)
dataset = ka.data.EncodedCorpus(pairs, tokenizer).dataset(batch_tokens=512)
model = ka.models.build("transformer", tokenizer, width=64, num_layers=1, intermediate_dim=64, dropout=0.0)
learning_rate = keras.optimizers.schedules.CosineDecay(5e-3, EPOCHS * len(dataset))
model.compile(keras.optimizers.Adam(learning_rate))
model.fit(dataset, epochs=EPOCHS, shuffle=False, verbose=2)

version_directory = ka.export(model, output_directory, formats=["saved_model"])["saved_model"]
saved_model = tf.saved_model.load(str(version_directory))
outputs = saved_model.signatures["serving_default"](text=tf.constant(["14 July 1989"]))
print(version_directory, outputs["translation"].numpy())
