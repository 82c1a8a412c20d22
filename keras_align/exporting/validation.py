"""Validates the arguments of `ka.export` before anything is converted or written."""

import dataclasses
import difflib
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import keras

from keras_align.arguments import require_choice
from keras_align.errors import ExportError
from keras_align.exporting.model_inputs import get_declared_inputs
from keras_align.exporting.options import ExportOptions
from keras_align.generation import SearchOptions
from keras_align.models import Seq2Seq
from keras_align.models.traversal import list_layers
from keras_align.types import FilePath

QUANTIZATIONS = ("int8", "float16")
OPSETS = range(18, 24)  # the operators that are emitted for opset 18 keep their meaning up to opset 23
_URL_PATTERN = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:/")  # `Path` collapses "://" to ":/"


def require_local_path(directory: FilePath) -> None:
    """Rejects a URL, because the export needs atomic renames and a file lock."""
    if _URL_PATTERN.match(os.fspath(directory)):
        raise ExportError(
            "The output directory must be a local path, not a URL. Export to a local directory and copy it. "
            f"Received: {os.fspath(directory)}"
        )


def validate_options(model: keras.Model, formats: Sequence[str], options: ExportOptions) -> None:
    """Rejects an option that is invalid, or that cannot apply to this model and these formats."""
    if options.quantize is not None:
        require_choice("quantize", options.quantize, QUANTIZATIONS)
        if list(formats) == ["saved_model"]:
            raise ExportError("`quantize` applies only to ONNX and LiteRT; a SavedModel stays in float32.")
    if options.ids_only and not (isinstance(model, Seq2Seq) and "saved_model" in formats):
        raise ExportError("`ids_only` applies only to the SavedModel of a Seq2Seq.")
    if options.warmup_sample is not None and "saved_model" not in formats:
        raise ExportError(f"`warmup_sample` applies only to a SavedModel. Received: formats={list(formats)}")
    if options.opset is not None:
        _validate_opset(options.opset, formats)


def _validate_opset(opset: int, formats: Sequence[str]) -> None:
    if "onnx" not in formats:
        raise ExportError(f"`opset` applies only to ONNX. Received: formats={list(formats)}")
    if not isinstance(opset, int) or opset not in OPSETS:
        raise ExportError(f"`opset` must be an integer from {OPSETS[0]} to {OPSETS[-1]}. Received: {opset=}")


def validate_search_keywords(model: keras.Model, keywords: Mapping[str, Any], argument_names: Sequence[str]) -> None:
    """Rejects the keyword arguments that are not search options, and search options for a forward pass."""
    option_names = [field.name for field in dataclasses.fields(SearchOptions)]
    for name in keywords:
        if name in option_names:
            continue
        suggestions = difflib.get_close_matches(name, [*argument_names, *option_names], n=1)
        advice = f"Besides its own arguments, it accepts the search options {', '.join(option_names)}."
        if suggestions:
            advice = f"Did you mean {suggestions[0]!r}?"
        raise ExportError(f"`export` got an unexpected keyword argument: {name!r}. {advice}")
    if keywords and not isinstance(model, Seq2Seq):
        raise ExportError(f"Only a Seq2Seq takes search options. Received: {', '.join(keywords)}")


def validate_split_sentences(model: keras.Model, split_sentences: bool | None) -> None:
    """Rejects `split_sentences` for a model whose export does not take text."""
    is_translator = isinstance(model, Seq2Seq) and model.source_spec.is_text and model.tokenizer is not None
    if split_sentences is not None and not is_translator:
        raise ExportError(
            f"`split_sentences` applies only to a translator with a tokenizer. Received: {split_sentences=}"
        )


def require_float_weights(model: keras.Model, formats: Sequence[str]) -> None:
    """Rejects a model that `keras.Model.quantize` has converted, for the formats that lack its integer kernels."""
    quantized_layers = [layer for layer in list_layers(model) if layer.quantization_mode is not None]
    if quantized_layers and list(formats) != ["saved_model"]:
        raise ExportError(
            f"Layer '{quantized_layers[0].name}' was quantized by Keras, and ONNX and LiteRT cannot run its kernels. "
            "Export the float model with `quantize='int8'` (`--quantize int8`), "
            "or this model with `formats=['saved_model']`."
        )


def require_known_inputs(model: keras.Model, sample: Any) -> None:
    """Rejects an object that is not a model, and a model whose inputs are neither declared nor given by `sample`."""
    if not isinstance(model, keras.Model):
        raise ExportError(f"`model` must be a `keras.Model`. Received: an object of type {type(model).__name__}")
    if sample is None and get_declared_inputs(model) is None:
        raise ExportError(
            f"The model '{model.name}' does not declare its inputs with `keras.Input`. Pass `sample=` (`--sample`) "
            "with a batch of them, as an array, a list or a dictionary."
        )
