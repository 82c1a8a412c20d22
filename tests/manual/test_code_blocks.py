"""Runs the Python and the shell commands of the README and the guides, on toy data and without a network."""

import contextlib
import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import keras_align as ka
from support.commands import invoke_successfully
from support.manual import REPOSITORY, get_page_id, read_code_blocks
from support.pretrained_checkpoints import write_pretrained
from support.toy_photos import build_backbone, write_photos

pytestmark = [
    pytest.mark.integration,
    # Keras 3.16.0's recurrent layers warn even if the next layer gets an explicit mask.
    pytest.mark.filterwarnings("ignore:Layer '(bidirectional|.*lstm|.*gru).*was passed an input with a mask"),
]

README = REPOSITORY / "README.md"
GUIDES_DIRECTORY = REPOSITORY / "docs/guides"
TRANSLATOR_GUIDE = GUIDES_DIRECTORY / "translator.md"
PYTHON_ONLY_PAGES = [GUIDES_DIRECTORY / "build-a-model.md", GUIDES_DIRECTORY / "custom-layers.md"]
OTHER_PAGES = [
    page
    for page in [README, *sorted(GUIDES_DIRECTORY.glob("*.md"))]
    if read_code_blocks(page) and page not in [TRANSLATOR_GUIDE, *PYTHON_ONLY_PAGES]
]
# These need a network or a server. tests/examples runs the detector's script with a mock.
SKIPPED_COMMANDS = ("make ", "pip install ", "EXPORT=", "curl ", "python examples/detect_regions.py ")
PAIRS = [
    (f"{count} {animal} run here.", f"{german_count} {german_animal} laufen hier.")
    for count, german_count in [("Two", "Zwei"), ("Ten", "Zehn"), ("Many", "Viele")]
    for animal, german_animal in [("dogs", "Hunde"), ("cats", "Katzen")]
]


def write_toy_files(directory):
    """Writes each input file that the manual names."""
    sources, targets = zip(*PAIRS, strict=True)
    lines_by_name = {"gold.links": ["0-0 1-1 2-2 3-3"] * len(PAIRS)}
    for split in ("train", "val", "test"):
        lines_by_name |= {f"{split}.en": sources, f"{split}.de": targets}
    lines_by_name |= dict.fromkeys(["domain.tsv", "domain-valid.tsv"], list(map("\t".join, PAIRS)))

    captions = write_photos(directory, copies=2)
    lines_by_name["captions.tsv"] = [f"{path.name}\t{caption}" for path, caption in captions.items()]
    shutil.copy(next(iter(captions)), directory / "new.jpg")
    (directory / "images").rename(directory / "photos")
    (directory / "instances.json").rename(directory / "regions.json")
    build_backbone().save(directory / "backbone.keras")
    relation = {
        "subject": {"category": "square", "bbox": [0, 20, 0, 20]},
        "predicate": "above",
        "object": {"category": "square", "bbox": [25, 45, 0, 20]},
    }
    lines_by_name["relations.json"] = [json.dumps({f"{index}.jpg": [relation] for index in range(20)})]
    for name, lines in lines_by_name.items():
        (directory / name).write_text("".join(f"{line}\n" for line in lines), "utf-8")

    # A local directory takes precedence over a Hugging Face name.
    (directory / "google-t5").mkdir()
    write_pretrained("t5", directory).rename(directory / "google-t5/t5-small")
    shutil.copytree(REPOSITORY / "exports/litert", directory / "exports/litert")


def pop_option(arguments, name):
    """Removes `name` and the value after it from `arguments`, and returns that value or `None`."""
    if name not in arguments:
        return None
    index = arguments.index(name)
    value = arguments[index + 1]
    del arguments[index : index + 2]
    return value


def run_shell_line(line):
    """Runs one command with its redirections, and `keras-align` in this process."""
    arguments = shlex.split(line, comments=True)
    input_path = pop_option(arguments, "<")
    output_path = pop_option(arguments, ">")
    stdin = Path(input_path).read_bytes() if input_path else b""
    if arguments[0] == "echo":
        _, text, _, *arguments = arguments
        stdin = f"{text}\n".encode()
    program, *arguments = arguments
    if program == "python":
        stdout = subprocess.run([sys.executable, *arguments], input=stdin, stdout=subprocess.PIPE, check=True).stdout
    else:
        assert program == "keras-align", f"Add {program} to SKIPPED_COMMANDS, or run it here."
        if arguments[0] in ("train", "train-relations"):
            pop_option(arguments, "--minutes")
            arguments += ["--epochs", "1"]
        if "--images" in arguments and "--model" in arguments:
            arguments += ["--backbone", "backbone.keras"]
        stdout = invoke_successfully(*arguments, input=stdin).stdout_bytes
    if input_path:
        assert stdout.count(b"\n") == stdin.count(b"\n")
    if output_path:
        Path(output_path).write_bytes(stdout)


def run_page(page, directory, languages=("python", "sh")):
    namespace = {"__name__": "manual"}
    blocks = [(language, code) for language, code in read_code_blocks(page) if language in languages]
    assert blocks
    with contextlib.chdir(directory), pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("XDG_CACHE_HOME", str(directory / "cache"))
        monkeypatch.setitem(ka.models.PRESETS, "tiny", ka.models.Size(16, 1, 16, 2))
        for language, code in blocks:
            if language == "python":
                exec(code, namespace)
                continue
            for line in code.splitlines():
                if not line.startswith(SKIPPED_COMMANDS):
                    run_shell_line(line)


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    """The toy files, and the run and the export of the translator guide, on which other guides build."""
    directory = tmp_path_factory.mktemp("manual")
    write_toy_files(directory)
    run_page(TRANSLATOR_GUIDE, directory)
    return directory


@pytest.mark.parametrize("page", [README, *PYTHON_ONLY_PAGES], ids=get_page_id)
def test_python_blocks_run(page, tmp_path):
    run_page(page, tmp_path, ["python"])


@pytest.mark.slow
@pytest.mark.xdist_group("manual")
@pytest.mark.parametrize("page", OTHER_PAGES, ids=get_page_id)
def test_commands_and_python_blocks_run(page, workspace, tmp_path):
    shutil.copytree(workspace, tmp_path, dirs_exist_ok=True)
    run_page(page, tmp_path, ["sh"] if page == README else ["python", "sh"])
