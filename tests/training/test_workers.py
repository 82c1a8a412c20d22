import json
from pathlib import Path

import pytest

from keras_align.errors import UserError
from keras_align.training import load_run
from support.loopback import run_two_workers
from support.toy_task import assert_same_weights, get_requested_rows, make_toy_task, send_signal_at_batch, train_toy


def run_worker(worker_index, directory):
    directory = Path(directory)
    task = make_toy_task(dropout=0.0)
    train_toy(directory / f"private-{worker_index}", task, strategy="multi-worker")
    (directory / f"rows-{worker_index}").write_text(json.dumps(get_requested_rows(task)))
    with pytest.raises(UserError, match="same run directory"):
        train_toy(directory / f"private-{worker_index}", task, resume=True, strategy="multi-worker")

    interrupted_task = make_toy_task(0.0, send_signal_at_batch(5)) if worker_index == "1" else task
    with pytest.raises(KeyboardInterrupt):
        train_toy(directory / "shared", interrupted_task, strategy="multi-worker")
    train_toy(directory / "shared", task, resume=True, strategy="multi-worker")


@pytest.mark.slow
def test_two_workers_match_one_process(tmp_path):
    assert run_two_workers(run_worker, tmp_path) == [0, 0]
    task = make_toy_task(dropout=0.0)
    expected_model = train_toy(tmp_path / "single", task)
    assert_same_weights(load_run(tmp_path / "private-0"), expected_model, atol=1e-5)
    assert_same_weights(load_run(tmp_path / "shared"), expected_model, atol=1e-5)
    assert not (tmp_path / "private-1").exists()
    shards_by_worker = [json.loads((tmp_path / f"rows-{index}").read_text()) for index in range(2)]
    for rows, first_shard, second_shard in zip(get_requested_rows(task), *shards_by_worker, strict=True):
        if len(rows) > 1:
            assert first_shard and second_shard
            assert sorted(first_shard + second_shard) == sorted(rows)


def test_multi_worker_requires_tf_config(tmp_path, monkeypatch):
    monkeypatch.delenv("TF_CONFIG", raising=False)
    with pytest.raises(UserError, match="TF_CONFIG"):
        train_toy(tmp_path, strategy="multi-worker")
