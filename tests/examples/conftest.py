import runpy
import sys
from pathlib import Path

import pytest

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run_example(monkeypatch, capsys, tmp_path):
    """Returns a function that runs a script of examples/ in `tmp_path` and returns its standard output."""

    def run_script(script_name, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        monkeypatch.setattr(sys, "argv", [script_name, *arguments])
        runpy.run_path(str(EXAMPLES_DIRECTORY / script_name), run_name="__main__")
        return capsys.readouterr().out

    return run_script
