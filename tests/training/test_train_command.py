"""How `keras-align train` maps its options and files to `train_translator`."""

import functools

import pytest

import keras_align as ka
from support.commands import assert_one_line_error, invoke_command, invoke_successfully

FILES = {
    "a.en": "a dog runs\n",
    "a.fr": "un chien court\n",
    "b.en": "a cat sleeps\n",
    "b.fr": "un chat dort\n",
    "a.csv": "en,fr\na dog runs,un chien court\n",
    "b.csv": "fr,en\nun chat dort,a cat sleeps\n",
    "a3.csv": "de,fr,en\nein Hund läuft,un chien court,a dog runs\n",
    "b3.csv": "en,de,fr\na cat sleeps,eine Katze schläft,un chat dort\n",
    "blank.csv": "en,fr\na dog runs,un chien court\na bird sings,\n",
}
DOG = ("a dog runs", "un chien court")
CAT = ("a cat sleeps", "un chat dort")
TRAIN = ["train", "--model", "transformer", "--out", "run"]


@pytest.fixture(autouse=True)
def corpus_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, content in FILES.items():
        (tmp_path / name).write_text(content)


@pytest.fixture
def received_arguments(monkeypatch):
    """Replaces `train_translator` with a function that stores its arguments in the returned dictionary."""
    arguments = {}

    @functools.wraps(ka.training.train_translator)
    def record_arguments(architecture, pairs, folder, validation, **keywords):
        arguments.update(keywords, pairs=list(pairs), validation=list(validation))

    monkeypatch.setattr("keras_align.training.tasks.translator.train_translator", record_arguments)
    return arguments


@pytest.mark.parametrize(
    ("options", "expected_pairs", "expected_validation"),
    [
        ("--source a.en --target a.fr --source b.en --target b.fr", [DOG, CAT], []),
        ("--pairs a.csv --pairs b.csv", [DOG, CAT], []),
        ("--pairs a.csv --valid-pairs b.csv --valid-pairs a.csv", [DOG], [CAT, DOG]),
        ("--pairs a.csv --valid-pairs b3.csv", [DOG], [CAT]),
        ("--pairs a3.csv --source-column en --target-column fr --valid-pairs b.csv", [DOG], [CAT]),
        ("--pairs a3.csv --source-column 3 --target-column 2 --valid-pairs b3.csv", [DOG], [CAT]),
        (
            "--pairs a.csv --valid-source a.en --valid-source b.en --valid-target a.fr --valid-target b.fr",
            [DOG],
            [DOG, CAT],
        ),
    ],
)
def test_every_file_is_read_in_the_same_direction(received_arguments, options, expected_pairs, expected_validation):
    invoke_successfully(*TRAIN, *options.split())
    assert received_arguments["pairs"] == expected_pairs
    assert received_arguments["validation"] == expected_validation


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("", {}),
        ("--split-sentences", {"split_sentences": True}),
        ("--no-split-sentences --dropout 0", {"split_sentences": False, "dropout": 0}),
        ("--option norm-first=false", {"norm_first": False}),
    ],
)
def test_only_the_given_options_are_passed(received_arguments, options, expected):
    invoke_successfully(*TRAIN, "--pairs", "a.csv", *options.split())
    common_names = ("pairs", "validation", "options", "resume")
    assert {name: value for name, value in received_arguments.items() if name not in common_names} == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--source a.en --target a.fr --source b.en", "2 --source, 1 --target"),
        ("--source a.en --target a.fr --pairs b.csv", "or else --pairs"),
        ("--pairs a.csv --valid-source b.en", "--valid-target"),
        ("--source a.en --target a.fr --source-column en", "--source-column"),
        ("--pairs a.csv --regions regions.json", "--pairs cannot be combined with --regions"),
        ("--captions a.csv --images . --no-split-sentences", "--split-sentences cannot be combined"),
        ("--pairs a.csv --init-from parent --vocabulary-size 500", "omit `vocabulary_size`"),
        ("--pairs a.csv --width 8 --option width=16", "`width` was passed more than once"),
        ("--pairs a.csv --option cell=gru --option cell=lstm", "`cell` was passed more than once"),
        ("--pairs a.csv --option validation=b.csv", "`validation` is not an option of the architecture"),
    ],
)
def test_inapplicable_option_is_an_error(tmp_path, options, message):
    assert_one_line_error(invoke_command(*TRAIN, *options.split()), message)
    assert not (tmp_path / "run").exists()


def test_repeated_captions_option_is_an_error():
    result = invoke_command(*TRAIN, "--captions", "a.csv", "--captions", "b.csv", "--images", ".")
    assert result.exit_code != 0
    assert "--captions was given 2 times" in result.stderr


@pytest.mark.integration
@pytest.mark.filterwarnings("default")
def test_columns_first_pair_and_skipped_count_are_printed_before_training(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("keras_align.training.task.TrainingLoop", interrupt)
    result = invoke_command(*TRAIN, "--pairs", "blank.csv", "--width", 8, "--num-layers", 1)
    assert "blank.csv: source column 'en', target column 'fr'" in result.stderr
    assert "'a dog runs' -> 'un chien court'" in result.stderr
    assert "1 pairs with a blank side" in result.stderr
    assert "add --resume" in result.stderr
