"""Adam with one fused kernel per weight, where Keras's Adam runs a dozen small operations."""

from typing import Any

import keras
import tensorflow as tf

from keras_align.layers.base import register
from keras_align.types import Tensor


@register
class FusedAdam(keras.optimizers.Optimizer):
    """The update rule of `keras.optimizers.Adam`, for dense gradients on the TensorFlow backend.

    Args:
        learning_rate: The step size.
        beta_1: Decay rate of the first moment estimate.
        beta_2: Decay rate of the second moment estimate.
        epsilon: Added to the denominator for numerical stability.
        **kwargs: Arguments of `keras.optimizers.Optimizer`, such as `global_clipnorm`.
    """

    def __init__(self, learning_rate: float, beta_1: float, beta_2: float, epsilon: float, **kwargs: Any) -> None:
        super().__init__(learning_rate, **kwargs)
        self.beta_1 = beta_1
        self.beta_2 = beta_2
        self.epsilon = epsilon

    def build(self, variables: list[keras.Variable]) -> None:
        if self.built:
            return
        super().build(variables)
        self.first_moments, self.second_moments = self.add_optimizer_variables(variables, ["mean", "square"])
        self._index_by_variable_id = {id(_get_tf_variable(variable)): index for index, variable in enumerate(variables)}

    def update_step(self, gradient: Tensor, variable: Any, learning_rate: Tensor) -> None:
        weight = _get_tf_variable(variable)
        # Under a distribution strategy, `weight` is one replica's component of the variable that `build` received.
        container = tf.distribute.get_strategy().extended.value_container(weight)
        index = self._index_by_variable_id[id(container)]
        step = tf.cast(self.iterations + 1, tf.float32)
        tf.raw_ops.ResourceApplyAdam(
            var=weight.handle,
            m=self.first_moments[index].value.handle,
            v=self.second_moments[index].value.handle,
            beta1_power=self.beta_1**step,
            beta2_power=self.beta_2**step,
            lr=learning_rate,
            beta1=self.beta_1,
            beta2=self.beta_2,
            epsilon=self.epsilon,
            grad=gradient,
        )

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "beta_1": self.beta_1, "beta_2": self.beta_2, "epsilon": self.epsilon}


def _get_tf_variable(variable: keras.Variable | tf.Variable) -> tf.Variable:
    return variable.value if isinstance(variable, keras.Variable) else variable
