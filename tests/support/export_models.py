"""Small models and helpers that the export tests share."""

import keras

import keras_align as ka


def build_classifier(width=8):
    keras.utils.set_random_seed(0)
    words = keras.Input((None,), dtype="int32", name="Words")
    x = ka.layers.SinusoidalEncoding()(keras.layers.Embedding(50, width, mask_zero=True)(words))
    block = ka.layers.TransformerEncoderBlock(2, width, name="block")
    x, scores = block(x, return_attention_scores=True)
    topic = keras.layers.Dense(3, name="topic")(keras.layers.GlobalAveragePooling1D()(x))
    return keras.Model(words, [topic, scores, x])


def build_dense_model(seed=0):
    keras.utils.set_random_seed(seed)
    x = keras.Input((3,), name="x")
    return keras.Model(x, keras.layers.Dense(2, name="y")(x))


def read_tree(directory):
    """Returns the content of each file below `directory`, and `None` for each subdirectory, by relative path."""
    return {
        path.relative_to(directory).as_posix(): path.read_bytes() if path.is_file() else None
        for path in directory.rglob("*")
    }
