"""Gradients of a conformance case on TensorFlow."""

import keras
import numpy as np
from keras import ops

from support.conformance.inputs import compute_valid_mask


def compute_valid_loss(case, outputs):
    """Returns a fixed, generic scalar function of the outputs at the unpadded positions of the default ids."""
    loss = 0.0
    for output, axes in zip(keras.tree.flatten(outputs), case.output_axes, strict=True):
        is_valid = compute_valid_mask(axes)
        feature_shape = tuple(output.shape[is_valid.ndim :])
        coefficients = np.random.default_rng(0).standard_normal(is_valid.shape + feature_shape, "float32")
        is_valid = is_valid.reshape(is_valid.shape + (1,) * len(feature_shape))
        valid_output = ops.where(is_valid, ops.cast(output, "float32"), 0.0)
        loss += ops.sum(valid_output * coefficients + 0.1 * ops.square(valid_output))
    return loss


def get_differentiable_inputs(case, inputs):
    return keras.tree.flatten([inputs[name] for name, kind in case.arguments.items() if kind.is_differentiable])


def is_differentiable(case):
    return any(kind.is_differentiable for kind in case.arguments.values())


def reset_seed_states(layer):
    """Makes the next training call draw the same dropout masks and noise as the one after any other reset."""
    weight_ids = {id(weight) for weight in layer.weights}
    seed_states = [variable for variable in layer.variables if id(variable) not in weight_ids]
    for index, seed_state in enumerate(seed_states):
        seed_state.assign(np.array([index, 0], seed_state.dtype))
