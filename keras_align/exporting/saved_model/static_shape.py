"""A search that XLA compiles for one shape, wrapped in a function that pads smaller inputs to that shape."""

from collections.abc import Callable

import tensorflow as tf

from keras_align.exporting.functions import GenerationFunction
from keras_align.types import Tensor


def build_static_search(function: GenerationFunction) -> Callable[..., dict[str, Tensor]]:
    """Builds the compiled search.

    Args:
        function: The encoder and search to compile for their `static_specs`. Token ids are padded to that shape
            with the padding id, and other inputs with 0.

    Returns:
        A function of the encoder's inputs, in order. It fails on an input that exceeds the static shape.
    """
    static_function = function.to_static()
    static_specs = static_function.input_specs
    compiled_search = tf.function(
        lambda *inputs: static_function(dict(zip(static_specs, inputs, strict=True))),
        [tf.TensorSpec(spec.shape, spec.dtype) for spec in static_specs.values()],
        autograph=False,
        jit_compile=True,
    )

    def pad_input(x: Tensor, name: str) -> Tensor:
        shape = static_specs[name].shape.as_list()
        padding_sizes = shape - tf.shape(x)
        message = f"This static-shape export takes `{name}` of shape at most {tuple(shape)}. Received:"
        with tf.control_dependencies([tf.debugging.Assert(tf.reduce_all(padding_sizes >= 0), [message, tf.shape(x)])]):
            x = pad_batch_axis(x, shape[0])
        paddings = [[0, padding_sizes[axis] if axis else 0] for axis in range(len(shape))]
        padding_value = tf.cast(function.padding_value, x.dtype)
        return tf.ensure_shape(tf.pad(x, paddings, constant_values=padding_value), shape)

    def run_search(*inputs: Tensor) -> dict[str, Tensor]:
        outputs = compiled_search(*map(pad_input, inputs, static_specs))
        row_count = tf.shape(inputs[0])[0]
        return {name: output[:row_count] for name, output in outputs.items()}

    return run_search


def pad_batch_axis(x: Tensor, batch_size: int) -> Tensor:
    """Pads `x` to `batch_size` rows with copies of its last row, which are valid input and finish at the same step."""
    return tf.gather(x, tf.minimum(tf.range(batch_size), tf.shape(x)[0] - 1))
