"""Small layers with which encoders create and use mask tensors."""

from keras import ops

from keras_align.layers.base import Layer, register
from keras_align.ops.masking import get_mask_or_ones, masked_mean
from keras_align.types import Tensor


@register
class MaskOf(Layer):
    """Returns the implicit Keras mask of a sequence as a tensor.

    Call arguments:
        sequence: (B, S, D).
        mask: Its Keras mask, which Keras passes.

    Returns:
        Boolean (B, S), all true if the sequence has no mask.
    """

    def call(self, sequence: Tensor, mask: Tensor | None = None) -> Tensor:
        return get_mask_or_ones(sequence, mask)

    def compute_mask(self, inputs: Tensor, previous_mask: Tensor | None = None) -> None:
        return None


@register
class CountMask(Layer):
    """Returns the boolean mask (B, N) of a padded sequence (B, N, D) whose rows have `count` (B,) valid entries."""

    def call(self, sequence: Tensor, count: Tensor) -> Tensor:
        positions = ops.arange(ops.shape(sequence)[1], dtype="int32")
        return ops.expand_dims(positions, 0) < ops.expand_dims(count, 1)


@register
class MaskedMean(Layer):
    """Returns the mean (B, D) of a sequence's valid entries. An empty row gives 0, where Keras's pooling gives NaN."""

    def call(self, sequence: Tensor, is_valid: Tensor) -> Tensor:
        return masked_mean(sequence, is_valid)
