"""Trains an attention pooling head on a frozen KerasHub backbone, and compares it with mean pooling.

    python -m nltk.downloader -d data sentence_polarity
    python examples/pretrained_text_head.py data/corpora/sentence_polarity/rt-polarity.{neg,pos}

Each file holds the texts of one class, one per line. Needs the `vision` extra, which installs KerasHub.
"""

import argparse
from pathlib import Path

import keras
import keras_hub
import numpy as np

import keras_align as ka

DEFAULT_PRESET = "hf://distilbert/distilbert-base-uncased"
MAX_LENGTH = 40
BATCH_SIZE = 32


def read_texts(paths: list[Path], max_count: int) -> tuple[list[str], np.ndarray]:
    """Returns up to `max_count` non-blank lines in random order, and the index of each one's file."""
    examples = [
        (line, label)
        for label, path in enumerate(paths)
        for line in path.read_text("utf-8", errors="replace").split("\n")
        if line.strip()
    ]
    indices = np.random.default_rng(0).permutation(len(examples))[:max_count]
    return [examples[index][0] for index in indices], np.array([examples[index][1] for index in indices])


def build_head(width: int, class_count: int, pooling: keras.Layer) -> keras.Model:
    features = keras.Input((None, width))
    padding_mask = keras.Input((None,), dtype="bool")
    # A KerasHub backbone attaches no Keras mask to its output, so without `mask` the padding would be pooled too.
    pooled = pooling(features, mask=padding_mask)
    return keras.Model([features, padding_mask], keras.layers.Dense(class_count)(pooled))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("class_files", type=Path, nargs="+", help="one UTF-8 text file per class")
    parser.add_argument("--preset", default=DEFAULT_PRESET, help="a KerasHub text encoder's name or directory")
    parser.add_argument("--output-directory", type=Path, default=Path("pretrained_text_head"))
    parser.add_argument("--formats", nargs="+", default=["onnx"])
    parser.add_argument("--max-texts", type=int, default=600, help="split 3:1:2 into training, validation and test")
    parser.add_argument("--epochs", type=int, default=40, help="the maximum; training stops early on validation loss")
    arguments = parser.parse_args()

    texts, labels = read_texts(arguments.class_files, arguments.max_texts)
    if len(set(labels)) < 2 or len(texts) < 6:
        parser.error(f"class_files must contain at least 2 classes and 6 texts. Received: {len(texts)} texts")
    train, validation, test = np.split(np.arange(len(texts)), [len(texts) // 2, len(texts) * 2 // 3])
    preprocessor = keras_hub.models.TextClassifierPreprocessor.from_preset(arguments.preset, sequence_length=MAX_LENGTH)
    backbone = keras_hub.models.Backbone.from_preset(arguments.preset)
    backbone.trainable = False
    inputs = {name: np.asarray(values) for name, values in preprocessor(texts).items()}
    mask = inputs["padding_mask"].astype(bool)
    features = backbone.predict(inputs, BATCH_SIZE, verbose=0)  # computed once, because the backbone is frozen

    attention = ka.layers.AttentionPooling(units=32, num_heads=4)
    for name, pooling in {"mean": keras.layers.GlobalAveragePooling1D(), "attention": attention}.items():
        keras.utils.set_random_seed(0)
        head = build_head(features.shape[-1], len(arguments.class_files), pooling)
        head.compile(keras.optimizers.Adam(2e-3), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        head.fit(
            [features[train], mask[train]],
            labels[train],
            batch_size=BATCH_SIZE,
            epochs=arguments.epochs,
            validation_data=([features[validation], mask[validation]], labels[validation]),
            callbacks=[keras.callbacks.EarlyStopping(patience=4, restore_best_weights=True)],
            verbose=0,
        )
        predictions = head.predict_on_batch([features[test], mask[test]]).argmax(axis=1)
        print(f"{name} pooling: test accuracy {np.mean(predictions == labels[test]):.1%} on {len(test)} texts")

    logits = head([backbone.output, keras.ops.cast(backbone.input["padding_mask"], "bool")])
    model = keras.Model(backbone.input, {"logits": logits})
    model.compile(loss=head.loss)  # makes `ka.export` verify the int8 output as class logits
    sample = {name: values[validation[:BATCH_SIZE]] for name, values in inputs.items()}
    directory = arguments.output_directory
    ka.export(model, directory, arguments.formats, sample=sample, quantize="int8")

    index = test[0]
    _, weights = attention(features[[index]], x_mask=mask[[index]], return_attention_scores=True)
    tokens = [preprocessor.tokenizer.id_to_token(int(token_id)) for token_id in inputs["token_ids"][index, mask[index]]]
    head_names = [f"head {head_index}" for head_index in range(attention.num_heads)]
    ka.plots.plot_alignment(np.asarray(weights[0]), tokens, head_names, directory / "token_weights.png")
    print(f"The export and the plot are in {directory}")


if __name__ == "__main__":
    main()
