"""Traces `TimeDistributed` as one call of its layer on B·T rows.

For a dynamic time axis, Keras vectorizes the layer over as many time steps as the batch has rows, which gives a wrong
result in any graph. For a static one it repeats the layer, and so a recurrent layer's loop, T times.
"""

import contextlib
from collections.abc import Iterator

import keras
from keras import ops

from keras_align.backend.trace_mode import TraceMode, is_mode_active
from keras_align.exporting.recurrent.method_override import override_method
from keras_align.layers import RecurrentEncoder
from keras_align.models.traversal import list_layers
from keras_align.types import Tensor


@contextlib.contextmanager
def time_distributed_scope(model: keras.Model) -> Iterator[None]:
    """Overrides the `call` of each `TimeDistributed` layer in `model`, and restores it on exit."""
    with contextlib.ExitStack() as stack:
        for layer in list_layers(model):
            if type(layer).call is keras.layers.TimeDistributed.call:
                stack.enter_context(override_method(layer, "call", _call_on_folded_batch))
        yield


def _call_on_folded_batch(
    layer: keras.layers.TimeDistributed, inputs: Tensor, training: bool | None = None, mask: Tensor | None = None
) -> Tensor:
    is_recurrent = any(isinstance(inner, keras.layers.RNN | RecurrentEncoder) for inner in list_layers(layer))
    if inputs.shape[1] is not None and not (is_recurrent and is_mode_active(TraceMode.CONVERSION)):
        return type(layer).call(layer, inputs, training=training, mask=mask)
    batch_size, length = ops.shape(inputs)[:2]

    def fold_time_axis(x: Tensor) -> Tensor:
        return ops.reshape(x, (batch_size * length, 1, *ops.shape(x)[2:]))

    folded_mask = None if mask is None else fold_time_axis(mask)
    outputs = type(layer).call(layer, fold_time_axis(inputs), training=training, mask=folded_mask)
    return ops.reshape(outputs, (batch_size, length, *ops.shape(outputs)[2:]))
