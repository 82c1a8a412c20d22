"""Differentiable loops, which each backend expresses differently."""

from collections.abc import Callable

import keras
from keras import ops

from keras_align.types import Nest, Tensor


def scan_states(update_state: Callable[[Nest, Nest], Nest], initial_state: Nest, inputs: Nest) -> Nest:
    """Applies `state = update_state(state, inputs[t])` for each index t of axis 0, in ascending order.

    There is no reverse mode: tf2onnx stacks a loop's outputs in iteration order and ignores the index they are
    written to, so it converts a reverse `tf.scan` incorrectly.

    Args:
        update_state: Computes the next state from the current state and one slice of `inputs`.
        initial_state: The state before the first iteration.
        inputs: Tensors with the same size on axis 0.

    Returns:
        The state after each iteration, stacked on a new axis 0.
    """
    if keras.backend.backend() == "tensorflow":
        # On TensorFlow `ops.scan` sets no `maximum_iterations`, which XLA needs to differentiate a loop.
        import tensorflow as tf

        return tf.scan(update_state, inputs, initial_state, parallel_iterations=1)

    def update_and_emit_state(state: Nest, step_inputs: Nest) -> tuple[Nest, Nest]:
        next_state = update_state(state, step_inputs)
        return next_state, next_state

    _, states = ops.scan(update_and_emit_state, initial_state, inputs)
    return states


def run_bounded_loop(
    should_continue: Callable[[Nest], Tensor],
    update_state: Callable[[Nest], Nest],
    initial_state: Nest,
    maximum_iterations: Tensor,
) -> Nest:
    """Applies `state = update_state(state)` while `should_continue(state)` is true.

    Args:
        should_continue: Computes a boolean scalar from the state.
        update_state: Computes the next state.
        initial_state: A tuple of tensors.
        maximum_iterations: The upper bound on the number of iterations.

    Returns:
        The final state.
    """
    if keras.backend.backend() == "jax":
        # JAX differentiates only loops with a fixed iteration count.
        def update_or_keep_state(_: Tensor, state: Nest) -> Nest:
            return ops.cond(should_continue(state), lambda: update_state(state), lambda: state)

        return ops.fori_loop(0, maximum_iterations, update_or_keep_state, initial_state)
    return ops.while_loop(
        lambda *state: should_continue(state),
        lambda *state: update_state(state),
        initial_state,
        maximum_iterations=maximum_iterations,
    )
