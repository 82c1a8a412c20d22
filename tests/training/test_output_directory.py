import dataclasses

import pytest

from keras_align.errors import UserError
from keras_align.training import load_run, train_relations
from keras_align.training.output_directory import lock_directory
from support.toy_task import assert_same_weights, call_at_batch, make_toy_task, train_toy


@pytest.mark.integration
def test_second_training_into_one_directory_is_rejected(tmp_path):
    run_directory = tmp_path / "run"
    rejections = []

    def start_second_training():
        for resume in (False, True):
            with pytest.raises(UserError, match="Another training is writing to") as error:
                train_toy(run_directory, resume=resume)
            rejections.append(error)

    def build_model():
        start_second_training()  # the first training has written nothing yet
        return task.build()

    task = make_toy_task(on_batch=call_at_batch(3, start_second_training))
    model = train_toy(run_directory, dataclasses.replace(task, build=build_model))
    assert len(rejections) == 4
    assert_same_weights(load_run(run_directory), model)


def test_relation_training_respects_the_lock(tmp_path):
    with lock_directory(tmp_path), pytest.raises(UserError, match="Another training is writing to"):
        train_relations(tmp_path / "annotations.json", tmp_path)


def test_failed_start_removes_only_the_directories_that_it_created(tmp_path):
    def fail_to_build():
        raise MemoryError

    (tmp_path / "existing").mkdir()
    with pytest.raises(MemoryError):
        train_toy(tmp_path / "existing/new/run", dataclasses.replace(make_toy_task(), build=fail_to_build))
    assert list(tmp_path.rglob("*")) == [tmp_path / "existing"]


@pytest.mark.parametrize("resume", [False, True])
def test_directory_with_other_files_is_rejected_and_unchanged(tmp_path, resume):
    (tmp_path / "notes.txt").write_text("notes")
    with pytest.raises(UserError, match="already holds files"):
        train_toy(tmp_path, resume=resume)
    assert list(tmp_path.iterdir()) == [tmp_path / "notes.txt"]
