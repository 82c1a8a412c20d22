import dataclasses
import os
import resource
import signal

import numpy as np
import pytest
import tensorflow as tf

from keras_align.errors import UserError
from keras_align.training import load_run
from keras_align.training.checkpoint import TrainingState
from keras_align.training.run_directory import RunDirectory
from keras_align.training.schedule import Schedule
from support.loopback import start_process
from support.toy_task import (
    TOY_STEP_COUNT,
    assert_same_weights,
    call_at_batch,
    get_requested_rows,
    make_toy_task,
    send_signal_at_batch,
    train_toy,
)

pytestmark = [pytest.mark.integration, pytest.mark.xdist_group("crash_recovery")]

CHECKPOINT_EVERY_STEP = {"checkpoint_seconds": 1e-9}


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("finished")
    train_toy(run_directory)
    return run_directory


def train_until_killed_in_third_checkpoint(run_directory):
    def kill_on_next_save():
        np.savez = lambda *_: os.kill(os.getpid(), signal.SIGKILL)

    train_toy(run_directory, make_toy_task(on_batch=call_at_batch(3, kill_on_next_save)), **CHECKPOINT_EVERY_STEP)


def test_kill_during_save_loses_only_that_step_and_leaves_no_stale_lock(finished_run, tmp_path):
    assert start_process(train_until_killed_in_third_checkpoint, tmp_path).wait() == -signal.SIGKILL
    assert len(list(tmp_path.glob(".partial-*/checkpoint.keras"))) == 1
    assert (tmp_path / ".training.lock").exists()
    task = make_toy_task()
    assert_same_weights(train_toy(tmp_path, task, resume=True), load_run(finished_run))
    assert len(get_requested_rows(task)) == TOY_STEP_COUNT - 2
    assert sorted(os.listdir(tmp_path)) == ["logs", "model.keras", "run.json"]


def test_resumed_fine_tuning_keeps_the_learning_rate_of_its_initial_loss(finished_run, tmp_path):
    def fine_tune(name, resume=False, **task_options):
        task = make_toy_task(**task_options)
        task = dataclasses.replace(task, build=lambda: load_run(finished_run), is_fine_tuning=True)
        return train_toy(tmp_path / name, task, resume, learning_rate=None)

    expected_model = fine_tune("uninterrupted")
    with pytest.raises(KeyboardInterrupt):
        fine_tune("interrupted", on_batch=send_signal_at_batch(8))
    assert_same_weights(fine_tune("interrupted", resume=True), expected_model)
    manifests = [RunDirectory(tmp_path / name).read_manifest() for name in ("uninterrupted", "interrupted")]
    assert 0 < manifests[0].relative_loss == manifests[1].relative_loss


def test_full_disk_keeps_the_last_checkpoint(finished_run, tmp_path):
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    limit_file_size = call_at_batch(3, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, hard_limit)))
    try:
        with pytest.raises(OSError, match="checkpoint.keras"):
            train_toy(tmp_path, make_toy_task(on_batch=limit_file_size), **CHECKPOINT_EVERY_STEP)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))
    assert TrainingState.load(tmp_path / "checkpoint.keras").progress.steps == 2
    assert_same_weights(train_toy(tmp_path, resume=True), load_run(finished_run))


@pytest.mark.parametrize("message", ["loss became nan", "weights became non-finite"])
def test_divergence_keeps_the_last_checkpoint(tmp_path, message):
    models = []

    def inject_nan():
        # NaN in an optimizer moment gives a finite loss, and then non-finite weights.
        variable = models[0].weights[0] if "loss" in message else models[0].optimizer.variables[-1]
        variable.assign(np.full(variable.shape, np.nan))

    task = make_toy_task(on_batch=call_at_batch(2, inject_nan), validator=models.append)
    with pytest.raises(UserError, match=f"{message} at step 2"):
        train_toy(tmp_path, task, **CHECKPOINT_EVERY_STEP)
    state = TrainingState.load(tmp_path / "checkpoint.keras")
    assert state.progress.steps == 1
    assert all(np.isfinite(weight).all() for weight in state.model.get_weights())


def test_resume_writes_the_best_model_after_a_crash_between_checkpoint_and_save(tmp_path, monkeypatch):
    validated_weights = []
    original_save_model = RunDirectory.save_model

    def create_validator(model):
        def compute_score():
            validated_weights.append(model.get_weights())
            return [np.nan, 5, 3, 3][len(validated_weights) - 1]

        return compute_score

    def fail_to_save_second_model(run, model):
        if len(validated_weights) == 2:
            raise MemoryError
        original_save_model(run, model)

    monkeypatch.setattr(Schedule, "get_validation_interval", lambda *_: 0)
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(RunDirectory, "save_model", fail_to_save_second_model)
        train_toy(tmp_path, make_toy_task(validator=create_validator), epochs=1)
    with pytest.raises(UserError, match="without the validation data"):
        train_toy(tmp_path, resume=True, epochs=1)
    best_model = train_toy(tmp_path, make_toy_task(validator=create_validator), resume=True, epochs=1)
    assert len(validated_weights) == 4
    np.testing.assert_equal(best_model.get_weights(), validated_weights[1])

    scalars = {}
    for path in sorted(tmp_path.glob("logs/*")):
        for event in tf.compat.v1.train.summary_iterator(str(path)):
            scalars |= {(value.tag, event.step): value.simple_value for value in event.summary.value}
    assert [scalars["validation/Score", step] for step in (2, 3, 4)] == [5, 3, 3]
    assert scalars["training/loss", 4] > 0


def test_finished_run_is_returned_without_building_and_only_for_the_same_settings(finished_run):
    expected_model = load_run(finished_run)
    task = dataclasses.replace(make_toy_task(), build=None, validator=None)
    assert_same_weights(train_toy(finished_run, task, resume=True, jit_compile=True), expected_model)
    with pytest.raises(UserError, match="different dropout, precision"):
        train_toy(finished_run, make_toy_task(dropout=0.5), resume=True, precision="mixed_float16")
    task.examples(None).digest = lambda: "other"
    with pytest.raises(UserError, match="different corpus"):
        train_toy(finished_run, task, resume=True)
    assert_same_weights(load_run(finished_run), expected_model)
