"""The options of the search."""

import dataclasses
from typing import Any, Self

import numpy as np

from keras_align.arguments import require_range
from keras_align.errors import UserError
from keras_align.runtime.seeds import SAMPLING_OPTIONS
from keras_align.runtime.tokenizer import MAX_PIECES

MAX_BEAM_SIZE = 64
LENGTH_MARGIN = 10  # output tokens allowed beyond `max_length_ratio`, which matters for very short sources
_MAX_TEMPERATURE = 1_000_000  # a higher one would give forbidden tokens a probability


@dataclasses.dataclass(frozen=True)
class SearchOptions:
    """Options of the search, which ranks results by `log P / ((5 + L) / 6)^α + β·Σ_j log min(Σ_t a_tj, 1)`.

    L is the output length and a the alignment (Wu et al., 2016).

    Setting `temperature`, `top_k` or `top_p` selects sampling, which needs `beam_size=1`. They apply in that order,
    after `min_length` and `no_repeat_ngram_size`. `log_probs` and `scores` stay those of the unmodified model.

    Attributes:
        beam_size: Hypotheses per sentence, at most 64. 1 is greedy search.
        n_best: Results returned per sentence. Its search ends when this many finished beams rank above the rest.
        length_penalty: α.
        coverage_penalty: β.
        max_length: The maximum number of output tokens, including EOS.
        max_length_ratio: An output also stops at this many tokens per source position, plus 10, so that a model that
            repeats itself does not run to `max_length`. `None` disables this limit. It never falls below
            `min_length` plus 10.
        min_length: The minimum number of output tokens, including EOS.
        no_repeat_ngram_size: If positive, no sequence of this many tokens occurs twice in an output.
        temperature: Divides the logits before sampling. Defaults to 1 if `top_k` or `top_p` is set.
        top_k: Samples from this many most probable tokens.
        top_p: Samples from the fewest most probable tokens whose probabilities sum to at least this value.
    """

    beam_size: int = 4
    n_best: int = 1
    length_penalty: float = 1.5
    coverage_penalty: float = 0.0
    max_length: int = MAX_PIECES
    max_length_ratio: float | None = 2.0
    min_length: int = 0
    no_repeat_ngram_size: int = 0
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, np.generic):  # the options are saved as JSON
                object.__setattr__(self, name, value.item())
        for name in ("beam_size", "n_best", "max_length", "min_length", "no_repeat_ngram_size"):
            _require_integer(name, getattr(self, name))
        require_range("beam_size", self.beam_size, minimum=1, maximum=MAX_BEAM_SIZE)
        require_range("n_best", self.n_best, minimum=1, maximum=self.beam_size)
        require_range("max_length", self.max_length, minimum=1)
        for name in ("length_penalty", "coverage_penalty", "max_length_ratio"):
            require_range(name, getattr(self, name) or 0, minimum=0)
        require_range("min_length", self.min_length, minimum=0)
        if self.min_length > self.max_length:
            raise UserError(
                "`min_length` must be at most `max_length`. "
                f"Received: min_length={self.min_length}, max_length={self.max_length}"
            )
        require_range("no_repeat_ngram_size", self.no_repeat_ngram_size, minimum=0)
        self._validate_sampling()

    @property
    def is_sampling(self) -> bool:
        """Whether tokens are drawn at random."""
        return any(getattr(self, name) is not None for name in SAMPLING_OPTIONS)

    def with_changes(self, **changes: Any) -> Self:
        """Returns a copy with some fields replaced.

        Args:
            **changes: The new values. If they select sampling, `beam_size` and `n_best` default to 1. Otherwise a
                `beam_size` turns sampling off.
        """
        if any(changes.get(name) is not None for name in SAMPLING_OPTIONS):
            changes = {"beam_size": 1, "n_best": 1} | changes
        elif "beam_size" in changes:
            changes = dict.fromkeys(SAMPLING_OPTIONS) | changes
        return dataclasses.replace(self, **changes)

    def _validate_sampling(self) -> None:
        if self.temperature is not None:
            require_range("temperature", self.temperature, above=0, maximum=_MAX_TEMPERATURE)
        if self.top_k is not None:
            _require_integer("top_k", self.top_k)
            require_range("top_k", self.top_k, minimum=1)
        if self.top_p is not None:
            require_range("top_p", self.top_p, above=0, maximum=1)
        if self.is_sampling and self.beam_size > 1:
            settings = ", ".join(f"{name}={getattr(self, name)}" for name in ("beam_size", *SAMPLING_OPTIONS))
            raise UserError(
                "Sampling needs `beam_size=1`, and beam search needs `temperature`, `top_k` and `top_p` to be None. "
                f"Received: {settings}"
            )


def _require_integer(name: str, value: object) -> None:
    if not isinstance(value, int):
        raise UserError(f"`{name}` must be an integer. Received: {name}={value!r}")
