"""`train`, then `export`, `translate` and `align`, on one small translator."""

import dataclasses
import json

import keras
import pytest

import keras_align as ka
from keras_align.data.dates import date_pairs
from keras_align.exporting.functions import GenerationFunction
from keras_align.loading import load_translator
from keras_align.runtime.manifest import Manifest
from keras_align.runtime.translator import Translator
from support.commands import assert_one_line_error, invoke_command, invoke_successfully

pytestmark = [pytest.mark.integration, pytest.mark.xdist_group("translator_run")]
SOURCE_TEXT = "\ufeff4 July 1976\r\n\r\n \nMarch\t7,\u20281985".encode()
SENTENCES = ["It is 4 July 1976.", "March 7, 1985"]


@pytest.fixture(scope="module")
def corpus_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("corpus")
    sources, targets = zip(*date_pairs(60), strict=True)
    (directory / "source").write_text("\n".join(sources) + "\n")
    (directory / "target").write_text("\n".join(targets) + "\n")
    (directory / "short").write_text("a\n" * 59)
    (directory / "latin").write_bytes(b"a\n" * 6 + b"caf\xe9\n")
    return directory


@pytest.fixture(autouse=True)
def change_to_corpus_directory(corpus_directory, monkeypatch):
    monkeypatch.chdir(corpus_directory)


def invoke_train(options):
    options = {"--model": "transformer", "--source": "source", "--target": "target", **options}
    return invoke_command("train", *[argument for option in options.items() for argument in option])


@pytest.fixture(scope="module")
def training_options(corpus_directory):
    (corpus_directory / "run").mkdir()
    return {
        "--out": corpus_directory / "run",
        "--source": corpus_directory / "source",
        "--target": corpus_directory / "target",
        "--valid-source": corpus_directory / "source",
        "--valid-target": corpus_directory / "target",
        "--epochs": 2,
        "--width": 16,
        "--num-layers": 1,
        "--option": "norm_first=false",
    }


@pytest.fixture(scope="module")
def run_directory(training_options):
    result = invoke_train(training_options)
    assert result.exit_code == 0
    assert "validation BLEU" in result.stderr
    return training_options["--out"]


@pytest.mark.parametrize(
    ("options", "expected_parts"),
    [
        ({"--target": "short"}, ["60 lines", "59"]),
        ({"--target": "absent"}, ["absent"]),
        ({"--source": "latin"}, ["latin, line 7", "UTF-8"]),
        ({"--model": "lstm"}, ["transformer", "lstm"]),
        ({"--num-heads": 3}, ["128", "num_heads=3"]),
        ({"--vocabulary-size": 50}, ["vocabulary", "50"]),
        ({"--option": "color=red"}, ["color"]),
        ({"--option": "norm_first=no"}, ["true or false"]),
        ({"--epochs": 1, "--minutes": 1}, ["not both"]),
    ],
)
def test_invalid_training_input_creates_no_run(options, expected_parts, tmp_path):
    assert_one_line_error(invoke_train({**options, "--out": tmp_path / "run"}), *expected_parts)
    assert not (tmp_path / "run").exists()


def test_run_records_its_options_and_is_not_overwritten(run_directory, training_options):
    settings = json.loads((run_directory / "run.json").read_text())["settings"]
    assert settings["model_options"]["norm_first"] is False
    model_bytes = (run_directory / "model.keras").read_bytes()
    assert_one_line_error(invoke_train(training_options), str(run_directory), "already")
    assert (run_directory / "model.keras").read_bytes() == model_bytes


def test_export_translates_like_its_run_and_stores_sentence_splitting(run_directory, tmp_path):
    model_path = tmp_path / "model.onnx"
    options = ["--beam", 2, "--split-sentences"]
    result = invoke_successfully("export", run_directory, "--out", tmp_path, "--format", "onnx", *options)
    assert result.stdout == f"{model_path}\n"
    assert Manifest.read(tmp_path / "model.onnx.json").source_spec.split_sentences is True

    text = SOURCE_TEXT + f"\n{' '.join(SENTENCES)}\n".encode()
    expected = invoke_successfully("translate", run_directory, *options, input=text).stdout
    assert expected.count("\n") == 5
    assert invoke_successfully("translate", model_path, input=text).stdout == expected

    translator = Translator.load(model_path)
    (paragraph,) = translator.stream([" ".join(SENTENCES)])
    assert [sentence.text for sentence in paragraph.sentences] == translator.translate(SENTENCES)
    assert paragraph.outputs["alignment"].shape == (paragraph.outputs["lengths"], len(paragraph.source_ids))
    assert paragraph.outputs["alignment"].sum(axis=1) == pytest.approx(1, abs=1e-4)


def test_model_passes_its_sentence_splitting_to_its_translator(run_directory):
    model = ka.training.load_run(run_directory)
    model.source_spec = dataclasses.replace(model.source_spec, split_sentences=True)
    assert model.translator().split_sentences is True
    assert model.translator(split_sentences=False).split_sentences is False


def test_keras_file_loads_as_a_translator_with_its_sentence_splitting(run_directory, tmp_path):
    model = ka.training.load_run(run_directory)
    model.source_spec = dataclasses.replace(model.source_spec, split_sentences=True)
    model.save(tmp_path / "model.keras")
    translator = load_translator(tmp_path / "model.keras")
    assert translator.split_sentences is True
    assert translator.tokenizer.model == model.tokenizer.model


def test_line_over_the_encoder_max_length_is_an_invalid_item(run_directory):
    tokenizer = ka.training.load_run(run_directory).tokenizer
    embedding = ka.layers.TokenEmbedding(tokenizer.vocabulary_size, 4)
    source = keras.Input((None,), dtype="int32")
    encoder = keras.Model(source, ka.layers.LearnedPositions(8)(embedding(source)))
    model = ka.Seq2Seq(encoder, ka.layers.ShowTellDecoder(embedding, keras.layers.GRUCell(4)), tokenizer=tokenizer)
    with pytest.raises(ka.InvalidItemsError, match="1 of 2 lines.*Line 1 has .* the limit is 8"):
        model.translate(["May " * 20, "May"], beam_size=1, max_length=2)
    assert GenerationFunction(model, ka.SearchOptions(beam_size=1)).create_manifest().max_source_length == 8


def test_export_function_rejects_sentence_splitting_for_a_forward_pass(tmp_path):
    inputs = keras.Input((2,))
    with pytest.raises(ka.ExportError, match="split_sentences=True"):
        ka.export(keras.Model(inputs, keras.layers.Dense(1)(inputs)), tmp_path, split_sentences=True)


@pytest.mark.parametrize(
    ("options", "option_name"),
    [
        (["--format", "saved_model", "--quantize", "int8"], "--quantize"),
        (["--format", "onnx", "litert", "--ids-only"], "--ids-only"),
        (["--format", "litert", "--opset", 18], "--opset"),
        (["--beam", 2], "--beam"),
        (["--no-split-sentences"], "--no-split-sentences"),
        (["--shortlist"], "--shortlist"),
    ],
)
def test_export_rejects_an_inapplicable_option(options, option_name, tmp_path):
    inputs = keras.Input((2,))
    keras.Model(inputs, keras.layers.Dense(1)(inputs)).save(tmp_path / "model.keras")
    result = invoke_command("export", tmp_path / "model.keras", "--out", tmp_path / "export", *options)
    assert_one_line_error(result, f"{option_name} applies only to")
    assert not (tmp_path / "export").exists()


def test_invalid_pair_is_reported_and_other_pairs_are_aligned(run_directory, tmp_path):
    (tmp_path / "source").write_bytes(b"May\ncaf\xe9\nMay\n" + b"x" * 2**20 + b"\nMay\n")
    (tmp_path / "target").write_bytes(b"05\n05\n" + b"x " * 2000 + b"\n05\n05\n")
    files = ["--source", tmp_path / "source", "--target", tmp_path / "target"]
    result = invoke_command("align", run_directory, *files, "--plot", tmp_path / "links.png")
    assert result.stdout == "0-0\n\n\n\n0-0\n"
    assert result.exit_code == 1
    expected_parts = ["line 2: the text is not UTF-8", "Line 3 of the target", "line 4 is over", "3 of 5 pairs"]
    for line, part in zip(result.stderr.splitlines(), expected_parts, strict=True):
        assert part in line
    assert (tmp_path / "links.png").read_bytes().startswith(b"\x89PNG")

    files = ["--source", "source", "--target", "target"]
    result = invoke_command("align", run_directory / "model.keras", *files, "--plot", "x.png", "--plot-line", 61)
    assert_one_line_error(result, "line 61 is blank or past the end", expected_stdout=result.stdout)
    assert result.stdout.count("\n") == 60


def test_align_rejects_invalid_arguments(tmp_path):
    def assert_rejected(model_path, message, target="target", options=()):
        result = invoke_command("align", model_path, "--source", "source", "--target", target, *options)
        assert_one_line_error(result, message)

    (tmp_path / "model.onnx").touch()
    (tmp_path / "model.keras").touch()
    assert_rejected(tmp_path / "model.onnx", "An export contains only the search")
    assert_rejected(tmp_path / "absent", "does not exist")
    assert_rejected(tmp_path / "model.keras", "not a .keras archive")
    assert_rejected(tmp_path / "model.keras", "parallel", target="short")
    assert_rejected(tmp_path, "must end in one of .png", options=["--plot", "source"])
