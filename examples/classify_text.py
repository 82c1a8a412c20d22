"""Trains a text classifier with attention pooling, compares it with mean pooling, and plots its per-word weights.

    python -m nltk.downloader -d data sentence_polarity
    python examples/classify_text.py data/corpora/sentence_polarity/rt-polarity.{neg,pos}

Each file holds the texts of one class, one per line. A random tenth is the validation set, and another the test set.
"""

import argparse
import collections
import json
from pathlib import Path

import keras
import numpy as np

import keras_align as ka

MAX_LENGTH = 60
MAX_VOCABULARY_SIZE = 10_000
EMBEDDING_WIDTH = 32
UNKNOWN_ID = 1
PLOT_COUNT = 3


def read_texts(paths: list[Path]) -> tuple[list[list[str]], np.ndarray]:
    """Returns the words of each non-blank line, and the index of its file."""
    texts = []
    labels = []
    for label, path in enumerate(paths):
        lines = [line for line in path.read_text("utf-8", errors="replace").split("\n") if line.strip()]
        texts += [line.lower().split()[:MAX_LENGTH] for line in lines]
        labels += [label] * len(lines)
    return texts, np.array(labels)


def build_models(vocabulary_size: int, class_count: int, use_attention: bool) -> tuple[keras.Model, keras.Model]:
    """Returns the model to train, and one with the same weights and named outputs to export."""
    ids = keras.Input((None,), dtype="int32", name="ids")
    words = keras.layers.Embedding(vocabulary_size, EMBEDDING_WIDTH, mask_zero=True)(ids)
    words = keras.layers.Dropout(0.5)(words)
    outputs = {}
    if use_attention:
        pooled, outputs["word_weights"] = ka.layers.AttentionPooling()(words, return_attention_scores=True)
    else:
        pooled = keras.layers.GlobalAveragePooling1D()(words)
    outputs["probabilities"] = keras.layers.Dense(class_count, activation="softmax")(pooled)
    return keras.Model(ids, outputs["probabilities"]), keras.Model(ids, outputs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("class_files", type=Path, nargs="+", help="one UTF-8 text file per class")
    parser.add_argument("--output-directory", type=Path, default=Path("text_classifier"))
    parser.add_argument("--formats", nargs="+", default=["saved_model", "onnx", "litert"])
    parser.add_argument("--epochs", type=int, default=20, help="the maximum; training stops early on validation loss")
    arguments = parser.parse_args()

    texts, labels = read_texts(arguments.class_files)
    if len(set(labels)) < 2 or len(texts) < 10:
        parser.error(f"class_files must contain at least 2 classes and 10 texts. Received: {len(texts)} texts")
    shuffled_indices = np.random.default_rng(0).permutation(len(texts))
    test, validation, train = np.split(shuffled_indices, [len(texts) // 10, len(texts) // 5])
    word_counts = collections.Counter(word for index in train for word in texts[index])
    vocabulary = ["<pad>", "<unk>", *(word for word, _ in word_counts.most_common(MAX_VOCABULARY_SIZE - 2))]
    word_ids = {word: index for index, word in enumerate(vocabulary) if index > UNKNOWN_ID}
    ids = keras.utils.pad_sequences([[word_ids.get(word, UNKNOWN_ID) for word in x] for x in texts], padding="post")

    for name in ("mean", "attention"):
        keras.utils.set_random_seed(0)
        model, inference_model = build_models(len(vocabulary), len(arguments.class_files), name == "attention")
        model.compile(keras.optimizers.Adam(2e-3), "sparse_categorical_crossentropy")
        model.fit(
            ids[train],
            labels[train],
            batch_size=128,
            epochs=arguments.epochs,
            validation_data=(ids[validation], labels[validation]),
            callbacks=[keras.callbacks.EarlyStopping(patience=2, restore_best_weights=True)],
            verbose=0,
        )
        outputs = inference_model.predict_on_batch(ids[test])
        predictions = outputs["probabilities"].argmax(axis=1)
        print(f"{name} pooling: test accuracy {np.mean(predictions == labels[test]):.1%} on {len(test)} texts")

    directory = arguments.output_directory
    ka.export(inference_model, directory, arguments.formats)
    (directory / "vocabulary.json").write_text(json.dumps(vocabulary))
    for row, index in enumerate(test[:PLOT_COUNT]):
        class_name = arguments.class_files[predictions[row]].name
        weights = outputs["word_weights"][row : row + 1]
        ka.plots.plot_alignment(weights, texts[index], [class_name], directory / f"word_weights_{row}.png")
    print(f"The exports, the vocabulary and the plots are in {directory}")


if __name__ == "__main__":
    main()
