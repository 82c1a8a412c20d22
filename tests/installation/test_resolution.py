"""Every dependency has a wheel on each supported platform, and a reason for its bounds."""

import itertools

import pytest

from support.environments import REPOSITORY, UV, read_setup_config, run_command

PLATFORMS = ["x86_64-pc-windows-msvc", "aarch64-apple-darwin", "aarch64-manylinux_2_28", "x86_64-manylinux_2_28"]


@pytest.mark.slow
@pytest.mark.parametrize("python_version", ["3.11", "3.13"])
@pytest.mark.parametrize("platform", PLATFORMS)
def test_dependencies_resolve_to_wheels(platform, python_version):
    target = ["--python-platform", platform, "--python-version", python_version, "--only-binary", ":all:"]
    requirements = read_setup_config()["options"]["install_requires"]
    environment = {"MACOSX_DEPLOYMENT_TARGET": "14.0"}
    process = run_command(UV, "pip", "compile", "-", *target, stdin=requirements, environment=environment)
    names = {line.partition("==")[0] for line in process.stdout.splitlines()}
    assert {"tensorflow", "onnxruntime", "ai-edge-litert"} <= names
    assert ("tensorflow-text" in names) == ("windows" not in platform)


def test_each_bound_follows_a_comment():
    options = (REPOSITORY / "setup.cfg").read_text("utf-8").partition("install_requires")[2]
    lines = [line.strip() for line in options.splitlines()]
    bounds = [(previous, line) for previous, line in itertools.pairwise(lines) if ">=" in line]
    assert bounds
    assert [line for previous, line in bounds if not previous.startswith("#")] == []
