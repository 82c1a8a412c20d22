"""Averaging, validation, model selection and logging, observed through `train`."""

import dataclasses
import logging
import os
import signal

import numpy as np
import pytest

from keras_align.training.run_directory import RunDirectory
from support.toy_task import get_requested_rows, make_toy_task, train_toy

pytestmark = pytest.mark.integration


def test_average_is_the_mean_of_the_last_snapshots_across_a_resume(tmp_path):
    models = []
    weights_by_step = []

    def record_weights(batch_count=None):
        weights_by_step.append(models[-1].get_weights())
        if len(weights_by_step) == 99:
            os.kill(os.getpid(), signal.SIGTERM)
        return len(weights_by_step)  # as a score, it makes the last candidate the best

    def create_validator(model):
        models.append(model)
        return record_weights

    options = {"epochs": 25, "average": 3, "warmup": 0.9}
    task = make_toy_task(on_batch=record_weights, validator=models.append)
    with pytest.raises(KeyboardInterrupt):
        train_toy(tmp_path, task, **options)
    averaged_model = train_toy(tmp_path, dataclasses.replace(task, validator=create_validator), resume=True, **options)
    for weight, *snapshots in zip(averaged_model.get_weights(), *weights_by_step[98:101], strict=True):
        np.testing.assert_allclose(weight, np.mean(snapshots, axis=0), atol=1e-6)
        assert not np.allclose(weight, snapshots[-1], atol=1e-4)


def test_timed_run_validates_at_intervals_and_logs_to_stderr(tmp_path, monkeypatch, capsys, caplog):
    task = make_toy_task(validator=lambda model: lambda: np.float32(1))
    monkeypatch.setattr("time.monotonic", lambda: float(len(get_requested_rows(task))))  # one second per step
    train_toy(tmp_path, task, verbose=True, epochs=None, minutes=1)
    result = RunDirectory(tmp_path).read_manifest().result
    assert result.steps == 60
    assert [entry["steps"] for entry in result.validations] == [20, 40, 60]

    output = capsys.readouterr()
    assert output.out == ""
    assert output.err.count("validation Score 1.00") == 3
    assert "validation Score" not in caplog.text


@pytest.mark.parametrize(("final_score", "keeps_initial_weights"), [(4.0, True), (6.0, False)])
def test_initial_weights_of_fine_tuning_are_a_candidate(tmp_path, caplog, capsys, final_score, keeps_initial_weights):
    validated_weights = []

    def create_validator(model):
        def compute_score():
            validated_weights.append(model.get_weights())
            return 5.0 if len(validated_weights) == 1 else final_score

        return compute_score

    task = dataclasses.replace(make_toy_task(validator=create_validator), is_fine_tuning=True)
    with caplog.at_level(logging.INFO, "keras_align.training"):
        model = train_toy(tmp_path, task, epochs=1)
    initial_weights, final_weights = validated_weights
    assert not np.array_equal(initial_weights[0], final_weights[0])
    np.testing.assert_equal(model.get_weights(), initial_weights if keeps_initial_weights else final_weights)
    assert "initial weights, validation Score 5.00" in caplog.text
    assert ("holds the initial weights" in caplog.text) == keeps_initial_weights
    assert "validation Score" not in capsys.readouterr().err
