"""Composes attention layers with built-in Keras layers, trains with `fit`, and prints the attention weights.

The task: given an index, return the number at that index of a padded list.

    python examples/compose_layers.py
"""

import keras
import numpy as np

import keras_align as ka

EXAMPLE_COUNT = 4000
MAX_LENGTH = 6

keras.utils.set_random_seed(0)

numbers = keras.Input((None,), dtype="int32", name="numbers")
index = keras.Input((), dtype="int32", name="index")
embedded_numbers = keras.layers.Embedding(10, 32, "he_normal", mask_zero=True)(numbers)
memory = ka.layers.SinusoidalEncoding()(embedded_numbers)
memory = ka.layers.TransformerEncoderBlock(num_heads=2, intermediate_dim=64, dropout=0.0)(memory)
query = keras.layers.Embedding(MAX_LENGTH, 16, "he_normal")(index)
context, attention = ka.layers.BahdanauAttention(units=32)(query, memory, return_attention_scores=True)
model = keras.Model([numbers, index], keras.layers.Dense(10)(context))

lengths = np.random.randint(1, MAX_LENGTH + 1, EXAMPLE_COUNT)
padded_lists = np.random.randint(1, 10, (EXAMPLE_COUNT, MAX_LENGTH)) * (np.arange(MAX_LENGTH) < lengths[:, None])
indices = np.random.randint(0, lengths)
labels = padded_lists[np.arange(EXAMPLE_COUNT), indices]
loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
model.compile(keras.optimizers.Adam(5e-3), loss, metrics=["accuracy"])
history = model.fit([padded_lists, indices], labels, epochs=6, batch_size=64, validation_split=0.1, verbose=0)
print(f"validation accuracy: {history.history['val_accuracy'][-1]:.2f}")

attention_model = keras.Model(model.inputs, attention)
weights = attention_model.predict([np.array([[7, 3, 9, 4, 0, 0]]), np.array([2])], verbose=0)
print("attention over 7 3 9 4 and two padding positions, for index 2:", weights[0].round(2))
