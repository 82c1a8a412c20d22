"""Option parsing, error reporting and logging, which all commands share."""

import logging
import warnings

import click
import pytest

import keras_align as ka
from keras_align.cli import cli
from support.commands import assert_one_line_error, invoke_command, invoke_successfully


@pytest.fixture
def invoke_function(monkeypatch):
    """Runs a function as a subcommand."""

    def invoke(function):
        monkeypatch.setitem(cli.commands, "example", click.Command("example", callback=function))
        return invoke_command("example")

    monkeypatch.delenv("KERAS_ALIGN_DEBUG", raising=False)
    return invoke


def build_raising_function(error):
    def raise_error():
        raise error

    return raise_error


@pytest.mark.parametrize("command_name", sorted(cli.commands))
def test_every_single_value_option_rejects_repetition(command_name):
    parameters = cli.commands[command_name].params
    options = [option for option in parameters if isinstance(option, click.Option)]
    single_value_options = [option for option in options if not option.multiple and not option.is_flag]
    assert single_value_options
    for option in single_value_options:
        name = option.opts[0]
        result = invoke_command(command_name, name, *["1"] * option.nargs, name, *["2"] * option.nargs)
        assert result.exit_code == 2
        assert f"{name} was given 2 times" in result.stderr


def test_contradictory_flags_are_rejected():
    result = invoke_command("translate", "model", "--split-sentences", "--no-split-sentences")
    assert result.exit_code == 2
    assert "--split-sentences/--no-split-sentences was given 2 times" in result.stderr


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (ka.UserError("two\nlines"), "two lines"),
        (FileNotFoundError(2, "No such file", "a.txt"), "a.txt"),
        (ModuleNotFoundError("No module named 'spacy'", name="spacy"), "spacy"),
        (MemoryError(), "Out of memory"),
    ],
)
def test_user_error_prints_one_line(invoke_function, error, message):
    assert_one_line_error(invoke_function(build_raising_function(error)), message)


@pytest.mark.parametrize("error", [ValueError("bug"), KeyError("bug"), ImportError("bug", name="keras_align.models")])
def test_unexpected_exception_propagates(invoke_function, error):
    with pytest.raises(type(error), match="bug"):
        invoke_function(build_raising_function(error))


def test_debug_variable_propagates_user_errors(invoke_function, monkeypatch):
    monkeypatch.setenv("KERAS_ALIGN_DEBUG", "1")
    with pytest.raises(ka.UserError):
        invoke_function(build_raising_function(ka.UserError("invalid")))


@pytest.mark.filterwarnings("always")
def test_package_log_and_warnings_are_written_to_stderr(invoke_function):
    def log_messages():
        logging.getLogger("keras_align.data").info("package info")
        logging.getLogger("keras_align.data").debug("package debug")
        logging.getLogger("dependency").warning("dependency warning")
        logging.getLogger("dependency").error("dependency error")
        warnings.warn("a warning", stacklevel=1)

    result = invoke_function(log_messages)
    assert result.stderr.splitlines() == ["package info", "dependency error", "Warning: a warning"]
    assert result.stdout == ""


def test_version_option_prints_the_package_version():
    assert invoke_successfully("--version").stdout.split()[-1] == ka.__version__
