"""Token embeddings, which an output head can share."""

import math
from typing import Any

import keras
from keras import ops

from keras_align.arguments import require_positive, require_range
from keras_align.backend.trace_mode import TraceMode, is_mode_active
from keras_align.layers.base import Layer, register
from keras_align.layers.cloning import SharedInClones
from keras_align.types import Tensor


@register
class TokenEmbedding(SharedInClones, Layer):
    """Embeds token ids and masks the padding.

    `√D·E[token]`, where E is initialized with standard deviation `1/√D`. The outputs then have unit variance, and so do
    the logits if E is also the output matrix. (Vaswani et al., 2017, "Attention Is All You Need", section 3.4.)

    Args:
        vocabulary_size: The number of token ids, V.
        width: The embedding width, D.
        pad_id: The id of the padding token.
        scale: The factor of the embeddings, instead of `√D`.
        use_logit_bias: Whether the layer also holds a bias per token, which an `OutputHead` adds to its logits.
        **kwargs: Base layer arguments, such as `name` and `dtype`.

    Call arguments:
        tokens: Integer ids of any shape (...).

    Returns:
        The embeddings (..., D), with a Keras mask that is false at `pad_id`. In a `Decoder` with
        `starts_with_padding`, the mask is true at the first position.

    >>> ka.layers.TokenEmbedding(vocabulary_size=10, width=8)(np.array([[4, 7, 0]])).shape
    TensorShape([1, 3, 8])
    """

    def __init__(
        self,
        vocabulary_size: int,
        width: int,
        pad_id: int = 0,
        scale: float | None = None,
        use_logit_bias: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        require_positive(vocabulary_size=vocabulary_size, width=width)
        if scale is not None:
            require_range("scale", scale, above=0, below=math.inf)
        self.vocabulary_size = vocabulary_size
        self.width = width
        self.pad_id = pad_id
        self.scale = scale
        self.use_logit_bias = use_logit_bias
        self.output_scale = scale or width**0.5
        self.autocast = False  # half precision would round ids that are passed as floats
        initializer = keras.initializers.RandomNormal(stddev=width**-0.5)
        self.table = self.add_weight((vocabulary_size, width), initializer, name="table")
        if use_logit_bias:
            self.logit_bias = self.add_weight((vocabulary_size,), "zeros", name="logit_bias", autocast=False)
        self.built = True

    def call(self, tokens: Tensor) -> Tensor:
        embeddings = ops.take(self.table, ops.cast(tokens, "int32"), axis=0)
        if self.output_scale != 1:
            embeddings = embeddings * self.output_scale
        return ops.cast(embeddings, self.compute_dtype)

    def compute_mask(self, tokens: Tensor, previous_mask: Tensor | None = None) -> Tensor:
        mask = ops.not_equal(tokens, self.pad_id)
        if not is_mode_active(TraceMode.STARTS_WITH_PADDING):
            return mask
        if len(mask.shape) < 2:  # the tokens of one decoding step, which are never padding
            return ops.ones_like(mask)
        return ops.concatenate([ops.ones_like(mask[:, :1]), mask[:, 1:]], axis=1)
