"""The interface between a decoder and beam search."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, Self

from keras_align.backend.trace_mode import TraceMode, disable_autograph, trace_mode_scope
from keras_align.layers.base import Layer
from keras_align.layers.core.token_embedding import TokenEmbedding
from keras_align.types import Nest, Tensor


def _unmask_start_token(method: Callable[..., Nest]) -> Callable[..., Nest]:
    """Decorates a method of a decoder, so that each `TokenEmbedding` in it follows `starts_with_padding`."""

    @disable_autograph
    @functools.wraps(method)
    def scoped_method(self: "Decoder", *args: Any, **kwargs: Any) -> Nest:
        if not self.starts_with_padding:
            return method(self, *args, **kwargs)
        with trace_mode_scope(TraceMode.STARTS_WITH_PADDING):
            return method(self, *args, **kwargs)

    return scoped_method


class Decoder(Layer):
    """The base class of every decoder. Search and export require only `build`, `call`, `start` and `step`.

    With B batch items and K beams, the *context* has B rows and is constant. The *state* starts with B rows. The search
    repeats it to R = B·K rows, in which the beams of a batch item are adjacent, and reorders it after each step.
    Every tensor in both has its rows on axis 0. A state axis whose initial size is 0 may grow. The exception is an
    attention `Cache` in the state: it keeps B rows, which the beams share.

    Args:
        embedding: The `TokenEmbedding` of the target tokens.
        **kwargs: Base layer arguments, such as `name` and `dtype`.

    Attributes:
        max_length: The maximum number of positions, at which the search stops, or `None` if there is no limit.
        starts_with_padding: Whether the BOS id is the padding id, as in T5 and Marian. The mask of every
            `TokenEmbedding` that the decoder calls is then true at position 0. `Seq2Seq` sets it from its special ids.
    """

    max_length: int | None = None
    starts_with_padding: bool = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name in ("step", "layer_alignments"):
            if inspect.isfunction(vars(cls).get(name)):
                setattr(cls, name, _unmask_start_token(vars(cls)[name]))

    def __init__(self, embedding: TokenEmbedding, **kwargs: Any) -> None:
        starts_with_padding = kwargs.pop("starts_with_padding", False)  # from a subclass's own `from_config`
        super().__init__(**kwargs)
        self.embedding = embedding
        self.starts_with_padding = starts_with_padding

    @_unmask_start_token
    def __call__(self, *args: Any, **kwargs: Any) -> Nest:
        return super().__call__(*args, **kwargs)

    def call(
        self,
        tokens: Tensor,
        memory: Nest,
        memory_mask: Tensor | None = None,
        return_attention_scores: bool = False,
        training: bool | None = None,
    ) -> Tensor:
        """Decodes all positions with teacher forcing.

        Args:
            tokens: The target ids (B, T).
            memory: The encoder's output: a sequence (B, S, Dm), or a tuple that starts with one.
            memory_mask: Shape (B, S), true at valid positions.
            return_attention_scores: Whether to also return the alignment.
            training: Whether to apply dropout.

        Returns:
            The features (B, T, D) and, with `return_attention_scores`, the alignment (B, T, S).
        """
        raise NotImplementedError

    def start(self, memory: Nest, mask: Tensor, max_length: int | None = None) -> tuple[Nest, Nest]:
        """Prepares incremental decoding.

        Args:
            memory: The encoder's output, as for `call`. Masked positions may hold any value.
            mask: Shape (B, S), true at the valid positions of `memory`.
            max_length: If given, the state must keep its shape for this many steps.

        Returns:
            The context and the initial state.
        """
        raise NotImplementedError

    def step(self, token: Tensor, index: Tensor, context: Nest, state: Nest) -> tuple[Tensor, Nest, Tensor]:
        """Decodes one position.

        Args:
            token: The input ids (R,).
            index: The position of `token`, a scalar.
            context: The context from `start`.
            state: The state from `start` or from the previous step.

        Returns:
            The features (R, D), the next state and the alignment (R, S).
        """
        raise NotImplementedError

    def report(self, state: Nest) -> dict[str, Tensor]:
        """Returns named values (R, ...) from the `state` of the last step, which the search stores per token."""
        return {}

    def layer_alignments(self, tokens: Tensor, memory: Nest, memory_mask: Tensor | None) -> list[Tensor]:
        """Returns the teacher-forced alignment (B, T, S) of each layer that attends to `memory`, first layer first.

        The arguments are those of `call`.
        """
        _, alignment = self(tokens, memory, memory_mask=memory_mask, return_attention_scores=True)
        return [alignment]

    @_unmask_start_token
    def compute_mask(self, tokens: Tensor, previous_mask: Tensor | None = None) -> Tensor:
        return self.embedding.compute_mask(tokens)

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        return {**config, "starts_with_padding": True} if self.starts_with_padding else config

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        arguments = dict(config)
        starts_with_padding = arguments.pop("starts_with_padding", False)  # a subclass need not accept it
        decoder = super().from_config(arguments)
        decoder.starts_with_padding = starts_with_padding
        return decoder
