"""Makes a model compute in full float32 precision while it is exported, on any backend."""

import contextlib
from collections.abc import Iterator

import keras

from keras_align.backend.precision import disable_tf32
from keras_align.models.traversal import list_layers


@contextlib.contextmanager
def export_precision_scope(model: keras.Model) -> Iterator[None]:
    """Temporarily disables mixed precision, cuDNN RNN kernels and TF32."""
    overrides: list[tuple[keras.Layer, str, object]] = []
    for layer in list_layers(model):
        if layer.dtype_policy.name.startswith("mixed_"):
            overrides.append((layer, "dtype_policy", "float32"))
        if isinstance(layer, keras.layers.LSTM | keras.layers.GRU):
            overrides.append((layer, "use_cudnn", False))
    with contextlib.ExitStack() as stack:
        for layer, name, value in overrides:
            stack.callback(setattr, layer, name, getattr(layer, name))
            setattr(layer, name, value)
        # TF32's rounding error alone would exceed the tolerance of the comparison with a CPU runtime.
        stack.enter_context(disable_tf32())
        yield
