"""What differs on Windows: no tensorflow-text, no POSIX-only calls, and a locale encoding that is not UTF-8."""

import ast
import re
import sys
from pathlib import Path

import pytest

from keras_align.loading import load_translator
from support.served_models import ExportedVersion, get_translator

REPOSITORY = Path(__file__).parent.parent
POSIX_ONLY_NAME = re.compile(
    r"fcntl|grp|pwd|pty|resource|termios"
    r"|os\.(fork|killpg|gete?[ug]id|getpgid|setsid|nice|uname|sysconf|pread|pwrite|statvfs|O_DIRECTORY|O_NOFOLLOW)"
    r"|signal\.(alarm|setitimer|pause|SIG(?!INT$|TERM$|_)\w+)"
)


def find_unportable_code(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from filter(POSIX_ONLY_NAME.fullmatch, (alias.name for alias in node.names))
        elif isinstance(node, ast.ImportFrom):
            names = [str(node.module), *(f"{node.module}.{alias.name}" for alias in node.names)]
            yield from filter(POSIX_ONLY_NAME.fullmatch, names)
        elif isinstance(node, ast.Attribute):
            yield from filter(POSIX_ONLY_NAME.fullmatch, [ast.unparse(node)])
        elif isinstance(node, ast.Call) and ast.unparse(node).endswith(".read_text()"):
            yield ast.unparse(node)
        elif isinstance(node, ast.keyword) and node.arg in ("pass_fds", "preexec_fn"):
            yield node.arg


def test_package_has_no_unportable_code():
    paths = [REPOSITORY / "keras_align_launcher.py", *REPOSITORY.glob("keras_align/**/*.py")]
    assert [(path.name, code) for path in paths for code in find_unportable_code(path.read_text("utf-8"))] == []


@pytest.mark.parametrize(
    "source",
    ["import fcntl", "from fcntl import flock", "os.fork()", "signal.SIGKILL", "path.read_text()", "run(pass_fds=[3])"],
)
def test_unportable_code_is_detected(source):
    assert list(find_unportable_code(source))


@pytest.mark.integration
def test_default_export_without_tensorflow_text_omits_the_text_signatures(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow_text", None)
    with pytest.warns(UserWarning, match="tensorflow-text is not installed"):
        version = ExportedVersion(get_translator(), tmp_path)
    assert set(version.saved_model.signatures) == {"serving_default", "ids"}
    assert load_translator(version.path).translate(["a dog"]) == get_translator().translate(["a dog"])
