"""Answers questions about images with visual attention, and compares with the same model without the image.

    pip install '.[vision]'
    python examples/visual_questions.py DAQUAR_DIRECTORY

The directory contains DAQUAR (Malinowski and Fritz, 2014): images/, train_images_list.txt, test_images_list.txt, and
all_qa_pairs.txt, in which each question about "imageN" is followed by a line of comma-separated answers.
"""

import argparse
import collections
import json
import math
import re
import sys
import textwrap
import unicodedata
from pathlib import Path
from typing import NamedTuple

import keras
import numpy as np
from matplotlib.figure import Figure

import keras_align as ka
from keras_align.runner import read_image, read_lines

WIDTH = 128
ATTENTION_UNITS = 32
DROPOUT = 0.5
BATCH_SIZE = 128
PEAK_LEARNING_RATE = 4e-3
VALIDATION_FRACTION = 0.15


class Question(NamedTuple):
    image_name: str
    words: list[str]
    answer: str  # each set of answers is one class, because only an exact match counts as correct


def build_model(channel_count: int, word_count: int, answer_count: int) -> keras.Model:
    """The question attends to the image, and the context vector is added to it (one hop of Yang et al., 2016)."""
    features = keras.Input((None, None, channel_count), name="features")
    question = keras.Input((None,), dtype="int32", name="question")
    embedded = keras.layers.Embedding(word_count, WIDTH, mask_zero=True)(question)
    query = ka.layers.LayerNorm()(keras.layers.GlobalAveragePooling1D()(embedded))
    context, attention = ka.layers.SoftAttention(ATTENTION_UNITS)(query, features, return_attention_scores=True)
    context = keras.layers.Dropout(DROPOUT)(keras.layers.BatchNormalization(momentum=0.9)(context))
    combined = keras.layers.Dropout(DROPOUT)(query + keras.layers.Dense(WIDTH, "tanh")(context))
    answer = keras.layers.Dense(answer_count, "softmax")(combined)
    return keras.Model([features, question], {"answer": answer, "attention": attention})


def read_questions(path: Path) -> list[Question]:
    texts = (unicodedata.normalize("NFC", line).lower() for line in read_lines(path))
    lines = [(line_number, text) for line_number, text in enumerate(texts, start=1) if text.strip()]
    questions = []
    for (line_number, text), (_, answer) in zip(lines[::2], [*lines[1::2], (0, "")], strict=False):
        image_match = re.search(r"\bimage\d+\b", text)
        if not image_match or not answer or "?" in answer:
            raise ka.UserError(f"{path}, line {line_number}: expected a question with an image name, then an answer.")
        words = re.findall(r"\w+", text.replace(image_match[0], "image"))
        answers = sorted({item.strip() for item in re.split("[,;\t]", answer)} - {""})
        questions.append(Question(image_match[0], words, ", ".join(answers)))
    return questions


def read_image_names(path: Path) -> set[str]:
    return {Path(name).stem.lower() for line in read_lines(path) for name in line.split()}


def read_splits(directory: Path) -> tuple[list[list[Question]], dict[str, Path]]:
    """Returns the training, validation and test questions, which share no image, and each image's path."""
    questions = read_questions(directory / "all_qa_pairs.txt")
    train_names = read_image_names(directory / "train_images_list.txt")
    test_names = read_image_names(directory / "test_images_list.txt")
    image_paths = {path.stem.lower(): path for path in sorted((directory / "images").iterdir())}
    used_names = sorted({question.image_name for question in questions})
    for name in used_names:
        if name not in image_paths or (name in train_names) == (name in test_names):
            raise ka.UserError(f"{name} must be in {directory / 'images'}, and in exactly one of the two lists.")
    train_names &= set(used_names)
    shuffled_names = np.random.default_rng(0).permutation(sorted(train_names))
    validation_names = set(shuffled_names[: round(VALIDATION_FRACTION * len(train_names))])
    splits = [
        [question for question in questions if question.image_name in names]
        for names in (train_names - validation_names, validation_names, test_names)
    ]
    if not all(splits):
        raise ka.UserError(f"{directory} has too few questions for training, validation and test splits.")
    return splits, {name: image_paths[name] for name in used_names}


def build_vocabulary(questions: list[Question]) -> dict[str, list[str]]:
    """Returns the words and answers that occur more than once, most frequent first."""
    word_counts = collections.Counter(word for question in questions for word in question.words)
    answer_counts = collections.Counter(question.answer for question in questions)
    return {
        "words": ["<padding>", "<unknown>", *(word for word, count in word_counts.most_common() if count > 1)],
        "answers": ["<other>", *(answer for answer, count in answer_counts.most_common() if count > 1)],
    }


class QuestionDataset(keras.utils.PyDataset):
    """Word id 0 is padding and 1 is unknown. Answer id 0 covers all rare answers, and never counts as correct."""

    def __init__(self, questions: list[Question], features: dict, vocabulary: dict, shuffle: bool = False) -> None:
        super().__init__()
        word_to_id = {word: index for index, word in enumerate(vocabulary["words"])}
        answer_to_id = {answer: index for index, answer in enumerate(vocabulary["answers"])}
        self.features = [features[question.image_name] for question in questions]
        self.word_ids = [[word_to_id.get(word, 1) for word in question.words] for question in questions]
        self.answer_ids = np.array([answer_to_id.get(question.answer, 0) for question in questions])
        self.order = np.arange(len(questions))
        self.shuffle = shuffle
        self.on_epoch_end()

    def __len__(self) -> int:
        return math.ceil(len(self.order) / BATCH_SIZE)

    def __getitem__(self, index: int) -> tuple:
        rows = self.order[index * BATCH_SIZE :][:BATCH_SIZE]
        features = np.stack([self.features[row] for row in rows])
        word_ids = keras.utils.pad_sequences([self.word_ids[row] for row in rows], padding="post")
        sample_weights = self.answer_ids[rows] > 0
        return (features, word_ids), self.answer_ids[rows], sample_weights

    def on_epoch_end(self) -> None:
        if self.shuffle:
            np.random.shuffle(self.order)


def train_model(dataset: QuestionDataset, vocabulary: dict, epochs: int) -> keras.Model:
    model = build_model(dataset.features[0].shape[-1], len(vocabulary["words"]), len(vocabulary["answers"]))
    classifier = keras.Model(model.inputs, model.output["answer"])
    learning_rate = keras.optimizers.schedules.CosineDecay(PEAK_LEARNING_RATE, epochs * len(dataset))
    classifier.compile(keras.optimizers.AdamW(learning_rate, weight_decay=0.1), "sparse_categorical_crossentropy")
    classifier.fit(dataset, epochs=epochs, shuffle=False, verbose=0)
    return model


def compute_accuracy(model: keras.Model, dataset: QuestionDataset) -> float:
    probabilities = np.concatenate([model(list(dataset[index][0]))["answer"] for index in range(len(dataset))])
    predicted_ids = probabilities.argmax(axis=1)
    return float(np.mean((predicted_ids == dataset.answer_ids) & (predicted_ids > 0)))


def plot_attention(
    questions: list[Question], image_paths: dict[str, Path], outputs: dict, answers: list[str], output_path: Path
) -> None:
    figure = Figure(figsize=(9, 6.2), layout="constrained")
    axes_grid = figure.subplots(2, 3, subplot_kw={"xticks": [], "yticks": []})
    for axes, question, probabilities, attention in zip(
        axes_grid.flat, questions, outputs["answer"], outputs["attention"], strict=False
    ):
        image = read_image(image_paths[question.image_name])
        extent = (0, image.width, image.height, 0)
        overlay = np.tile([1.0, 0.4, 0.0, 0.0], (*attention.shape, 1))
        overlay[..., 3] = 0.7 * attention / attention.max()
        axes.imshow(image.convert("L"), "gray", extent=extent)
        axes.imshow(overlay, extent=extent, interpolation="bilinear")
        axes.set_title(textwrap.fill(" ".join(question.words), 38), fontsize=9, parse_math=False)
        label = f"{answers[probabilities.argmax()]} (expected: {question.answer})"
        axes.set_xlabel(textwrap.fill(label, 38), fontsize=9, parse_math=False)
    figure.savefig(output_path, dpi=90)


def run_experiment(arguments: argparse.Namespace) -> None:
    (train_questions, validation_questions, test_questions), image_paths = read_splits(arguments.data)
    evaluation_splits = {"validation": validation_questions}
    if not arguments.validate:
        evaluation_splits["test"] = test_questions
    backbone = ka.vision.load_backbone(arguments.backbone)
    feature_arrays = ka.vision.FeatureCache(backbone).features(image_paths.values())
    image_features = dict(zip(image_paths, feature_arrays, strict=True))
    zero_features = dict.fromkeys(image_paths, np.zeros((1, 1, backbone.output_shape[-1]), "float32"))
    vocabulary = build_vocabulary(train_questions)

    for seed in arguments.seeds:
        for condition, features in (("without the image", zero_features), ("with the image", image_features)):
            keras.utils.set_random_seed(seed)
            train_dataset = QuestionDataset(train_questions, features, vocabulary, shuffle=True)
            model = train_model(train_dataset, vocabulary, arguments.epochs)
            accuracies = [
                f"{split} {compute_accuracy(model, QuestionDataset(questions, features, vocabulary)):.1%}"
                for split, questions in evaluation_splits.items()
            ]
            print(f"seed {seed}, {condition}: {', '.join(accuracies)}", flush=True)
    if arguments.validate:
        return

    arguments.out.mkdir(parents=True, exist_ok=True)
    plotted_questions = test_questions[:: max(1, len(test_questions) // 6)][:6]
    outputs = model.predict(QuestionDataset(plotted_questions, image_features, vocabulary), verbose=0)
    plot_attention(plotted_questions, image_paths, outputs, vocabulary["answers"], arguments.out / "attention.png")
    (arguments.out / "vocabulary.json").write_text(json.dumps(vocabulary))
    question = keras.Input((None,), dtype="int32", name="question")
    end_to_end_model = keras.Model([backbone.input, question], model([backbone.output, question]))
    print("Wrote", *ka.export(end_to_end_model, arguments.out, arguments.formats).values(), "and attention.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="the DAQUAR directory")
    parser.add_argument("--out", type=Path, default=Path("exports/visual-questions"))
    parser.add_argument("--backbone", default=ka.vision.DEFAULT_BACKBONE)
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0], help="the model of the last seed is exported")
    parser.add_argument("--formats", nargs="+", choices=ka.exporting.FORMATS, default=ka.exporting.FORMATS)
    parser.add_argument("--validate", action="store_true", help="evaluate on the validation split only; do not export")
    arguments = parser.parse_args()
    if arguments.epochs < 1:
        parser.error("--epochs must be at least 1")
    try:
        run_experiment(arguments)
    except (ka.UserError, OSError, ImportError) as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
