"""`kill -9` at 20 random times during one run of the command."""

import json
import random
import signal
import subprocess
import time
import zipfile

import pytest

from keras_align.data.dates import date_pairs
from keras_align.training import load_run
from support.commands import LAUNCHER
from support.toy_task import assert_same_weights

pytestmark = pytest.mark.slow

KILL_COUNT = 20


def read_checkpoint_steps(run_directory):
    if not (run_directory / "checkpoint.keras").exists():
        return 0
    with zipfile.ZipFile(run_directory / "checkpoint.keras") as archive:
        assert archive.testzip() is None
        return json.loads(archive.read("progress.json"))["steps"]


def wait_until(condition, process):
    while not condition():
        assert process.poll() is None, "The run ended before it could be killed."
        time.sleep(0.005)


def suspend_if_saving(run_directory, process, stale_staging_directories):
    """Returns whether `process` is now suspended with a checkpoint partly written."""

    def is_saving():
        staging_directories = set(run_directory.glob(".partial-*")) - stale_staging_directories
        return any((directory / "checkpoint.keras").exists() for directory in staging_directories)

    if is_saving():
        process.send_signal(signal.SIGSTOP)
        time.sleep(0.1)
        if is_saving():
            return True
        process.send_signal(signal.SIGCONT)
    return False


def start_and_kill(command, run_directory, kill_index, rng):
    """Kills the command during startup, during a save or after a checkpoint, depending on `kill_index`."""
    initial_steps = read_checkpoint_steps(run_directory)
    stale_staging_directories = set(run_directory.glob(".partial-*"))
    process = subprocess.Popen(command)
    try:
        if kill_index % 5 == 0:
            deadline = time.monotonic() + rng.uniform(0, 12)
            wait_until(
                lambda: time.monotonic() > deadline or read_checkpoint_steps(run_directory) > initial_steps, process
            )
        elif kill_index % 5 == 3:
            wait_until(lambda: suspend_if_saving(run_directory, process, stale_staging_directories), process)
        else:
            wait_until(lambda: read_checkpoint_steps(run_directory) > initial_steps, process)
            time.sleep(rng.uniform(0, 1))
    finally:
        process.kill()
    assert process.wait() == -signal.SIGKILL


@pytest.fixture
def train_command(tmp_path):
    for name, lines in zip(("source", "target"), zip(*date_pairs(600), strict=True), strict=True):
        (tmp_path / name).write_text("\n".join(lines))
    options = "--model transformer --width 8 --num-layers 1 --intermediate-dim 8 --num-heads 2 --vocabulary-size 400"
    options += " --batch-tokens 64 --epochs 40 --average 95 --resume"
    return [*LAUNCHER, "train", *options.split(), f"--source={tmp_path / 'source'}", f"--target={tmp_path / 'target'}"]


def test_run_killed_twenty_times_matches_an_uninterrupted_run(train_command, tmp_path):
    run_directory = tmp_path / "killed"
    rng = random.Random(0)
    step_counts = []
    for kill_index in range(KILL_COUNT):
        start_and_kill(
            [*train_command, f"--out={run_directory}", "--checkpoint-seconds=0.05"], run_directory, kill_index, rng
        )
        step_counts.append(read_checkpoint_steps(run_directory))
    print("Steps in the checkpoint after each kill:", step_counts)
    assert step_counts == sorted(step_counts)

    subprocess.run([*train_command, f"--out={run_directory}"], check=True)
    subprocess.run([*train_command, f"--out={tmp_path / 'uninterrupted'}"], check=True)
    assert_same_weights(load_run(run_directory), load_run(tmp_path / "uninterrupted"), atol=0)
