"""The commands, scripts, names and links that the manual refers to exist."""

import operator
import re
import shlex

import click
import pytest

import keras_align as ka
from keras_align.cli import cli
from support.manual import PAGES, REPOSITORY, get_page_id, read_code_blocks

for_each_page = pytest.mark.parametrize("page", [*PAGES, REPOSITORY / "CHANGELOG.md"], ids=get_page_id)


def extract_shell_code(page):
    return "\n".join(code for language, code in read_code_blocks(page) if language == "sh")


@for_each_page
def test_documented_command_options_exist(page):
    for name, arguments in re.findall(r"\bkeras-align (\S+)([^<>|#\n]*)", extract_shell_code(page)):
        command = cli.commands[name]
        command.make_parser(click.Context(command)).parse_args(shlex.split(re.sub(r"[][]", "", arguments)))


@for_each_page
def test_scripts_and_make_targets_exist(page):
    code = extract_shell_code(page) + "\n".join(re.findall(r"`([^`\n]+)`", page.read_text("utf-8")))
    scripts = re.findall(r"\b(?:examples|benchmarks|tests)/[\w/]+\.py", code)
    assert [script for script in scripts if not (REPOSITORY / script).exists()] == []
    targets = re.findall(r"^([\w-]+):", (REPOSITORY / "Makefile").read_text("utf-8"), re.MULTILINE)
    assert set(re.findall(r"^make ([\w-]+)", code, re.MULTILINE)) <= set(targets)


def test_reference_pages_list_every_layer_and_model():
    layers_page = (REPOSITORY / "docs/reference/layers.md").read_text("utf-8")
    models_page = (REPOSITORY / "docs/reference/models.md").read_text("utf-8")
    assert [name for name in ka.layers.__all__ if not re.search(rf"`{name}[(`]", layers_page)] == []
    assert [name for name in ka.models.TRANSLATORS | ka.models.CAPTIONERS if f"`{name}`" not in models_page] == []


@for_each_page
def test_link_targets_exist(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings], file


@for_each_page
def test_documented_python_names_exist(page):
    for dotted_name in re.findall(r"`ka\.([\w.]+)", page.read_text("utf-8")):
        operator.attrgetter(dotted_name)(ka)


def test_pages_that_the_code_refers_to_exist():
    directories = ("keras_align", "examples", "benchmarks", "tests")
    sources = [path for directory in directories for path in (REPOSITORY / directory).rglob("*.py")]
    names = {name for path in sources for name in re.findall(r"\bdocs/[\w/-]+\.md", path.read_text("utf-8"))}
    assert names
    assert [name for name in names if not (REPOSITORY / name).exists()] == []
