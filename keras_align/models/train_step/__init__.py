"""The steps of `fit` and `evaluate` with the built-in loss. `loss` is shared by one module per backend."""

import keras

from keras_align.models.train_step.loss import evaluate_batch as run_test_step

if keras.backend.backend() == "jax":
    from keras_align.models.train_step.jax_step import run_test_step, run_train_step  # type: ignore[assignment]
elif keras.backend.backend() == "torch":
    from keras_align.models.train_step.torch_step import run_train_step  # type: ignore[assignment]
else:
    from keras_align.models.train_step.tensorflow_step import run_train_step  # type: ignore[assignment]

__all__ = ["run_test_step", "run_train_step"]
