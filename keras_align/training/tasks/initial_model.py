"""The model that a run starts from: a new one, or an earlier run's for fine-tuning."""

import os
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeAlias

from keras_align.arguments import require_choice
from keras_align.errors import UserError
from keras_align.models import Seq2Seq
from keras_align.text import Tokenizer
from keras_align.training.run_directory import load_run
from keras_align.types import FilePath

Architecture: TypeAlias = str | Callable[..., Seq2Seq] | None


def validate_model_arguments(
    architecture: Architecture,
    architecture_names: Collection[str],
    init_from: FilePath | None,
    new_model_arguments: Mapping[str, Any],
) -> None:
    """Raises `UserError` unless the arguments select either a new model or a run to fine-tune.

    Args:
        architecture: A name, a builder function, or `None`.
        architecture_names: The names that the task accepts.
        init_from: The run to fine-tune, or `None`.
        new_model_arguments: The arguments that apply only to a new model; `None` for those not passed.
    """
    if init_from is None:
        if architecture is None:
            raise UserError("Pass a model to train (--model), or a run to start from (--init-from).")
        if not callable(architecture):
            require_choice("model", architecture, architecture_names)
        return
    inapplicable_names = [name for name, value in new_model_arguments.items() if value is not None]
    if callable(architecture):
        inapplicable_names.append("architecture")
    if inapplicable_names:
        raise UserError(
            "A fine-tuned model keeps the architecture and vocabulary of `init_from`; "
            f"omit {', '.join(f'`{name}`' for name in inapplicable_names)}."
        )


def get_model_settings(
    architecture: Architecture, init_from: FilePath | None, vocabulary_size: int, model_options: Mapping[str, Any]
) -> dict[str, Any]:
    """Returns the entries of `Task.settings` that identify the initial model."""
    settings: dict[str, Any] = {"model_options": dict(model_options)}
    if init_from is None:
        settings |= {"init_from": None, "vocabulary_size": vocabulary_size}
    else:
        settings["init_from"] = os.path.abspath(init_from)
    if not callable(architecture):
        settings["model"] = architecture
    return settings


def load_parent_model(init_from: FilePath, architecture: Architecture, is_captioner: bool) -> Seq2Seq:
    """Loads the model to fine-tune. Raises `UserError` if it has another task, or a name other than `architecture`."""
    model = load_run(init_from)
    if not (model.source_spec.is_captioner if is_captioner else model.source_spec.is_text):
        raise UserError(f"{init_from} does not hold a {'captioner' if is_captioner else 'translator'}.")
    if architecture is not None and architecture != model.name:
        raise UserError(f"{init_from} holds a {model.name} model, not a {architecture} model.")
    return model


def get_tokenizer(model: Seq2Seq) -> Tokenizer:
    """Returns `model.tokenizer`. Raises `UserError` if a builder function did not set it."""
    if model.tokenizer is None:
        raise UserError("The model must hold the tokenizer that it was given: Seq2Seq(..., tokenizer=tokenizer).")
    return model.tokenizer
