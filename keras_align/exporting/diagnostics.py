"""Explains, by layer name, why a model does not convert to ONNX or LiteRT, and what to do about it."""

import math
import re
from collections.abc import Iterable, Mapping

import keras
import numpy as np

from keras_align.errors import ExportError
from keras_align.exporting.quantization import MIN_QUANTIZED_SIZE
from keras_align.models.traversal import list_layers

MAX_PROTOBUF_BYTES = 2**31 - 2**24  # the format's limit, less room for the graph
_STORED_ITEM_SIZES = {"int8": 1, "float16": 2}
_LOOKUP_LAYER_CLASSES = (
    keras.layers.TextVectorization,
    keras.layers.StringLookup,
    keras.layers.IntegerLookup,
    keras.layers.Hashing,
    keras.layers.HashedCrossing,
)
_SAVED_MODEL_ADVICE = "export only a SavedModel, with `formats=['saved_model']` (`--format saved_model`)"


def require_convertible_layers(model: keras.Model) -> None:
    """Raises `ExportError` for the layers that need TensorFlow's string operations, hashes or lookup tables."""
    layers = [layer for layer in list_layers(model) if isinstance(layer, _LOOKUP_LAYER_CLASSES)]
    if layers:
        description = ", ".join(sorted(f"'{layer.name}' ({type(layer).__name__})" for layer in layers))
        raise ExportError(
            f"layer {description} needs TensorFlow's string or lookup operations, which this format lacks. Apply it "
            f"in your application and export the layers after it, which take its output; or {_SAVED_MODEL_ADVICE}."
        )


def require_supported_size(model: keras.Model, format_names: Iterable[str], quantize: str | None) -> None:
    """Raises `ExportError` if the weights exceed the 2 GiB that a protocol buffer can hold.

    An ONNX file is one such buffer. LiteRT's converter reads one, before the weights are quantized.
    """
    limited_sizes = {"onnx": _estimate_size(model, quantize), "litert": _estimate_size(model, None)}
    oversized_names = [name for name in format_names if limited_sizes.get(name, 0) > MAX_PROTOBUF_BYTES]
    if not oversized_names:
        return
    sizes = " and ".join(f"{limited_sizes[name] / 2**30:.2f} GiB for {name}" for name in oversized_names)
    advice = f"Instead, {_SAVED_MODEL_ADVICE}"
    for mode in ("float16", "int8"):
        if _estimate_size(model, mode) <= MAX_PROTOBUF_BYTES:
            advice += f"; or ONNX with `formats=['onnx'], quantize='{mode}'` (`--format onnx --quantize {mode}`)"
            break
    raise ExportError(f"The model's weights take {sizes}, and the limit is 2 GiB. {advice}.")


def describe_unsupported_operators(model: keras.Model, node_names: Mapping[str, str]) -> str:
    """Lists operators with the layers that emit them, followed by advice.

    Args:
        model: The model.
        node_names: For each operator, a text that contains the scoped TensorFlow name of one of its nodes.

    Returns:
        The end of a sentence, and one more sentence.
    """
    layers = {layer.name: layer for layer in list_layers(model)}
    descriptions = []
    for operator, node_name in node_names.items():
        # TensorFlow appends a number to a name scope that is entered again.
        scopes = re.findall(r"[\w.-]+(?=/)", node_name)
        names = [scope if scope in layers else re.sub(r"(_\d+)$", "", scope) for scope in scopes]
        layer = next((layers[name] for name in reversed(names) if name in layers), model)
        descriptions.append(f"{operator}, in layer '{layer.name}' ({type(layer).__name__})")
    return (
        f"{'; '.join(descriptions)}. Compute it with other operations or outside the model, or {_SAVED_MODEL_ADVICE}."
    )


def _estimate_size(model: keras.Model, quantize: str | None) -> int:
    byte_count = 0
    for weight in model.weights:
        element_count = math.prod(weight.shape)
        is_quantized = weight.dtype == "float32" and len(weight.shape) >= 2 and element_count >= MIN_QUANTIZED_SIZE
        item_size = _STORED_ITEM_SIZES[quantize] if quantize and is_quantized else np.dtype(weight.dtype).itemsize
        byte_count += element_count * item_size
    return byte_count
