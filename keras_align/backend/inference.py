"""Runs a function with data-dependent loops for inference: as a TensorFlow graph, compiled by JAX, or on torch."""

from collections.abc import Callable, Sequence

import keras
from keras import ops

from keras_align.types import Nest, Tensor


def requires_static_shapes() -> bool:
    """Returns whether the backend has only loops whose variables keep their shapes."""
    return keras.backend.backend() == "jax"


def has_xla() -> bool:
    """Returns whether the backend can compile a function with XLA."""
    return keras.backend.backend() in ("tensorflow", "jax")


def create_inference_function(
    function: Callable[..., Nest], layer: keras.Layer, inputs: Sequence[keras.KerasTensor], static: bool
) -> Callable[..., Nest]:
    """Wraps `function` so that it runs without gradients, and always on the current values of the weights.

    Args:
        function: Takes one tensor for each of `inputs`.
        layer: Owns the variables that `function` reads.
        inputs: The shapes and dtypes of the arguments.
        static: Whether XLA compiles `function`, once per shape. It must be true on JAX, and false on torch.
    """
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        signature = None if static else [tf.TensorSpec(x.shape, x.dtype) for x in inputs]
        return tf.function(function, signature, autograph=False, jit_compile=static or None)
    if keras.backend.backend() == "jax":
        return _compile_on_jax(function, layer.variables)
    import torch

    return torch.no_grad()(function)


def _compile_on_jax(function: Callable[..., Nest], variables: Sequence[keras.Variable]) -> Callable[..., Nest]:
    import jax

    # The weights are arguments: `jax.jit` would compile captured values into the program.
    @jax.jit
    def run_with_values(values: list[Tensor], *inputs: Tensor) -> Nest:
        with keras.StatelessScope(list(zip(variables, values, strict=True))):
            return function(*inputs)

    return lambda *inputs: run_with_values([variable.value for variable in variables], *inputs)


def run_static_shape_loop(condition: Callable[..., Tensor], body: Callable[..., Nest], variables: Nest) -> Nest:
    """Runs a `while_loop` over the tuple `variables`, whose shapes do not change."""
    if keras.backend.backend() != "tensorflow":
        return ops.while_loop(condition, body, variables)
    import tensorflow as tf

    def run_body(*current: Nest) -> Nest:
        # TensorFlow cannot infer every size that the body preserves.
        return tf.nest.map_structure(lambda new, old: tf.ensure_shape(new, old.shape), body(*current), variables)

    return tf.while_loop(condition, run_body, variables)


def run_dynamic_shape_loop(condition: Callable[..., Tensor], body: Callable[..., Nest], variables: Nest) -> Nest:
    """Runs a `while_loop` in which axis 0 may change size, and so may any axis whose initial size is 0."""
    if keras.backend.backend() != "tensorflow":
        return ops.while_loop(condition, body, variables)
    import tensorflow as tf

    def get_shape_invariant(tensor: Tensor) -> tf.TensorShape:
        return tf.TensorShape([size or None if axis else None for axis, size in enumerate(tensor.shape)])

    return tf.while_loop(condition, body, variables, tf.nest.map_structure(get_shape_invariant, variables))
