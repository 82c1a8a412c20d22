import keras
import numpy as np
import tensorflow as tf

from keras_align.training.adam import FusedAdam


def test_fused_adam_matches_keras_adam_in_any_variable_order():
    gradients = np.random.default_rng(0).standard_normal((5, 2, 3, 2), "float32")
    results = []
    for optimizer_class in (FusedAdam, keras.optimizers.Adam):
        optimizer = optimizer_class(0.1, 0.9, 0.98, 1e-3, global_clipnorm=1.0)
        weights = [keras.Variable(np.ones((3, 2), "float32"), name="kernel") for _ in range(2)]
        for step_gradients in gradients:
            optimizer.apply(list(map(tf.constant, step_gradients)), weights)
            weights.reverse()
        results.append([weight.numpy() for weight in weights])
    np.testing.assert_allclose(*results, atol=1e-6)
