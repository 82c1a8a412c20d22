"""Options that several of the inference and export commands share."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

PATH = click.Path(path_type=Path)

seed_option = click.option("--seed", type=int, help="For sampling: makes the output reproducible.  [default: random]")
split_sentences_option = click.option(
    "--split-sentences/--no-split-sentences",
    default=None,
    help="Translate each sentence of a line separately, or the line whole.  [default: the model's setting]",
)
provider_option = click.option(
    "--provider", help="For model.onnx: ONNX Runtime's execution provider, such as CUDAExecutionProvider."
)

# By field of `SearchOptions`: the option, its type and its help.
SEARCH_OPTIONS = {
    "beam_size": ("--beam", int, "Beam size; 1 is greedy. An export's search options are fixed when it is exported."),
    "length_penalty": ("--length-penalty", float, "Higher values favor longer outputs in beam search."),
    "min_length": ("--min-length", int, "The minimum number of output tokens, including EOS."),
    "max_length": ("--max-length", int, "The maximum number of output tokens, including EOS."),
    "no_repeat_ngram_size": ("--no-repeat-ngram-size", int, "No sequence of this many tokens occurs twice; 0 is off."),
    "temperature": ("--temperature", float, "Sample, with the logits divided by this value."),
    "top_k": ("--top-k", int, "Sample from this many most probable tokens."),
    "top_p": ("--top-p", float, "Sample from the most probable tokens that together have this probability."),
}


def add_search_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds `SEARCH_OPTIONS` to `command`, which receives those that were given as the dictionary `search`."""

    @functools.wraps(command)
    def run_command(**arguments: Any) -> None:
        values = {name: arguments.pop(name) for name in SEARCH_OPTIONS}
        command(**arguments, search={name: value for name, value in values.items() if value is not None})

    decorated: Callable[..., None] = run_command
    for name, (option, value_type, description) in reversed(SEARCH_OPTIONS.items()):
        decorated = click.option(option, name, type=value_type, help=description)(decorated)
    return decorated
