"""Running `keras-align` in the test's process, or in a new one."""

import sys

from click.testing import CliRunner

from keras_align.cli import cli

LAUNCHER = [sys.executable, "-c", "import keras_align_launcher; keras_align_launcher.main()"]


def invoke_command(*arguments, **options):
    """Runs the command in this process. An exception that is not a user's error propagates."""
    return CliRunner().invoke(cli, list(map(str, arguments)), catch_exceptions=False, **options)


def invoke_successfully(*arguments, **options):
    result = invoke_command(*arguments, **options)
    assert result.exit_code == 0, result.stderr
    return result


def assert_one_line_error(result, *expected_parts, expected_stdout=""):
    assert result.exit_code == 1
    assert result.stderr.count("\n") == 1, result.stderr
    assert result.stdout == expected_stdout
    for part in expected_parts:
        assert part in result.stderr
