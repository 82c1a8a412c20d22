"""Attention with a learned query, which reduces a sequence to a vector."""

from typing import Any

import keras
from keras import ops

from keras_align.arguments import require_positive
from keras_align.backend.onednn import matmul_transposed
from keras_align.errors import UserError
from keras_align.layers.base import Layer, declare_inputs, register
from keras_align.layers.core.dropout import Dropout
from keras_align.ops.masking import masked_softmax
from keras_align.types import Nest, Shape, Tensor


@register
class AttentionPooling(Layer):
    """A weighted mean of a sequence, whose weights come from a learned query.

    `u_t = tanh(W·x_t + b)`, `a = softmax(qᵀu)`, `output = Σ_t a_t·x_t`.
    (Yang et al., 2016, "Hierarchical Attention Networks for Document Classification".)

    With H heads, each has its own query `q` and averages its own D/H consecutive features of `x`, so the output width
    stays D. A row without valid positions gives zeros. The output has no Keras mask.

    Args:
        units: The width of `u_t` and of each query. Defaults to D.
        num_heads: The number of queries, H. It must divide D.
        dropout: The dropout rate of the attention weights.
        use_bias: Whether the projection has the bias `b`.
        kernel_initializer: The initializer of `W` and the queries.
        bias_initializer: The initializer of `b`.
        kernel_regularizer: The regularizer of `W` and the queries.
        bias_regularizer: The regularizer of `b`.
        kernel_constraint: The constraint on `W` and the queries.
        bias_constraint: The constraint on `b`.
        seed: The seed of the dropout, as in Keras's attention layers. Initializers take their own seed.
        **kwargs: Base layer arguments, such as `name`, `dtype` and `activity_regularizer`.

    Call arguments:
        x: Shape (B, T, D).
        x_mask: Shape (B, T), true at valid positions. Defaults to the Keras mask of `x`.
        return_attention_scores: Whether to also return the attention weights, before dropout.
        training: Whether to apply dropout.

    Returns:
        The output (B, D) and, with `return_attention_scores`, the weights: (B, T) for one head, else (B, H, T).

    >>> x = np.ones((2, 9, 6), "float32")
    >>> output, weights = ka.layers.AttentionPooling(num_heads=3)(x, return_attention_scores=True)
    >>> output.shape, weights.shape
    (TensorShape([2, 6]), TensorShape([2, 3, 9]))
    """

    def __init__(
        self,
        units: int | None = None,
        num_heads: int = 1,
        dropout: float = 0.0,
        use_bias: bool = True,
        kernel_initializer: Any = "glorot_uniform",
        bias_initializer: Any = "zeros",
        kernel_regularizer: Any = None,
        bias_regularizer: Any = None,
        kernel_constraint: Any = None,
        bias_constraint: Any = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        require_positive(units=units, num_heads=num_heads)
        if not use_bias and (bias_regularizer is not None or bias_constraint is not None):
            raise UserError(
                "`bias_regularizer` and `bias_constraint` require `use_bias=True`. "
                f"Received: bias_regularizer={bias_regularizer!r}, bias_constraint={bias_constraint!r}"
            )
        self.units = units
        self.num_heads = num_heads
        self.dropout = dropout
        self.use_bias = use_bias
        self.kernel_initializer = keras.initializers.get(kernel_initializer)
        self.bias_initializer = keras.initializers.get(bias_initializer)
        self.kernel_regularizer = keras.regularizers.get(kernel_regularizer)
        self.bias_regularizer = keras.regularizers.get(bias_regularizer)
        self.kernel_constraint = keras.constraints.get(kernel_constraint)
        self.bias_constraint = keras.constraints.get(bias_constraint)
        self.seed = seed
        self.attention_dropout = Dropout(dropout, seed=seed, dtype=self.dtype_policy, name="attention_dropout")

    def build(self, x_shape: Shape) -> None:
        width = x_shape[-1]
        if width is None or width % self.num_heads:
            raise UserError(
                "`x.shape[-1]` must be static and divisible by `num_heads`. "
                f"Received: x.shape={tuple(x_shape)}, num_heads={self.num_heads}"
            )
        units = self.units or width
        self.key = self.build_dense(
            width,
            units,
            "key",
            activation="tanh",
            use_bias=self.use_bias,
            kernel_initializer=_clone_initializer(self.kernel_initializer),
            bias_initializer=_clone_initializer(self.bias_initializer),
            kernel_regularizer=self.kernel_regularizer,
            bias_regularizer=self.bias_regularizer,
            kernel_constraint=self.kernel_constraint,
            bias_constraint=self.bias_constraint,
        )
        self.query = self.add_weight(
            (units, self.num_heads),
            _clone_initializer(self.kernel_initializer),
            regularizer=self.kernel_regularizer,
            constraint=self.kernel_constraint,
            name="query",
        )

    @declare_inputs(x="B T D")
    def call(
        self,
        x: Tensor,
        x_mask: Tensor | None = None,
        return_attention_scores: bool = False,
        training: bool | None = None,
    ) -> Tensor:
        x = ops.cast(x, self.compute_dtype)  # `TimeDistributed` bypasses the cast in `__call__`
        keys = self.key(x, training=training)
        # Not a transpose of `keys @ query`: tf2onnx miscompiles that for one head.
        queries = ops.expand_dims(ops.transpose(ops.cast(self.query, keys.dtype)), 0)
        scores = matmul_transposed(queries, keys)
        weights = masked_softmax(scores, None if x_mask is None else ops.expand_dims(x_mask, 1))
        output = self._sum_heads(x, self.attention_dropout(weights, training=training))
        if not return_attention_scores:
            return output
        return output, ops.squeeze(weights, 1) if self.num_heads == 1 else weights

    def compute_mask(self, inputs: Nest, previous_mask: Nest = None) -> None:
        """Returns `None`, because the output has no time axis."""
        return None

    def _sum_heads(self, x: Tensor, weights: Tensor) -> Tensor:
        """Returns the sum (B, D) of `x` (B, T, D), with each head's `weights` (B, H, T) on its own features."""
        # Weighting all D features per head and keeping the diagonal blocks avoids transposing `x`.
        head_width = x.shape[-1] // self.num_heads
        sums = ops.matmul(weights, x)
        head_sums = [sums[:, head, head * head_width : (head + 1) * head_width] for head in range(self.num_heads)]
        return ops.concatenate(head_sums, axis=-1)


def _clone_initializer(initializer: Any) -> Any:
    """An unseeded Keras initializer repeats its random values on every call, which would correlate two weights."""
    return initializer.clone() if isinstance(initializer, keras.Initializer) else initializer
