"""Maps a decoder's features to logits, and computes the training loss."""

from typing import Any

from keras import ops

from keras_align.backend.gradients import Backward, call_with_custom_gradient, must_recompute_intermediate_values
from keras_align.backend.onednn import matmul_transposed
from keras_align.backend.trace_mode import TraceMode, is_mode_active
from keras_align.errors import UserError
from keras_align.layers.base import Layer, declare_inputs, register
from keras_align.layers.core.token_embedding import TokenEmbedding
from keras_align.ops.validation import fill_invalid_with_nan, is_in_range
from keras_align.types import Shape, Tensor

_LOWEST_FLOAT32 = -3.4e38
_MIN_PROBABILITY = 2e-38  # just above the smallest normal float32, so that the logarithm is finite


@register
class OutputHead(Layer):
    """Computes the logit of each token from its embedding: `logits = features·Eᵀ`.

    If the embedding has `use_logit_bias`, its bias is added.

    (Press and Wolf, 2017, "Using the Output Embedding to Improve Language Models".)

    Args:
        embedding: The output embedding E. Pass the decoder's `TokenEmbedding` to tie the weights, or a separate one.
        **kwargs: Base layer arguments, such as `name` and `dtype`.

    Call arguments:
        features: The decoder's output, with the embedding's width.

    Returns:
        The logits, in float32.

    Shapes: `features` (..., D) -> (..., V).

    >>> head = ka.layers.OutputHead(ka.layers.TokenEmbedding(vocabulary_size=10, width=8))
    >>> head(np.ones((2, 5, 8), "float32")).shape
    TensorShape([2, 5, 10])
    """

    def __init__(self, embedding: TokenEmbedding, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.embedding = embedding

    def build(self, features_shape: Shape) -> None:
        if features_shape[-1] != self.embedding.width:
            raise UserError(
                f"`features` must have the output embedding's width, {self.embedding.width}. "
                f"Received: features.shape={features_shape}"
            )

    @declare_inputs(features="... D")
    def call(self, features: Tensor) -> Tensor:
        if len(features.shape) == 2:
            return self._compute_logits(features)
        logits = self._compute_logits(ops.reshape(features, (-1, self.embedding.width)))
        return ops.reshape(logits, (*ops.shape(features)[:-1], self.embedding.vocabulary_size))

    def compute_token_losses(self, features: Tensor, labels: Tensor, label_smoothing: float) -> Tensor:
        """Computes the cross-entropy at each position, with labels smoothed uniformly over the vocabulary.

        The loss equals `−log P(label) + ε·features·(E_label − mean(E))`, in which only the first term needs all V
        logits. Its value is capped at 87, where float32 probabilities underflow, but its gradient is always exact.

        Args:
            features: The decoder's output, (..., D).
            labels: The target token ids, (...).
            label_smoothing: The probability mass ε that is spread over the vocabulary.

        Returns:
            The float32 losses, with the shape of `labels`. An id outside the vocabulary raises an error or gives NaN.
        """
        vocabulary_size = self.embedding.vocabulary_size
        table = ops.cast(self.embedding.table, "float32")
        flat_features = ops.reshape(features, (-1, self.embedding.width))
        if self.embedding.use_logit_bias:  # the bias is the embedding of a constant feature
            table = ops.concatenate([table, ops.expand_dims(self.embedding.logit_bias, 1)], axis=1)
            flat_features = ops.concatenate([flat_features, ops.ones_like(flat_features[:, :1])], axis=1)
        flat_labels = ops.reshape(labels, (-1,))
        label_embeddings = ops.take(table, flat_labels, axis=0)
        # A matmul, because the gradient of `ops.mean` makes several passes over the table.
        mean_embedding = ops.matmul(ops.full((1, vocabulary_size), 1 / vocabulary_size, "float32"), table)
        smoothed_embeddings = (1 - label_smoothing) * label_embeddings + label_smoothing * mean_embedding

        float32_features = ops.cast(flat_features, "float32")
        label_logit = ops.sum(float32_features * label_embeddings, axis=1)
        smoothed_target_logit = ops.sum(float32_features * smoothed_embeddings, axis=1)
        negative_log_likelihood = _compute_negative_log_likelihood(
            ops.cast(flat_features, self.compute_dtype), ops.cast(table, self.compute_dtype), flat_labels
        )
        # The first term has the gradient of the whole sum.
        log_sum_exp = negative_log_likelihood + ops.stop_gradient(label_logit)
        losses = ops.reshape(log_sum_exp - smoothed_target_logit, ops.shape(labels))
        return fill_invalid_with_nan(losses, is_in_range(labels, 0, vocabulary_size - 1))

    def get_joint_loss_head(self) -> "OutputHead":
        """Returns a head whose loss is the cross-entropy of this head's output, which is this head itself."""
        return self

    def _compute_logits(self, flat_features: Tensor) -> Tensor:
        if is_mode_active(TraceMode.CONVERSION) and not is_mode_active(TraceMode.ONNX):
            # This changes no value. It keeps LiteRT's converter from folding a preceding scale, such as an
            # `RMSNorm`'s, into the table, which would store a tied embedding twice.
            flat_features = ops.maximum(flat_features, _LOWEST_FLOAT32)
        table = ops.cast(self.embedding.table, self.compute_dtype)
        logits = ops.cast(matmul_transposed(flat_features, table), "float32")
        return logits + self.embedding.logit_bias if self.embedding.use_logit_bias else logits


def _compute_probabilities(features: Tensor, table: Tensor) -> Tensor:
    logits = ops.matmul(features, ops.transpose(table))
    # bfloat16 has the range of float32, but most probabilities would underflow in float16.
    return ops.softmax(logits if "bfloat16" in str(logits.dtype) else ops.cast(logits, "float32"))


def _compute_negative_log_likelihood(features: Tensor, table: Tensor, labels: Tensor) -> Tensor:
    """Returns the value of `−log P(label)`, with the gradient of `logsumexp(logits)`.

    The upstream gradient scales the (rows, D) operands. The (rows, V) probabilities are computed once and never scaled.
    """

    def compute_forward(features: Tensor, table: Tensor) -> tuple[Tensor, Backward]:
        forward_probabilities = _compute_probabilities(features, table)

        def compute_gradients(upstream: Tensor) -> tuple[Tensor, Tensor]:
            probabilities = forward_probabilities
            if must_recompute_intermediate_values():
                probabilities = _compute_probabilities(features, table)  # for second derivatives
            probabilities = ops.cast(probabilities, features.dtype)
            scale = ops.cast(ops.expand_dims(upstream, 1), features.dtype)
            features_gradient = ops.matmul(probabilities, table) * scale
            table_gradient = ops.matmul(ops.transpose(probabilities), features * scale)
            return features_gradient, table_gradient

        label_probabilities = ops.take_along_axis(forward_probabilities, ops.expand_dims(labels, 1), axis=1)
        label_probabilities = ops.cast(ops.squeeze(label_probabilities, 1), "float32")
        return -ops.log(label_probabilities + _MIN_PROBABILITY), compute_gradients

    return call_with_custom_gradient(compute_forward, features, table)
