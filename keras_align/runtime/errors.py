"""The exceptions for invalid input. They are defined here because the runtime works without the rest of the package."""

from collections.abc import Iterable, Iterator
from typing import Protocol, TypeVar


class UserError(ValueError):
    """An argument, file or model is invalid. The command prints it as one line; other exceptions keep a traceback."""


class InvalidItemsError(UserError):
    """Some lines or images were invalid. It is raised after all the others were processed.

    Attributes:
        errors: The message for each invalid item, by its zero-based index.
        results: From a method that returns a list of texts, that list, with `""` for each invalid item. Empty when
            raised by an iterator, which has already yielded every result.
        summary: How many of the items were invalid, as a sentence.
    """

    errors: dict[int, str]
    results: list[str]
    summary: str


class ItemResult(Protocol):
    """The result for one line or image."""

    @property
    def error(self) -> str | None:
        """Why the item was not processed, or `None`."""


class TextResult(ItemResult, Protocol):
    """A translation or a caption."""

    @property
    def text(self) -> str:
        """The generated text."""


_Result = TypeVar("_Result", bound=ItemResult)


def raise_after_results(results: Iterable[_Result], item_type: str) -> Iterator[_Result]:
    """Yields all `results`, then raises `InvalidItemsError` if any has an `error`. `item_type` is a plural noun."""
    errors = {}
    result_count = 0
    for result in results:
        if result.error is not None:
            errors[result_count] = result.error
        result_count += 1
        yield result
    if errors:
        summary = f"{len(errors)} of {result_count} {item_type} could not be processed; their results are empty."
        error = InvalidItemsError(f"{summary} First error: {next(iter(errors.values()))}")
        error.errors = errors
        error.results = []
        error.summary = summary
        raise error


def collect_texts(results: Iterable[TextResult]) -> list[str]:
    """Returns the text of each of `results`. An `InvalidItemsError` from them gets that list as its `results`."""
    texts = []
    try:
        for result in results:
            texts.append(result.text)
    except InvalidItemsError as error:
        error.results = texts
        raise
    return texts
