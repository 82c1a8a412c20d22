"""Training a model into a run directory, and loading the result."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from keras_align.training.cpu_threads import use_one_core_a_kernel
    from keras_align.training.imported_run import import_run
    from keras_align.training.options import TrainingOptions
    from keras_align.training.run_directory import load_lexicon, load_run
    from keras_align.training.task import Task, train
    from keras_align.training.tasks.captioner import train_captioner
    from keras_align.training.tasks.relations import load_relations, train_relations
    from keras_align.training.tasks.translator import train_translator

__all__ = [
    "Task",
    "TrainingOptions",
    "import_run",
    "load_lexicon",
    "load_relations",
    "load_run",
    "train",
    "train_captioner",
    "train_relations",
    "train_translator",
    "use_one_core_a_kernel",
]

# Imported on first use, so that loading a run imports neither the training loop nor the data readers and metrics.
_MODULE_BY_NAME = {
    "Task": "task",
    "TrainingOptions": "options",
    "import_run": "imported_run",
    "load_lexicon": "run_directory",
    "load_relations": "tasks.relations",
    "load_run": "run_directory",
    "train": "task",
    "train_captioner": "tasks.captioner",
    "train_relations": "tasks.relations",
    "train_translator": "tasks.translator",
    "use_one_core_a_kernel": "cpu_threads",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
