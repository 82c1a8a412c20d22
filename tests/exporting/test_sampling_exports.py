"""Every runtime draws the same sample as Keras from the same seed, with the model's distribution."""

import subprocess
import sys

import numpy as np
import pytest

import keras_align as ka
from keras_align.loading import load_captioner, load_translator
from keras_align.runtime.seeds import create_row_seeds
from support.commands import assert_one_line_error, invoke_command, invoke_successfully
from support.runtimes import FORMATS, load_export, run_export
from support.search_reference import (
    assert_frequencies_match,
    build_model,
    compute_sampling_distribution,
    get_shortlist_model,
    is_allowed,
    predict_next_token,
)
from support.served_models import IMAGE_SIDE, get_captioner, get_translator, make_image_file, make_text_request

pytestmark = pytest.mark.xdist_group("sampling_exports")

SOURCE = [3, 7, 4]
CONSTRAINTS = {"min_length": 3, "no_repeat_ngram_size": 2}
LINES = ["a dog runs", "a dog runs", "", "Two cats sleep. Two cats sleep.", "a mat"]


@pytest.fixture(scope="module")
def text_model():
    model = get_translator(split_sentences=True)
    return model.with_changes(search=model.search.with_changes(temperature=0.8, top_p=0.9, **CONSTRAINTS))


@pytest.fixture(scope="module")
def text_paths(text_model, tmp_path_factory):
    return ka.export(
        text_model, tmp_path_factory.mktemp("text"), ["saved_model", "onnx"], sample=np.int32([SOURCE] * 8)
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("has_shortlist", "options", "static_shape"),
    [
        (False, {"temperature": 0.2, "top_p": 0.9}, None),
        (False, {"temperature": 0.3, "top_k": 20, "top_p": 0.9}, {"source": (64, 4)}),
        (True, {"temperature": 0.3}, None),
    ],
)
def test_frequencies_match_the_model_in_every_runtime(has_shortlist, options, static_shape, tmp_path):
    model = get_shortlist_model() if has_shortlist else build_model(vocabulary_size=300)
    ka.export(model, tmp_path, max_length=4, static_shape=static_shape, **options, **CONSTRAINTS)
    inputs = {"source": np.tile(np.int32([*SOURCE, 0]), (8192, 1)), "seed": np.arange(-4096, 4096, dtype=np.int32)}
    candidates = model.head.allowed(SOURCE) if has_shortlist else range(300)
    allowed = np.array([token in candidates and is_allowed([], token, **CONSTRAINTS) for token in range(300)])
    probabilities = compute_sampling_distribution(predict_next_token(SOURCE, [], model)[0], allowed, **options)
    keras_ids = model.generate(inputs["source"], seed=inputs["seed"], max_length=4, **options, **CONSTRAINTS)["ids"]
    assert_frequencies_match(keras_ids[:, 0, 0], probabilities)
    for format_name in FORMATS:
        run = load_export(tmp_path, format_name)
        batches = [{name: x[start : start + 64] for name, x in inputs.items()} for start in range(0, 8192, 64)]
        ids = np.concatenate([run(batch)["ids"] for batch in batches])
        assert_frequencies_match(ids[:, 0, 0], probabilities)
        # A rounding error changes a token only if the random number is within it of a boundary.
        assert (ids != keras_ids).any(axis=(1, 2)).mean() < 0.002


@pytest.mark.integration
def test_a_seed_gives_the_same_text_through_every_interface(text_model, text_paths):
    expected = text_model.translate(LINES, seed=7)
    assert expected[0] != expected[1]
    assert text_model.translate(LINES, seed=7, batch_size=1) == expected
    assert text_model.translate(LINES) != text_model.translate(LINES)
    for path in text_paths.values():
        assert [result.text for result in load_translator(path).stream(LINES, lines_at_once=2, seed=7)] == expected
    request = {**make_text_request(*LINES), "seed": create_row_seeds(7, len(LINES))}
    response = run_export(text_paths["onnx"].parent, "saved_model", request)
    assert [text.decode() for text in response["translation"]] == expected
    assert (text_paths["saved_model"] / "batching_params.pbtxt").exists()


@pytest.mark.integration
def test_the_command_and_the_runner_take_a_seed(text_paths):
    model_path = text_paths["onnx"]
    text = "\n".join(LINES)
    expected = "".join(f"{line}\n" for line in load_translator(model_path).translate(LINES, seed=7))
    assert invoke_successfully("translate", model_path, "--seed", 7, "--top-p", 0.9, input=text).stdout == expected
    command = [sys.executable, model_path.with_name("runner.py"), model_path, "--seed", "7"]
    assert subprocess.run(command, input=text, capture_output=True, encoding="utf-8", check=True).stdout == expected
    assert_one_line_error(invoke_command("translate", model_path, "--top-p", 0.5, input=text), "with top_p 0.9")
    assert_one_line_error(invoke_command("translate", model_path, "--beam", 1, input=text), "with sampling")


@pytest.mark.slow
def test_captioner_samples_the_same_captions_in_every_format(tmp_path):
    model_path = tmp_path / "model.keras"
    get_captioner(with_regions=False).with_changes(metadata={"image_side": IMAGE_SIDE}).save(model_path)
    image_path = tmp_path / "image.png"
    image_path.write_bytes(make_image_file())
    invoke_successfully("export", model_path, "--out", tmp_path / "export", "--top-k", 20)
    expected = load_captioner(model_path, top_k=20).caption([image_path] * 3, seed=1)
    assert len(set(expected)) == 3
    for name in ("saved_model", "model.onnx", "model.tflite"):
        result = invoke_successfully("caption", tmp_path / "export" / name, *[image_path] * 3, "--seed", 1)
        assert result.stdout == "".join(f"{image_path}\t{caption}\n" for caption in expected)


@pytest.mark.slow
@pytest.mark.parametrize("static_shape", [None, (2, 8)])
def test_constrained_beam_search_is_the_same_in_every_runtime(static_shape, tmp_path):
    model = get_shortlist_model()
    options = {"beam_size": 3, "max_length": 8, "min_length": 8, "no_repeat_ngram_size": 2}
    ka.export(model, tmp_path, static_shape=static_shape, **options)
    source = np.int32([[*SOURCE, 0, 0, 0, 0, 0], [5] * 8])
    expected = model.generate(source, **options)["ids"]
    assert all(is_allowed(ids[:-1], ids[-1], 8, 2) for ids in expected[:, 0].tolist())
    for format_name in FORMATS:
        np.testing.assert_array_equal(run_export(tmp_path, format_name, {"source": source})["ids"], expected)
