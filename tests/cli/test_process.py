"""`keras-align` and an export's `runner.py` as processes: pipes, terminals, signals and imports."""

import contextlib
import os
import pty
import select
import signal
import subprocess
import sys
import termios
import time

import pytest

from support.commands import LAUNCHER
from support.echo_model import NON_TERMINATING_LINE

pytestmark = pytest.mark.integration
TIMEOUT_SECONDS = 60
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}


@pytest.fixture
def runner_command(echo_model_path):
    return [sys.executable, "-I", echo_model_path.with_name("runner.py"), echo_model_path]


@pytest.fixture(params=["keras-align", "runner.py"])
def translate_command(request, echo_model_path, runner_command):
    return runner_command if request.param == "runner.py" else [*LAUNCHER, "translate", echo_model_path]


@contextlib.contextmanager
def start_process(command, **options):
    with subprocess.Popen(command, bufsize=0, **{**PIPES, **options}) as process:
        try:
            yield process
        finally:
            process.kill()


def request_translation(process, line):
    process.stdin.write(line)
    assert select.select([process.stdout], [], [], TIMEOUT_SECONDS)[0], "no response"
    return process.stdout.readline()


def test_each_line_from_a_pipe_is_answered_before_the_next_is_written(translate_command):
    with start_process(translate_command) as process:
        assert request_translation(process, b"a\n") == b"a\n"
        assert request_translation(process, b"caf\xe9\n") == b"\n"
        assert request_translation(process, b"One.   Two.\nincomplete") == b"One. Two.\n"
        stdout, stderr = process.communicate(timeout=TIMEOUT_SECONDS)
        assert process.returncode == 1
    assert stdout == b"incomplete\n"
    assert stderr.decode().splitlines() == [
        "standard input, line 2: the text is not UTF-8; save it as UTF-8.",
        "Error: 1 of 4 lines could not be processed; their results are empty.",
    ]


def test_interrupt_stops_a_search(translate_command):
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a child inherits an ignored SIGINT
    try:
        with start_process(translate_command) as process:
            request_translation(process, b"a\n")
            process.stdin.write(f"{NON_TERMINATING_LINE}\n".encode())
            time.sleep(0.2)  # lets the search start
            process.send_signal(signal.SIGINT)
            assert process.wait(TIMEOUT_SECONDS) == -signal.SIGINT
            assert process.stderr.read() == b""
    finally:
        signal.signal(signal.SIGINT, previous_handler)


@pytest.mark.parametrize(
    ("redirection", "message"),
    [("<&-", "Standard input is closed"), (">&-", "Standard output is closed"), ("1</dev/null", "standard output")],
)
def test_unusable_standard_stream_prints_a_one_line_error(translate_command, redirection, message):
    command = ["sh", "-c", f'exec "$@" {redirection}', "sh", *translate_command]
    process = subprocess.run(command, input="a\n", capture_output=True, text=True)
    assert process.returncode == 1
    assert process.stderr.count("\n") == 1
    assert message in process.stderr


def test_broken_pipe_exits_without_a_message(translate_command):
    with start_process(translate_command) as process:
        process.stdout.close()
        process.stdin.write(b"a\n")
        assert process.wait(TIMEOUT_SECONDS) == 1
        assert process.stderr.read() == b""


def test_progress_goes_to_a_terminal_and_not_to_stdout(echo_model_path, tmp_path):
    (tmp_path / "input").write_text("a\nb\nc\n")
    controller, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    command = [*LAUNCHER, "translate", echo_model_path, "--input", tmp_path / "input"]
    with open(controller, "rb", buffering=0) as screen, open(terminal, "wb") as stderr:
        assert subprocess.check_output(command, stderr=stderr) == b"a\nb\nc\n"
        os.set_blocking(controller, False)
        assert b"0/3" in screen.read(4096)


def test_runner_overrides_sentence_splitting(runner_command):
    paragraph = " ".join(["A dog runs on the beach."] * 50)  # over the token limit unless it is split
    process = subprocess.run([*runner_command, "--no-split-sentences"], input=paragraph, capture_output=True, text=True)
    assert "the limit is 1024" in process.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--input", "a", "--input", "b"], "--input was given 2 times"),
        (["photo.jpg", "--split-sentences"], "--no-split-sentences applies to translation"),
    ],
)
def test_runner_rejects_repeated_or_inapplicable_options(runner_command, arguments, message):
    process = subprocess.run([*runner_command, *arguments], capture_output=True, text=True)
    assert process.returncode == 2
    assert message in process.stderr


def test_onnx_translation_imports_no_framework_and_leaves_the_package_usable(echo_model_path):
    script = (
        "import os, sys, keras_align_launcher\n"
        "try:\n"
        "    keras_align_launcher.main()\n"
        "finally:\n"
        "    print({'keras', 'tensorflow', 'sentencex', 'tqdm'} & set(sys.modules))\n"
        "    print([name for name in os.environ if 'DEFER' in name], sys.modules['keras_align'].SpecialIds().pad)"
    )
    output = subprocess.check_output([sys.executable, "-c", script, "translate", echo_model_path], input=b"a.\n")
    assert output == b"a.\nset()\n[] 0\n"


def test_native_stderr_is_silenced_only_while_tensorflow_is_imported(tmp_path):
    (tmp_path / "tensorflow").mkdir()
    (tmp_path / "tensorflow" / "__init__.py").write_text("import os; os.write(2, b'during')")
    script = (
        "import os, sys, keras_align_launcher\n"
        "try:\n"
        "    keras_align_launcher.main()\n"
        "finally:\n"
        f"    sys.path.insert(0, {str(tmp_path)!r})\n"
        "    os.write(2, b'before ')\n"
        "    import tensorflow\n"
        "    os.write(2, b'after')"
    )
    assert subprocess.run([sys.executable, "-c", script, "--help"], capture_output=True).stderr == b"before after"
