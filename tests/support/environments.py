"""New virtual environments, made with uv from the configured package index."""

import configparser
import os
import shutil
import subprocess
import sys
from pathlib import Path

REPOSITORY = Path(__file__).parents[2]
UV = shutil.which("uv", path=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]))


def read_setup_config():
    config = configparser.ConfigParser()
    config.read(REPOSITORY / "setup.cfg", "utf-8")
    return config


def run_command(*command, directory=None, stdin="", environment=None):
    """Runs `command` without this checkout on its module search path, and returns the finished process."""
    variables = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "VIRTUAL_ENV")}
    variables |= environment or {}
    process = subprocess.run(command, cwd=directory, env=variables, input=stdin, capture_output=True, encoding="utf-8")
    assert process.returncode == 0, process.stdout[-2000:] + process.stderr[-4000:]
    return process


def create_environment(directory, *install_arguments):
    """Creates an environment in `directory`, runs `uv pip install` in it, and returns its Python."""
    run_command(UV, "venv", "--python", sys.executable, directory)
    python = directory / ("Scripts" if sys.platform == "win32" else "bin") / "python"
    run_command(UV, "pip", "install", "--python", python, *install_arguments)
    return python
