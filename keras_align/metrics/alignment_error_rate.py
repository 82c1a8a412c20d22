"""Alignment error rate (Och and Ney, 2003), and the reader of Pharaoh-format word alignments."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from keras_align.arguments import require_choice
from keras_align.errors import UserError
from keras_align.metrics.input_files import read_input_file, zip_text_lines
from keras_align.metrics.score import Score, require_equal_lengths
from keras_align.types import FilePath

Link = tuple[int, int]  # (source word index, target word index)

_LINK_PATTERN = re.compile(r"(\d{1,9})([-p?])(\d{1,9})", re.IGNORECASE | re.ASCII)
# A 0-based file with this many aligned sentences almost certainly has a link to a first word.
_MIN_SENTENCES_TO_INFER_BASE = 10


def aer(
    hypotheses: Sequence[Collection[Link]],
    sure: Sequence[Collection[Link]],
    possible: Sequence[Collection[Link]] | None = None,
) -> Score:
    """Computes the alignment error rate, `1 - (|A ∩ S| + |A ∩ P|) / (|A| + |S|)`. Lower is better.

    Args:
        hypotheses: The predicted links A of each sentence pair, as (source index, target index) pairs.
        sure: The required reference links S, with the same index base.
        possible: The optional reference links. P is their union with `sure`.

    Returns:
        A `Score` whose corpus score is computed from the counts summed over all sentence pairs.
    """
    possible = sure if possible is None else possible
    require_equal_lengths(hypotheses, sure, "sure")
    require_equal_lengths(hypotheses, possible, "possible")
    match_counts = []
    link_counts = []
    for link_collections in zip(hypotheses, sure, possible, strict=True):
        predicted_links, sure_links, possible_links = map(_convert_to_set, link_collections)
        match_counts.append(len(predicted_links & sure_links) + len(predicted_links & (sure_links | possible_links)))
        link_counts.append(len(predicted_links) + len(sure_links))
    sentence_rates = list(map(_compute_error_rate, match_counts, link_counts))
    return Score.from_fractions(sentence_rates, "AER", _compute_error_rate(sum(match_counts), sum(link_counts)))


def _convert_to_set(links: Collection[Link]) -> set[Link]:
    return {(source, target) for source, target in links}


def _compute_error_rate(match_count: int, link_count: int) -> float:
    return 1 - match_count / link_count if link_count else 0.0


@dataclass(frozen=True)
class Alignments:
    """The contents of a Pharaoh file.

    Attributes:
        sure: The 0-based sure links of each sentence pair.
        possible: The 0-based possible links of each sentence pair, including the sure links.
        base: The index of a sentence's first word in the file, 0 or 1.
    """

    sure: list[set[Link]]
    possible: list[set[Link]]
    base: int


def read_alignments(
    hypotheses: FilePath,
    references: FilePath,
    hypotheses_base: int | None = None,
    references_base: int | None = None,
) -> tuple[Alignments, Alignments]:
    """Reads two line-aligned Pharaoh files, in which `i-j` is a sure link and `ipj` or `i?j` a possible link.

    Args:
        hypotheses: The file of predicted links.
        references: The file of reference links.
        hypotheses_base: The index of a sentence's first word in `hypotheses`, 0 or 1. By default it is inferred
            from the links, and an ambiguous file is an error.
        references_base: The same for `references`.

    Returns:
        The predicted and the reference `Alignments`.
    """
    require_choice("hypotheses_base", hypotheses_base, (None, 0, 1))
    require_choice("references_base", references_base, (None, 0, 1))
    rows = list(zip_text_lines([read_input_file(hypotheses), read_input_file(references)]))
    hypothesis_lines = [(line_number, row[0]) for line_number, row in rows]
    reference_lines = [(line_number, row[1]) for line_number, row in rows]
    return (
        _parse_alignments(hypotheses, hypothesis_lines, hypotheses_base, "--hypotheses-base"),
        _parse_alignments(references, reference_lines, references_base, "--references-base"),
    )


def _parse_alignments(path: FilePath, lines: list[tuple[int, str]], base: int | None, option_name: str) -> Alignments:
    sure: list[set[Link]] = [set() for _ in lines]
    possible: list[set[Link]] = [set() for _ in lines]
    for index, (line_number, line) in enumerate(lines):
        for text in line.split():
            match = _LINK_PATTERN.fullmatch(text)
            if match is None:
                raise UserError(f"{path}, line {line_number}: {text!r:.40} is not a link such as 3-4 or 3p4.")
            link = (int(match[1]), int(match[3]))
            if base == 1 and 0 in link:
                raise UserError(
                    f"{path}, line {line_number}: {text} contains index 0, but the indices are 1-based. "
                    f"Pass {option_name} 0, or remove the links to the NULL word."
                )
            possible[index].add(link)
            if match[2] == "-":
                sure[index].add(link)
    if base is None:
        base = _infer_base(path, possible, option_name)
    return Alignments(_subtract_base(sure, base), _subtract_base(possible, base), base)


def _infer_base(path: FilePath, sentence_links: list[set[Link]], option_name: str) -> int:
    """Returns the index base of a file, or raises `UserError` if its links are ambiguous."""
    all_links = set().union(*sentence_links)
    if not all_links or (0, 0) in all_links:
        return 0
    has_zero_index = any(0 in link for link in all_links)
    is_long_file = sum(map(bool, sentence_links)) >= _MIN_SENTENCES_TO_INFER_BASE
    # In a long file without a 0-0 link, index 0 may be the NULL word of 1-based indices.
    if has_zero_index != is_long_file:
        return 0 if has_zero_index else 1
    raise UserError(f"Cannot infer whether {path} is 0-based or 1-based; pass {option_name} 0 or {option_name} 1.")


def _subtract_base(sentence_links: list[set[Link]], base: int) -> list[set[Link]]:
    return [{(source - base, target - base) for source, target in links} for links in sentence_links]
