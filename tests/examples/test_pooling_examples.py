import json
import re

import numpy as np
import pytest

from support.runtimes import run_export

pytestmark = [pytest.mark.integration, pytest.mark.slow]

CLASS_WORDS = ("terrible", "wonderful")
FILLER_WORDS = ("the", "film", "story", "was", "and", "this")
ARGUMENTS = (*CLASS_WORDS, "--output-directory", "output", "--formats", "onnx")


def write_class_files(directory, texts_per_class):
    """Writes texts in which one word determines the class."""
    rng = np.random.default_rng(0)
    for class_word in CLASS_WORDS:
        texts = [[class_word, *rng.choice(FILLER_WORDS, rng.integers(1, 5))] for _ in range(texts_per_class)]
        (directory / class_word).write_text("\n".join(" ".join(rng.permutation(words)) for words in texts))


def parse_accuracies(output):
    return {name: float(accuracy) for name, accuracy in re.findall(r"(\w+) pooling: test accuracy (\S+)%", output)}


def test_text_classifier_weights_the_word_that_determines_the_class(run_example, tmp_path):
    write_class_files(tmp_path, 400)
    assert parse_accuracies(run_example("classify_text.py", *ARGUMENTS)) == {"mean": 100, "attention": 100}
    directory = tmp_path / "output"
    vocabulary = json.loads((directory / "vocabulary.json").read_text())
    texts = ["the film was terrible <pad>", "this wonderful story <pad> <pad>"]
    ids = np.array([[vocabulary.index(word) for word in text.split()] for text in texts], "int32")
    outputs = run_export(directory, "onnx", {"ids": ids})
    assert outputs["probabilities"].argmax(axis=1).tolist() == [0, 1]
    assert outputs["word_weights"].argmax(axis=1).tolist() == [3, 1]
    assert (directory / "word_weights_0.png").exists()


@pytest.mark.vision
def test_pretrained_head_exports_in_int8_and_ignores_padding(run_example, tmp_path):
    write_class_files(tmp_path, 48)
    accuracies = parse_accuracies(run_example("pretrained_text_head.py", *ARGUMENTS))
    assert accuracies.keys() == {"mean", "attention"}
    assert accuracies["attention"] > 90
    directory = tmp_path / "output"
    # "[CLS] terrible film [SEP]" and "[CLS] wonderful film [SEP]", each padded with the other's class word.
    token_ids = np.array([[101, 6659, 2143, 102] + [6919] * 20, [101, 6919, 2143, 102] + [6659] * 20], "int32")
    padding_mask = np.tile(np.arange(24) < 4, (2, 1)).astype("int32")
    logits = run_export(directory, "onnx", {"token_ids": token_ids, "padding_mask": padding_mask})["logits"]
    assert logits.argmax(axis=1).tolist() == [0, 1]
    assert (directory / "token_weights.png").exists()
