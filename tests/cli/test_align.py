"""`keras-align align` on a task whose word links are known."""

import runpy
from pathlib import Path

import pytest

import keras_align as ka
from support.commands import assert_one_line_error, invoke_command, invoke_successfully

pytestmark = [pytest.mark.slow, pytest.mark.integration, pytest.mark.xdist_group("word_links")]
TASK_SCRIPT = Path(__file__).parents[1] / "support" / "reordering_task.py"


@pytest.fixture(scope="module")
def task_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("reordering")
    runpy.run_path(str(TASK_SCRIPT))["write_task"](directory, {"train": 2000, "test": 100})
    return directory


@pytest.fixture(scope="module")
def run_directory(task_directory):
    pairs = ka.data.ParallelText(task_directory / "train.source", task_directory / "train.target")
    ka.training.train_translator(
        "luong",
        pairs,
        task_directory / "run",
        options=ka.training.TrainingOptions(epochs=7, batch_tokens=400),
        vocabulary_size=450,
        verbose=False,
        width=32,
        units=48,
    )
    return task_directory / "run"


def test_links_match_a_known_reordering(task_directory, run_directory, tmp_path):
    files = ["--source", task_directory / "test.source", "--target", task_directory / "test.target"]
    plot_path = tmp_path / "new" / "links.png"
    links = invoke_successfully("align", run_directory, *files, "--plot", plot_path).stdout
    (tmp_path / "links").write_text(links)
    link_files = ["--hypotheses", tmp_path / "links", "--references", task_directory / "test.links"]
    score_line = invoke_successfully("score", "--metric", "aer", *link_files).stdout
    assert float(score_line.split()[1]) < 5, score_line
    assert plot_path.read_bytes().startswith(b"\x89PNG")

    plot_options = ["--plot", tmp_path / "missing.png", "--plot-line", 101]
    result = invoke_command("align", run_directory / "model.keras", *files, *plot_options)
    assert_one_line_error(result, "line 101 is blank or past the end", expected_stdout=links)


def test_translate_plots_the_first_non_blank_line(run_directory, tmp_path):
    options = ["--beam", 1, "--plot", tmp_path / "plot.svg"]
    result = invoke_successfully("translate", run_directory, *options, input="\nbe é \nlu\n")
    assert result.stdout.count("\n") == 3
    assert "<!-- é -->" in (tmp_path / "plot.svg").read_text()
