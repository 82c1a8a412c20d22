"""The result of translating one line."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from .sentences import join_sentences
from .types import Arrays

_SUMMED_OUTPUTS = ("lengths", "log_probs", "scores")
_PER_TARGET_TOKEN_OUTPUTS = ("ids", "steps")
_PER_SOURCE_TOKEN_OUTPUTS = ("source_steps",)
_JOINABLE_OUTPUTS = (*_SUMMED_OUTPUTS, *_PER_TARGET_TOKEN_OUTPUTS, *_PER_SOURCE_TOKEN_OUTPUTS, "finished", "alignment")


class Translation(NamedTuple):
    """The best result for one line.

    Attributes:
        text: The translation, as one line.
        source_ids: The token ids of the source, with EOS after each sentence and without the source prefix.
        outputs: This result's row of each output of the search; empty for a blank or invalid line. For a line that
            was split, per-token outputs are concatenated, `lengths`, `log_probs` and `scores` are sums, and
            `alignment` is block diagonal. `alignment` has no columns for the source prefix.
        sentences: For a line that was split, the result for each sentence, with all of the search's outputs.
        error: Why the line was not translated, or `None`.
    """

    text: str
    source_ids: list[int]
    outputs: Mapping[str, np.ndarray]
    sentences: tuple["Translation", ...] = ()
    error: str | None = None

    @property
    def finished(self) -> bool:
        """False if the search stopped at its length limit."""
        return bool(self.outputs.get("finished", True))


def remove_source_prefix(translation: Translation, prefix_length: int) -> Translation:
    """Returns one sentence's `translation` without the ids and outputs of its first `prefix_length` source tokens."""
    if not prefix_length:
        return translation
    outputs = dict(translation.outputs)
    for name in outputs.keys() & {"alignment", *_PER_SOURCE_TOKEN_OUTPUTS}:
        outputs[name] = outputs[name][..., prefix_length:]
    return translation._replace(source_ids=translation.source_ids[prefix_length:], outputs=outputs)


def join_translations(sentences: Sequence[Translation]) -> Translation:
    """Combines the translations of the non-blank `sentences` of one line."""
    if len(sentences) == 1:
        return sentences[0]
    text = join_sentences(sentence.text for sentence in sentences)
    source_ids = list(itertools.chain.from_iterable(sentence.source_ids for sentence in sentences))
    return Translation(text, source_ids, _JoinedOutputs(sentences), tuple(sentences))


class _JoinedOutputs(Mapping[str, np.ndarray]):
    """Joins each output on access, because the alignment's size is quadratic in the length of the line."""

    def __init__(self, sentences: Sequence[Translation]) -> None:
        self._sentences = sentences
        self._names = [name for name in sentences[0].outputs if name in _JOINABLE_OUTPUTS]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self._names:
            raise KeyError(name)
        values = [_remove_padding(sentence)[name] for sentence in self._sentences]
        if name == "finished":
            return np.all(values, axis=0)
        if name == "alignment":
            return _build_block_diagonal(values)
        if name in _SUMMED_OUTPUTS:
            return np.sum(values, axis=0, dtype=values[0].dtype)
        return np.concatenate(values)


def _remove_padding(sentence: Translation) -> Arrays:
    outputs = dict(sentence.outputs)
    target_tokens = slice(outputs.get("lengths"))
    source_tokens = slice(len(sentence.source_ids))
    for name, value in outputs.items():
        if name == "alignment":
            outputs[name] = value[target_tokens, source_tokens]
        elif name in _PER_TARGET_TOKEN_OUTPUTS:
            outputs[name] = value[target_tokens]
        elif name in _PER_SOURCE_TOKEN_OUTPUTS:
            outputs[name] = value[source_tokens]
    return outputs


def _build_block_diagonal(blocks: Sequence[np.ndarray]) -> np.ndarray:
    matrix = np.zeros(np.sum([block.shape for block in blocks], axis=0), blocks[0].dtype)
    row = 0
    column = 0
    for block in blocks:
        row_count, column_count = block.shape
        matrix[row : row + row_count, column : column + column_count] = block
        row += row_count
        column += column_count
    return matrix
