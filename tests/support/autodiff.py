"""Gradients on the active Keras backend."""

import keras
import numpy as np
from keras import ops


def convert_to_numpy(tensors):
    return keras.tree.map_structure(ops.convert_to_numpy, tensors)


def compute_gradients(function, *inputs):
    """Returns the gradients of `sum(function(*inputs))` as a list. Calls may be nested, for second derivatives."""
    inputs = [ops.convert_to_tensor(x) for x in inputs]
    if keras.backend.backend() == "jax":
        import jax

        return jax.grad(lambda arguments: ops.sum(function(*arguments)))(inputs)
    if keras.backend.backend() == "torch":
        import torch

        inputs = [x if x.requires_grad else x.clone().requires_grad_() for x in inputs]
        return list(torch.autograd.grad(function(*inputs).sum(), inputs, create_graph=True))
    import tensorflow as tf

    with tf.GradientTape() as tape:
        tape.watch(inputs)
        total = ops.sum(function(*inputs))
    return [tf.convert_to_tensor(gradient) for gradient in tape.gradient(total, inputs)]


def compile_function(function, input_shapes=None):
    """Compiles `function` where the backend can. On TensorFlow, `input_shapes` declares float32 arguments."""
    if keras.backend.backend() == "jax":
        import jax

        return jax.jit(function)
    if keras.backend.backend() == "torch":
        return function
    import tensorflow as tf

    signature = input_shapes and [tf.TensorSpec(shape) for shape in input_shapes]
    return tf.function(function, input_signature=signature, autograph=False)


def differentiate_numerically(function, x, direction, step=1e-2):
    """Returns the fourth-order central difference of the scalar `function` at `x` along `direction`."""
    values = [float(function(np.float32(x + multiple * step * direction))) for multiple in (-2, -1, 1, 2)]
    return np.dot(values, [1, -8, 8, -1]) / (12 * step)
