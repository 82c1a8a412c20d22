"""`keras-align translate`, with an export that copies its input."""

import gzip

import pytest

from keras_align.runtime.translator import Translator
from support.commands import assert_one_line_error, invoke_command, invoke_successfully
from support.echo_model import EchoSearch, get_tokenizer, write_echo_export

LONG_PARAGRAPH = " ".join(["A dog runs on the beach."] * 50)  # over the token limit unless it is split


def test_one_output_line_per_input_line(echo_model_path):
    result = invoke_successfully("translate", echo_model_path, input="\ufeffa b\r\n\r\n \nc\u2028d".encode())
    assert result.stdout == "a b\n\n\nc d\n"
    assert result.stderr == ""


@pytest.mark.parametrize(
    ("stored", "options", "is_split"),
    [
        (True, [], True),
        (True, ["--no-split-sentences"], False),
        (False, [], False),
        (False, ["--split-sentences"], True),
        (None, ["--split-sentences"], True),
    ],
)
def test_options_override_the_stored_sentence_splitting(stored, options, is_split, tmp_path):
    result = invoke_command("translate", write_echo_export(tmp_path, stored), *options, input=LONG_PARAGRAPH)
    assert result.stdout == (f"{LONG_PARAGRAPH}\n" if is_split else "\n")


def test_model_without_the_setting_rejects_only_the_paragraphs(tmp_path):
    result = invoke_command("translate", write_echo_export(tmp_path, None), input="One.\nOne. Two.\nTwo.\n")
    assert result.exit_code == 1
    assert result.stderr.startswith("Line 2 has several sentences")
    assert result.stdout == "One.\n\nTwo.\n"


@pytest.mark.parametrize(
    ("invalid_line", "message"),
    [
        (b"caf\xe9", "standard input, line 101: the text is not UTF-8"),
        (b"x " * 2000, "Line 101 has 4001 tokens and the limit is 1024"),
        (b"x" * 2**20, "line 101 is over the limit of 1,000,000 bytes"),
    ],
    ids=["encoding", "tokens", "bytes"],
)
def test_invalid_line_is_reported_and_other_lines_are_translated(echo_model_path, invalid_line, message):
    result = invoke_command("translate", echo_model_path, input=b"a\n" * 100 + invalid_line + b"\nb" * 100)
    assert result.stdout == "a\n" * 100 + "\n" + "b\n" * 100
    assert result.exit_code == 1
    item_message, summary = result.stderr.splitlines()
    assert message in item_message
    assert summary.startswith("Error: 1 of 201 lines")


def test_lines_before_the_end_of_a_truncated_gzip_file_are_translated(echo_model_path, tmp_path):
    (tmp_path / "truncated.gz").write_bytes(gzip.compress(b"a\n" * 99)[:-8])
    result = invoke_command("translate", echo_model_path, "--input", tmp_path / "truncated.gz")
    assert_one_line_error(result, "truncated.gz", "gzip", expected_stdout="a\n" * 99)


def test_invalid_arguments_print_a_one_line_error(echo_model_path, tmp_path):
    assert_one_line_error(invoke_command("translate", echo_model_path, "--input", tmp_path / "absent"), "absent")
    assert_one_line_error(invoke_command("translate", echo_model_path, "--beam", 2), "exported with beam 4")
    assert_one_line_error(invoke_command("translate", echo_model_path, "--plot-line", 2), "needs --plot")
    assert_one_line_error(invoke_command("caption", echo_model_path, "photo.jpg"), "does not take images")
    assert_one_line_error(invoke_command("translate", tmp_path), "neither a run")


def test_plot_shows_every_sentence_of_the_first_line_with_a_result(monkeypatch, tmp_path):
    translator = Translator(EchoSearch(), get_tokenizer(), split_sentences=True)
    monkeypatch.setattr("keras_align.loading.load_translator", lambda *arguments, **options: translator)
    text = b"\n\xff\n" + "Bé! Zo!\nq\n".encode()
    result = invoke_command("translate", "model", "--plot", tmp_path / "plot.svg", input=text)
    assert result.stdout == "\n\nBé! Zo!\nq\n"
    assert result.exit_code == 1
    plot = (tmp_path / "plot.svg").read_text()
    assert [plot.count(f"<!-- {label} -->") for label in "éZq"] == [2, 2, 0]
