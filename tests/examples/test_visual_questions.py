import json
import re

import keras
import numpy as np
import pytest
from PIL import Image

from support.runtimes import run_export

COLORS = {"red": (255, 0, 0), "green": (0, 255, 0), "blue": (0, 0, 255)}
QUESTION = "what color is the box in the image"


def write_dataset(directory):
    """Writes 60 images of a colored box in DAQUAR's layout, and returns their pixels."""
    (directory / "images").mkdir()
    lines = []
    images = np.zeros((60, 16, 16, 3), np.uint8)
    for index, pixels in enumerate(images):
        color_name = list(COLORS)[index % 3]
        top = 8 * (index % 2)
        pixels[top : top + 8, :8] = COLORS[color_name]
        Image.fromarray(pixels).save(directory / "images" / f"image{index}.png")
        lines += [f"{QUESTION}{index} ?", color_name] * 5
    (directory / "all_qa_pairs.txt").write_text("\n".join(lines))
    for split, indices in (("train", range(48)), ("test", range(48, 60))):
        (directory / f"{split}_images_list.txt").write_text("".join(f"image{index}\n" for index in indices))
    return images


@pytest.mark.slow
@pytest.mark.integration
def test_model_uses_the_image_and_its_export_answers_from_pixels(run_example, tmp_path):
    images = write_dataset(tmp_path)
    keras.Sequential([keras.Input((16, 16, 3)), keras.layers.AveragePooling2D(8)]).save(tmp_path / "pool.keras")

    options = ["--backbone", "pool.keras", "--out", "out", "--formats", "onnx", "--epochs", "15"]
    stdout = run_example("visual_questions.py", ".", *options)
    assert re.findall(r"test (\S+)%", stdout) == ["33.3", "100.0"]
    assert (tmp_path / "out" / "attention.png").exists()

    vocabulary = json.loads((tmp_path / "out" / "vocabulary.json").read_text())
    word_ids = [vocabulary["words"].index(word) for word in QUESTION.split()]
    inputs = {"image": images[-3:], "question": np.array([word_ids] * 3, np.int32)}
    outputs = run_export(tmp_path / "out", "onnx", inputs)
    assert [vocabulary["answers"][answer_id] for answer_id in outputs["answer"].argmax(1)] == list(COLORS)
    assert outputs["attention"].shape == (3, 2, 2)


def test_question_without_an_answer_is_reported(run_example, tmp_path):
    lines = [f"{QUESTION}0 ?", "red", f"{QUESTION}1 ?", f"{QUESTION}2 ?", "blue"]
    (tmp_path / "all_qa_pairs.txt").write_text("\n".join(lines))
    with pytest.raises(SystemExit, match="line 3: expected a question"):
        run_example("visual_questions.py", ".")
