"""Runs a kernel: a batched function with loops, and a hand-written gradient that stores no intermediate value."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import keras

from keras_align.types import Tensor

Tensors = tuple[Tensor, ...]
NamedTensors = dict[str, Tensor]


class Kernel(NamedTuple):
    """Pure functions. Second derivatives differentiate `backward`, and through its `outputs` call it again.

    Attributes:
        forward: `(options, inputs, constants) -> outputs`, a tuple.
        backward: `(options, inputs, constants, outputs, output_gradients) -> gradients`, with the keys of `inputs`.
        create_zero_outputs: `(inputs) -> outputs`, for an empty batch.
    """

    forward: Callable[..., Tensors]
    backward: Callable[..., NamedTensors]
    create_zero_outputs: Callable[[NamedTensors], Tensors]


def call_kernel(kernel: Kernel, options: Any, inputs: NamedTensors, constants: NamedTensors) -> Tensors:
    """Returns the outputs of `kernel.forward`, which autodiff differentiates with `kernel.backward`.

    Args:
        kernel: The functions.
        options: A named tuple of Python numbers. TensorFlow passes its non-negative integers at run time, so
            that calls that differ only in them share one trace.
        inputs: The differentiable tensors. The first has a batch axis.
        constants: The other tensors.
    """
    call = {"tensorflow": _call_on_tensorflow, "jax": _call_on_jax, "torch": _call_on_torch}[keras.backend.backend()]
    return call(kernel, options, inputs, constants)


def _call_on_tensorflow(kernel: Kernel, options: Any, inputs: NamedTensors, constants: NamedTensors) -> Tensors:
    import tensorflow as tf

    batch_size = keras.ops.shape(next(iter(inputs.values())))[0]
    # Each integer is a size of an empty tensor: inside nested functions, XLA treats only shapes as constants.
    integer_options = {
        name: tf.zeros((0, value)) for name, value in options._asdict().items() if isinstance(value, int)
    }
    static_options = options._replace(**dict.fromkeys(integer_options))

    def call_graph(function: Callable[..., Any], create_zeros: Callable[..., Any], *arguments: Any) -> Any:
        arguments = (*arguments, integer_options)
        tensors = tf.nest.flatten(arguments)
        specs = tuple(tf.TensorSpec([None] * x.shape.rank, x.dtype) for x in tensors)
        graph_function = _create_graph_function(function, static_options, _freeze_structure(arguments), specs)
        if isinstance(batch_size, int):
            return graph_function(*tensors)
        # TensorFlow instantiates the function at its first call, so a model that sends only empty batches never does.
        return tf.cond(batch_size > 0, lambda: graph_function(*tensors), lambda: create_zeros(arguments[0]))

    def create_zero_gradients(inputs: NamedTensors) -> NamedTensors:
        return tf.nest.map_structure(tf.zeros_like, inputs)

    @tf.custom_gradient
    def forward(*input_values: Tensor) -> tuple[Tensors, Callable[..., list[Tensor]]]:
        def backward(*output_gradients: Tensor) -> list[Tensor]:
            # `outputs` are the results of the decorated function, so that they have this gradient too.
            dense_gradients = tuple(map(tf.convert_to_tensor, output_gradients))
            gradients = call_graph(kernel.backward, create_zero_gradients, inputs, constants, outputs, dense_gradients)
            return [tf.ensure_shape(gradients[name], x.shape) for name, x in inputs.items()]

        # A tape that watched the arguments would store the values of every iteration.
        detached = tf.nest.map_structure(tf.stop_gradient, (dict(zip(inputs, input_values, strict=True)), constants))
        return call_graph(kernel.forward, kernel.create_zero_outputs, *detached), backward

    outputs = tuple(forward(*inputs.values()))
    return outputs


def _freeze_structure(arguments: tuple[Any, ...]) -> Hashable:
    """Returns a hashable form of `arguments` without their tensors: the names in a dict, or the length of a tuple."""
    return tuple(tuple(argument) if isinstance(argument, dict) else len(argument) for argument in arguments)


@functools.cache
def _create_graph_function(
    function: Callable[..., Any], options: Any, structure: Any, specs: tuple[Any, ...]
) -> Callable[..., Any]:
    """Returns `function` on flattened arguments. It is traced once for all layers and all sizes."""
    import tensorflow as tf

    template = [(0,) * item if isinstance(item, int) else dict.fromkeys(item, 0) for item in structure]

    def run_kernel(*tensors: Tensor) -> Any:
        *arguments, integer_options = tf.nest.pack_sequence_as(template, tensors)
        return function(options._replace(**{name: tf.shape(x)[1] for name, x in integer_options.items()}), *arguments)

    # Inlined, the function would be optimized once per layer.
    return tf.function(run_kernel, specs, autograph=False, experimental_attributes={"_noinline": True})


def _call_on_jax(kernel: Kernel, options: Any, inputs: NamedTensors, constants: NamedTensors) -> Tensors:
    return _create_jax_function(kernel, options)(inputs, constants)


@functools.cache
def _create_jax_function(kernel: Kernel, options: Any) -> Callable[..., Tensors]:
    import jax

    function = jax.custom_vjp(lambda inputs, constants: kernel.forward(options, inputs, constants))

    def forward(inputs: NamedTensors, constants: NamedTensors) -> tuple[Tensors, Any]:
        outputs = function(inputs, constants)
        return outputs, (inputs, constants, outputs)

    def backward(residuals: Any, output_gradients: Tensors) -> tuple[NamedTensors, None]:
        return kernel.backward(options, *residuals, output_gradients), None

    function.defvjp(forward, backward)
    return jax.jit(function)


def _call_on_torch(kernel: Kernel, options: Any, inputs: NamedTensors, constants: NamedTensors) -> Tensors:
    import torch

    names = tuple(inputs)

    class KernelFunction(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, *input_values: Tensor) -> Tensors:
            outputs = kernel.forward(options, dict(zip(names, input_values, strict=True)), constants)
            context.save_for_backward(*input_values, *outputs)
            return outputs

        @staticmethod
        def backward(context: Any, *output_gradients: Tensor) -> Tensors:
            saved = context.saved_tensors
            saved_inputs = dict(zip(names, saved, strict=False))
            gradients = kernel.backward(options, saved_inputs, constants, saved[len(names) :], output_gradients)
            return tuple(gradients[name] for name in names)

    return KernelFunction.apply(*inputs.values())
