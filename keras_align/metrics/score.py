"""The result type and the argument validation that all metrics share."""

from collections.abc import Sequence, Sized
from dataclasses import dataclass
from typing import TypeVar

from keras_align.errors import UserError

# Papers report all of these metrics scaled by 100, as sacreBLEU does.
SCALE = 100.0

Item = TypeVar("Item")


@dataclass(frozen=True)
class Score:
    """A metric's result, scaled by 100.

    Attributes:
        score: The corpus score. It is the mean of `sentences` only for CIDEr-D, ROUGE-L and SPICE.
        sentences: One score per hypothesis, in input order.
        signature: The metric's settings, to report with the score.
    """

    score: float
    sentences: tuple[float, ...]
    signature: str

    def __repr__(self) -> str:
        return f"Score({self.score:.2f}, {len(self.sentences)} sentences, {self.signature!r})"

    @classmethod
    def from_fractions(cls, sentences: Sequence[float], signature: str, corpus: float | None = None) -> "Score":
        """Creates a `Score` from unscaled values.

        Args:
            sentences: The unscaled score of each hypothesis.
            signature: The metric's settings.
            corpus: The unscaled corpus score. Defaults to the mean of `sentences`.

        Returns:
            A `Score` with every value multiplied by 100.
        """
        if corpus is None:
            corpus = sum(sentences) / len(sentences)
        return cls(SCALE * corpus, tuple(SCALE * value for value in sentences), signature)


def require_equal_lengths(hypotheses: Sized, references: Sized, references_name: str = "references") -> None:
    """Raises `UserError` unless both arguments have the same nonzero length."""
    pair_count = min(len(hypotheses), len(references))
    if len(hypotheses) != len(references):
        missing_item = "references" if len(hypotheses) > pair_count else "hypothesis"
        raise UserError(
            f"`hypotheses` and `{references_name}` must have the same length: index {pair_count} has no "
            f"{missing_item}. Received: len(hypotheses)={len(hypotheses)}, len({references_name})={len(references)}"
        )
    if not pair_count:
        raise UserError("`hypotheses` is empty, so there is nothing to score.")


def validate_corpus(hypotheses: Sequence[Item], references: Sequence[Sequence[Item]]) -> None:
    """Raises `UserError` unless each hypothesis has a nonempty list of references."""
    if isinstance(hypotheses, str):
        raise UserError(f"`hypotheses` must be a list, not a string. Received: hypotheses={hypotheses!r:.60}")
    require_equal_lengths(hypotheses, references)
    for index, item_references in enumerate(references):
        if isinstance(item_references, str):
            raise UserError(f"`references[{index}]` must be a list, not a string. Received: {item_references!r:.60}")
        if not len(item_references):
            raise UserError(f"`references[{index}]` is empty; each hypothesis requires at least one reference.")


def validate_text_corpus(hypotheses: Sequence[str], references: Sequence[Sequence[str]]) -> None:
    """Applies `validate_corpus`, and rejects sentences that are not strings, such as bytes or lists of tokens."""
    validate_corpus(hypotheses, references)
    for index, (hypothesis, item_references) in enumerate(zip(hypotheses, references, strict=True)):
        for text in (hypothesis, *item_references):
            if not isinstance(text, str):
                raise UserError(
                    f"`hypotheses[{index}]` and each item of `references[{index}]` must be a string. "
                    f"Received: {text!r:.60}"
                )
