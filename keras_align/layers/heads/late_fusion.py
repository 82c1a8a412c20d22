"""Late fusion: an ensemble of decoders whose token probabilities are mixed at each step."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from keras import ops

from keras_align.errors import UserError
from keras_align.layers.base import Layer, declare_inputs, register
from keras_align.layers.core.decoder import Decoder
from keras_align.layers.heads.output_head import OutputHead
from keras_align.ops.validation import fill_invalid_with_nan, is_in_range
from keras_align.types import Nest, Shape, Tensor

_MIN_PROBABILITY = 1e-30  # keeps the logarithm finite


@register
class FusedDecoder(Decoder):
    """Runs several decoders on the same tokens, and concatenates their features for a `FusedHead`.

    `y = [decoder_1(tokens, memory_1); …; decoder_M(tokens, memory_M)]`. The alignment is the mean of their alignments.
    (Yao et al., 2018, "Exploring Visual Relationship for Image Captioning", section 3.5.)

    Args:
        decoders: One or more decoders with the same vocabulary size and padding id.
        **kwargs: Base layer arguments, such as `name` and `dtype`.

    Call arguments:
        tokens: The target token ids, starting with the BOS token.
        memory: A tuple with the memory of each decoder. All have the same length and mask.
        memory_mask: Boolean (B, S), false at padding. Defaults to the Keras mask of each memory.
        return_attention_scores: Whether to also return the alignment.
        training: Whether the decoders run in training mode.

    Returns:
        The features y, or `(y, alignment)` with `return_attention_scores`.

    Shapes: `tokens` (B, T), `memory` a tuple of (B, S, Dm) -> (B, T, the sum of the widths); alignment (B, T, S).

    >>> L = ka.layers
    >>> decoders = [L.ShowTellDecoder(L.TokenEmbedding(10, width), keras.layers.GRUCell(6)) for width in (8, 3)]
    >>> memory = np.ones((1, 5, 4), "float32")
    >>> L.FusedDecoder(decoders)(np.array([[1, 4, 7]]), (memory, memory)).shape
    TensorShape([1, 3, 11])
    """

    def __init__(self, decoders: Sequence[Decoder], **kwargs: Any) -> None:
        vocabularies = [(decoder.embedding.vocabulary_size, decoder.embedding.pad_id) for decoder in decoders]
        if len(set(vocabularies)) != 1:
            raise UserError(
                "`decoders` must be one or more decoders with the same (vocabulary_size, pad_id). "
                f"Received: {vocabularies}"
            )
        super().__init__(decoders[0].embedding, **kwargs)
        self.decoders = list(decoders)
        self.max_length = min((decoder.max_length for decoder in decoders if decoder.max_length), default=None)

    def build(self, tokens_shape: Shape, memory_shape: Shape) -> None:
        if not isinstance(memory_shape[0], list | tuple) or len(memory_shape) != len(self.decoders):
            raise UserError(
                f"`memory` must be a tuple with one entry for each of the {len(self.decoders)} decoders. "
                f"Received: memory.shape={memory_shape}"
            )
        for decoder, decoder_memory_shape in zip(self.decoders, memory_shape, strict=True):
            if not decoder.built:
                decoder.build(tokens_shape, decoder_memory_shape)

    @declare_inputs(tokens="B T: int32")  # each decoder validates and sanitizes its memory
    def call(
        self,
        tokens: Tensor,
        memory: Nest,
        memory_mask: Tensor | None = None,
        return_attention_scores: bool = False,
        training: bool | None = None,
    ) -> Nest:
        # Keras passes implicit masks as a tuple. Each decoder then gets the implicit mask of its own memory.
        has_explicit_mask = memory_mask is not None and not isinstance(memory_mask, list | tuple)
        mask_arguments = {"memory_mask": memory_mask} if has_explicit_mask else {}
        outputs = [
            decoder(tokens, decoder_memory, return_attention_scores=True, **mask_arguments)
            for decoder, decoder_memory in zip(self.decoders, memory, strict=True)
        ]
        features, alignment = _merge_outputs(*zip(*outputs, strict=True))
        return (features, alignment) if return_attention_scores else features

    def start(self, memory: Nest, mask: Tensor, max_length: int | None = None) -> tuple[Nest, Nest]:
        """Returns a tuple of the decoders' contexts and a tuple of their initial states; see `Decoder.start`."""
        outputs = [
            decoder.start(decoder_memory, mask, max_length)
            for decoder, decoder_memory in zip(self.decoders, memory, strict=True)
        ]
        contexts, states = zip(*outputs, strict=True)
        return contexts, states

    def step(self, token: Tensor, index: Tensor, context: Nest, state: Nest) -> tuple[Tensor, Nest, Tensor]:
        """Decodes one token per beam with every decoder; see `Decoder.step`."""
        outputs = [
            decoder.step(token, index, decoder_context, decoder_state)
            for decoder, decoder_context, decoder_state in zip(self.decoders, context, state, strict=True)
        ]
        decoder_features, next_states, decoder_alignments = zip(*outputs, strict=True)
        features, alignment = _merge_outputs(decoder_features, decoder_alignments)
        return features, next_states, alignment


def _merge_outputs(features: Sequence[Tensor], alignments: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    return ops.concatenate(list(features), axis=-1), sum(alignments) * (1 / len(alignments))


@register
class FusedHead(Layer):
    """Mixes the probabilities, not the logits, of several heads: `log Σ_m share_m·softmax(head_m(features_m))`.

    (Yao et al., 2018, "Exploring Visual Relationship for Image Captioning", section 3.5.)

    Args:
        heads: The `OutputHead` of each decoder.
        shares: The mixture weight of each head. They must be positive and sum to 1.
        train_apart: Whether the training loss is the mean of the heads' losses rather than the mixture's loss.
        **kwargs: Base layer arguments, such as `name` and `dtype`.

    Call arguments:
        features: The output of a `FusedDecoder`.

    Returns:
        The log-probabilities, in float32.

    Shapes: `features` (..., the sum of the heads' widths) -> (..., V).

    >>> heads = [ka.layers.OutputHead(ka.layers.TokenEmbedding(10, width)) for width in (8, 3)]
    >>> ka.layers.FusedHead(heads, shares=[0.7, 0.3])(np.ones((2, 11), "float32")).shape
    TensorShape([2, 10])
    """

    def __init__(
        self, heads: Sequence[OutputHead], shares: Sequence[float], train_apart: bool = True, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        if len(shares) != len(heads) or min(shares, default=0) <= 0 or not math.isclose(sum(shares), 1, abs_tol=1e-6):
            raise UserError(f"`shares` must be {len(heads)} positive numbers that sum to 1. Received: shares={shares}")
        self.heads = list(heads)
        self.shares = list(shares)
        self.train_apart = train_apart

    def build(self, features_shape: Shape) -> None:
        widths = [head.embedding.width for head in self.heads]
        if features_shape[-1] != sum(widths):
            raise UserError(
                f"The width of `features` must be the sum of the heads' widths {widths}. "
                f"Received: features.shape={features_shape}"
            )
        for head, width in zip(self.heads, widths, strict=True):
            head.build((None, width))

    @declare_inputs(features="... D")
    def call(self, features: Tensor) -> Tensor:
        members = zip(self.heads, self._split_features(features), self.shares, strict=True)
        probabilities = sum(share * ops.softmax(head(head_features)) for head, head_features, share in members)
        return ops.log(probabilities + _MIN_PROBABILITY)

    def compute_token_losses(self, features: Tensor, labels: Tensor, label_smoothing: float) -> Tensor:
        """Computes the loss that `train_apart` selects at each position; see `OutputHead.compute_token_losses`."""
        if self.train_apart:
            head_losses = [
                head.compute_token_losses(head_features, labels, label_smoothing)
                for head, head_features in zip(self.heads, self._split_features(features), strict=True)
            ]
            return sum(head_losses) * (1 / len(head_losses))
        log_probs = self(features)
        label_log_probs = ops.squeeze(ops.take_along_axis(log_probs, ops.expand_dims(labels, -1), axis=-1), -1)
        losses = -(1 - label_smoothing) * label_log_probs - label_smoothing * ops.mean(log_probs, axis=-1)
        return fill_invalid_with_nan(losses, is_in_range(labels, 0, log_probs.shape[-1] - 1))

    def get_joint_loss_head(self) -> "FusedHead":
        """Returns a head with the same weights whose loss is the cross-entropy of the mixture."""
        return FusedHead(self.heads, self.shares, train_apart=False, dtype=self.dtype_policy, name=self.name)

    def _split_features(self, features: Tensor) -> list[Tensor]:
        split_indices = np.cumsum([head.embedding.width for head in self.heads])[:-1].tolist()
        return ops.split(features, split_indices, axis=-1)
