"""The command-line options that map to `TrainingOptions`."""

import functools
from collections.abc import Callable
from typing import Any

import click

SEED = click.IntRange(0, 2**31 - 1)

_DECLARATIONS: dict[str, dict[str, Any]] = {
    "epochs": {"type": int, "help": "Passes over the data.  [default: 10]"},
    "minutes": {"type": float, "help": "Training time, validation included, instead of --epochs."},
    "batch_tokens": {"type": int, "help": "Tokens on each side of a batch.  [default: 2048]"},
    "learning_rate": {
        "type": float,
        "help": "Peak learning rate.  [default: 0.512 / width; with --init-from, 10% to 100% of that, for T5 from 50%]",
    },
    "seed": {"type": SEED, "help": "Seed of the initial weights, the batch order and dropout.  [default: 0]"},
    "average": {"type": int, "metavar": "N", "help": "Average N weight snapshots from the last N% of the run."},
    "precision": {"help": "float32, mixed_bfloat16 or mixed_float16.  [default: float32]"},
    "jit_compile": {"is_flag": True, "help": "Compile the step with XLA, at a few static shapes."},
    "strategy": {"help": "mirrored (every GPU) or multi-worker (from TF_CONFIG).  [default: one device]"},
    "checkpoint_seconds": {"type": float, "help": "Interval between checkpoints.  [default: 120]"},
}


def add_training_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the fields of `TrainingOptions` to `command`, which receives them as one argument, `options`."""

    @functools.wraps(command)
    def run_with_options(**arguments: Any) -> None:
        from keras_align.training import TrainingOptions, use_one_core_a_kernel
        from keras_align.training.workers import WorkerGroup

        values = {name: arguments.pop(name) for name in _DECLARATIONS}
        options = TrainingOptions(**{name: value for name, value in values.items() if value is not None})
        if not (options.strategy or options.jit_compile):
            use_one_core_a_kernel()
        WorkerGroup(options.strategy)  # the workers must connect before any other TensorFlow operation runs
        try:
            command(options=options, **arguments)
        except KeyboardInterrupt:
            raise click.ClickException("Interrupted; add --resume to the same command to continue.") from None

    for name, declaration in reversed(_DECLARATIONS.items()):
        flag = "xla" if name == "jit_compile" else name.replace("_", "-")
        click.option(f"--{flag}", name, default=None, **declaration)(run_with_options)
    return run_with_options
