"""Layer and RMS normalization, and the residual connection that contains either."""

from typing import Any, ClassVar

from keras import ops

from keras_align.arguments import require_range
from keras_align.backend.gradients import Backward, call_with_custom_gradient, tracks_intermediate_values
from keras_align.layers.base import Layer, declare_inputs, register
from keras_align.layers.core.dropout import Dropout
from keras_align.types import Shape, Tensor

DEFAULT_EPSILON = 1e-6


class _Normalization(Layer):
    """Normalizes the last axis. `subtracts_mean` also decides whether there is an offset β."""

    subtracts_mean: ClassVar[bool]

    def __init__(self, epsilon: float = DEFAULT_EPSILON, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        require_range("epsilon", epsilon, minimum=0)
        self.epsilon = epsilon

    def build(self, x_shape: Shape) -> None:
        self.gamma = self.add_weight(x_shape[-1:], "ones", name="gamma", autocast=False)
        if self.subtracts_mean:
            self.beta = self.add_weight(x_shape[-1:], "zeros", name="beta", autocast=False)

    @declare_inputs(x="... D")
    def call(self, x: Tensor, training: bool | None = None) -> Tensor:
        float32_x = ops.cast(x, "float32")
        # The closed-form gradient halves the passes over memory, but only standard operations can be exported.
        if training and tracks_intermediate_values():
            standardized = call_with_custom_gradient(self._standardize, float32_x)
        else:
            standardized, _ = self._standardize(float32_x)
        output = standardized * ops.cast(self.gamma, "float32")
        if self.subtracts_mean:
            output = ops.add(output, ops.cast(self.beta, "float32"))
        return ops.cast(output, self.compute_dtype)

    def _standardize(self, x: Tensor) -> tuple[Tensor, Backward]:
        centered = self._center(x)
        mean_square = ops.mean(ops.power(centered, 2.0), axis=-1, keepdims=True)
        root_mean_square = ops.sqrt(mean_square + self.epsilon)
        standardized = centered / root_mean_square

        def backward(upstream: Tensor) -> Tensor:
            projection = ops.mean(upstream * standardized, axis=-1, keepdims=True)
            return (self._center(upstream) - standardized * projection) / root_mean_square

        return standardized, backward

    def _center(self, x: Tensor) -> Tensor:
        return x - ops.mean(x, axis=-1, keepdims=True) if self.subtracts_mean else x


@register
class LayerNorm(_Normalization):
    """Layer normalization over the last axis, in an op pattern that ONNX Runtime fuses into one operator.

    `y = γ·(x − mean(x)) / √(var(x) + ε) + β`, computed in float32. (Ba et al., 2016, "Layer Normalization".)

    Args:
        epsilon: ε, which prevents a division by zero.
        **kwargs: Base layer arguments, such as `name` and `dtype`.

    Call arguments:
        x: Shape (..., D).
        mask: The shape of `x` without its last axis, true at valid positions. Defaults to the Keras mask of `x`.
        training: Whether to use the faster closed-form gradient. The output is the same.

    Returns:
        A tensor with the shape of `x`.

    >>> ka.layers.LayerNorm()(np.ones((2, 5, 8), "float32")).shape
    TensorShape([2, 5, 8])
    """

    subtracts_mean = True


@register
class RMSNorm(_Normalization):
    """Root mean square normalization over the last axis.

    `y = γ·x / √(mean(x²) + ε)`, computed in float32.
    (Zhang and Sennrich, 2019, "Root Mean Square Layer Normalization".)

    Args:
        epsilon: ε, which prevents a division by zero.
        **kwargs: Base layer arguments, such as `name` and `dtype`.

    Call arguments:
        x: Shape (..., D).
        mask: The shape of `x` without its last axis, true at valid positions. Defaults to the Keras mask of `x`.
        training: Whether to use the faster closed-form gradient. The output is the same.

    Returns:
        A tensor with the shape of `x`.

    >>> ka.layers.RMSNorm()(np.ones((2, 5, 8), "float32")).shape
    TensorShape([2, 5, 8])
    """

    subtracts_mean = False


NORMALIZATION_CLASSES: dict[str, type[LayerNorm | RMSNorm]] = {"layer": LayerNorm, "rms": RMSNorm}


class Residual(Layer):
    """The residual connection around a sublayer f, used as `residual(x, f(residual.prepare_input(x)))`.

    Args:
        width: The size of the last axis of `x`.
        dropout: The dropout rate of the sublayer's output.
        norm_first: Whether to compute `x + Dropout(f(LN(x)))` rather than `LN(x + Dropout(f(x)))`.
        norm: The unbuilt normalization layer, LN.
        seed: The seed of the dropout masks.
        **kwargs: Base layer arguments, such as `name` and `dtype`.
    """

    def __init__(
        self, width: int, dropout: float, norm_first: bool, norm: Layer, seed: int | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.width = width
        self.dropout = dropout
        self.norm_first = norm_first
        self.drop = Dropout(dropout, seed, dtype=self.dtype_policy)
        self.norm = norm
        self.norm.build((None, width))
        self.built = True

    def prepare_input(self, x: Tensor) -> Tensor:
        """Returns the sublayer's input: `x`, normalized if `norm_first`."""
        return self.norm(x) if self.norm_first else x

    def call(self, x: Tensor, sublayer_output: Tensor) -> Tensor:
        output = x + self.drop(sublayer_output)
        return output if self.norm_first else self.norm(output)
