"""Training any `Seq2Seq` into a run directory: starting, resuming and finishing."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable
from typing import Any

import keras

from keras_align.data import Examples
from keras_align.errors import UserError
from keras_align.models import Seq2Seq
from keras_align.training.checkpoint import TrainingState
from keras_align.training.console import log_to_stderr
from keras_align.training.hooks import AveragingHook, CheckpointHook, Hook, LoggingHook, ValidationHook
from keras_align.training.initial_loss import compute_relative_loss
from keras_align.training.loop import TrainingLoop
from keras_align.training.options import TrainingOptions
from keras_align.training.output_directory import delete_staging_directories, lock_directory, require_empty_directory
from keras_align.training.run_directory import RunDirectory, RunManifest, load_run
from keras_align.training.schedule import Schedule, get_default_learning_rate
from keras_align.training.step import DistributedStep, compile_for_training
from keras_align.training.workers import WorkerGroup
from keras_align.types import FilePath

_logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Task:
    """The model, the data and the validation metric of a run.

    Attributes:
        settings: JSON values that describe the task. They are recorded, and must not change on resuming.
        build: Returns the model to train, new or from an earlier run. Not called if there is a checkpoint.
        examples: Returns the training data for a model. When a finished run is resumed, it receives the saved model,
            to compare the data's digest.
        validator: Returns a function that scores the model's current weights, higher being better; or `None`.
        metric: The name of that score.
        deliver: Returns the uncompiled model to save as `model.keras`, which shares the trained model's weights.
        peak_rate: The peak learning rate if the options specify none. By default it depends on the model's width.
        describe: Receives the examples and the `RunDirectory`, and writes any additional files. Only the chief
            calls it.
        is_fine_tuning: Whether `build` returns a trained model. If so, its loss on the examples sets the default
            learning rate, and the initial weights are validated and kept unless training matches or exceeds their
            score.
    """

    settings: dict[str, Any]
    build: Callable[[], Seq2Seq]
    examples: Callable[[Seq2Seq], Examples]
    validator: Callable[[Seq2Seq], Callable[[], float] | None]
    metric: str
    deliver: Callable[[Seq2Seq], Seq2Seq] = Seq2Seq.with_changes
    peak_rate: float | None = None
    describe: Callable[[Any, RunDirectory], None] | None = None
    is_fine_tuning: bool = False


def train(
    task: Task,
    folder: FilePath,
    options: TrainingOptions | None = None,
    resume: bool = False,
    verbose: bool = True,
) -> Seq2Seq:
    """Trains a task into a run directory, which is locked meanwhile. Only the chief worker validates and writes.

    Args:
        task: The model, the data and the validation metric.
        folder: The run directory. It must be new or empty unless `resume` is true.
        options: The training options; by default `TrainingOptions()`.
        resume: Whether to continue from the directory's checkpoint. Without a checkpoint the run starts from the
            beginning, and a finished run is returned unchanged. The settings and the data must be the same.
        verbose: Whether to write progress to stderr. If false, the messages go to the `keras_align.training`
            logger under the application's logging configuration.

    Returns:
        The model with the best validation score or, without validation, the last. Workers other than the chief
        return the last.
    """
    options = options or TrainingOptions()
    run = RunDirectory(folder)
    workers = WorkerGroup(options.strategy)
    # A finished run is only read, so it may be on a read-only file system.
    is_finished = resume and run.manifest_path.exists() and run.read_manifest().result is not None
    lock = lock_directory(run.path) if workers.is_chief and not is_finished else contextlib.nullcontext()
    with lock, log_to_stderr(verbose), workers.translate_worker_errors():
        settings = {**task.settings, **options.get_fixed_settings()}
        manifest = run.read_manifest() if resume and run.manifest_path.exists() else None
        directory_state = (manifest and manifest.to_dict(), run.checkpoint_path.exists())
        workers.require_same_value((settings, directory_state), "settings and, to resume, the same run directory")
        if manifest is None:
            require_empty_directory(run.path)
        else:
            _require_unchanged(run, manifest, settings)
            if manifest.result is not None:
                saved_model = load_run(run.path)
                _require_unchanged(run, manifest, {"corpus": task.examples(saved_model).digest()})
                return saved_model
        return _run_training(task, run, manifest, options, workers, verbose)


def _run_training(
    task: Task,
    run: RunDirectory,
    previous_manifest: RunManifest | None,
    options: TrainingOptions,
    workers: WorkerGroup,
    verbose: bool,
) -> Seq2Seq:
    state = _load_or_create_state(task, run, options, workers)
    model = state.model
    examples = task.examples(model)
    corpus_setting = {"corpus": examples.digest()}
    workers.require_same_value((corpus_setting, state.progress.steps), "training data and checkpoint")
    if previous_manifest is not None:
        _require_unchanged(run, previous_manifest, corpus_setting)
    fixed_learning_rate = options.learning_rate or task.peak_rate
    relative_loss = None
    if previous_manifest is not None and state.progress.steps:  # the schedule stays the one that the run started with
        relative_loss = previous_manifest.relative_loss
    elif task.is_fine_tuning and fixed_learning_rate is None:
        worker_losses = workers.all_gather(compute_relative_loss(model, examples))
        relative_loss = float(worker_losses[0, 0])  # the chief's, since workers' hardware may round differently
    default_learning_rate = get_default_learning_rate(model.decoder.embedding.width, relative_loss, model.name)
    schedule = Schedule(options, fixed_learning_rate or default_learning_rate)

    output_model = task.deliver(model)
    hooks: list[Hook] = []
    if workers.is_chief:
        compute_score = task.validator(model)
        if compute_score is None and state.progress.validations:
            raise UserError(f"Cannot resume {run.path} without the validation data that it was started with.")
        settings = {**task.settings, **options.get_fixed_settings(), **corpus_setting}
        run.write_manifest(RunManifest(settings, relative_loss))
        delete_staging_directories(run.path)
        if task.describe is not None:
            task.describe(examples, run)
        hooks = _create_hooks(task, run, state, schedule, compute_score, output_model, verbose)
        _logger.info("%s examples, %s parameters", f"{len(examples):,}", f"{model.count_params():,}")
        if relative_loss is not None:
            _logger.info("Peak learning rate %.2g, for a relative loss of %.2f", default_learning_rate, relative_loss)
    TrainingLoop(DistributedStep(model, examples, options, workers), schedule, state.progress, hooks).run()
    workers.wait_for_all()  # no worker exits before the chief has written the result
    return load_run(run.path) if workers.is_chief else output_model


def _require_unchanged(run: RunDirectory, manifest: RunManifest, settings: dict[str, Any]) -> None:
    changed_names = manifest.find_changed_settings(settings)
    if changed_names:
        raise UserError(f"Cannot resume {run.path}: it was started with different {', '.join(changed_names)}.")


def _load_or_create_state(
    task: Task, run: RunDirectory, options: TrainingOptions, workers: WorkerGroup
) -> TrainingState:
    keras.utils.set_random_seed(options.seed)
    with workers.strategy.scope():
        if run.checkpoint_path.exists():
            state = TrainingState.load(run.checkpoint_path)
        else:
            state = TrainingState(task.build())
            compile_for_training(state.model, options.precision)
    # Recreates Keras's unused metrics outside the strategy, so that the chief can save them without the other workers.
    state.model.compile(state.model.optimizer)
    return state


def _create_hooks(
    task: Task,
    run: RunDirectory,
    state: TrainingState,
    schedule: Schedule,
    compute_score: Callable[[], float] | None,
    output_model: Seq2Seq,
    verbose: bool,
) -> list[Hook]:
    has_validation = compute_score is not None
    save_model = functools.partial(run.save_model, output_model)
    validation_hook = ValidationHook(state, schedule, compute_score, task.metric, save_model, task.is_fine_tuning)
    logging_hook = LoggingHook(state.progress, run.log_directory, task.metric if has_validation else None, verbose)
    checkpoint_hook = CheckpointHook(state, schedule, run, has_validation, listeners=[validation_hook, logging_hook])
    # The checkpoint comes last, so that it includes the step's snapshot and score.
    return [AveragingHook(state, schedule), validation_hook, logging_hook, checkpoint_hook]
