import runpy
import tarfile
from pathlib import Path

import pytest

STORY_TEMPLATE = "1 Ann went to the {0}.\n2 Bob went to the {1}.\n3 Where is Ann? \t{0}\t1\n4 Where is Bob? \t{1}\t2\n"
TASK_TEXT = (STORY_TEMPLATE.format("yard", "hall") + STORY_TEMPLATE.format("hall", "yard")) * 10


@pytest.fixture
def tasks_directory(tmp_path):
    (tmp_path / "tasks" / "en-10k").mkdir(parents=True)
    for split in ("train", "test"):
        (tmp_path / "tasks" / "en-10k" / f"qa1_locations_{split}.txt").write_text(TASK_TEXT)
    return tmp_path / "tasks"


def test_archive_and_directory_give_the_same_text(tasks_directory, tmp_path):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "babi.py"))
    with tarfile.open(tmp_path / "tasks.tar.gz", "w:gz") as archive:
        archive.add(tasks_directory, "tasks")
    for data_path in (tasks_directory, tmp_path / "tasks.tar.gz"):
        assert example["read_task"](data_path, "10k", 1, "train") == TASK_TEXT
        with pytest.raises(SystemExit, match=r"en/qa1_\*_train.txt"):
            example["read_task"](data_path, "1k", 1, "train")
    assert example["parse_stories"](TASK_TEXT)[1][2] == (["where", "is", "ann"], "hall")


@pytest.mark.slow
@pytest.mark.integration
def test_model_learns_a_small_task(run_example, tasks_directory, tmp_path):
    assert "test: 0.0% error on 40 questions" in run_example("babi.py", str(tasks_directory), "--plot", "steps.png")
    assert (tmp_path / "steps.png").exists()
