"""Chooses the signatures of a SavedModel, with the inputs of each."""

from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from keras_align.exporting.functions import ForwardFunction, GenerationFunction
from keras_align.exporting.saved_model.captioner_signatures import (
    IMAGE_BYTES_INPUT,
    caption_images,
    is_decodable_image,
    search_pixels,
)
from keras_align.exporting.saved_model.graph_tokenizer import GraphTokenizer
from keras_align.exporting.saved_model.grouped_search import GroupedSearch, Tensors
from keras_align.exporting.saved_model.translator_signatures import search_ids, translate_text
from keras_align.runtime.seeds import SEED_INPUT
from keras_align.runtime.tokenizer import MAX_PIECES

DEFAULT_SIGNATURE = "serving_default"
_STRING_SPEC = tf.TensorSpec([None], tf.string)


class Signature(NamedTuple):
    """A function from named tensors to named tensors, and the specification of each input."""

    function: Callable[[Tensors], Tensors]
    input_specs: dict[str, tf.TensorSpec]


def get_max_source_length(function: ForwardFunction, static_shape: tuple[int, int] | None) -> int | None:
    """Returns the largest token or region count that the SavedModel searches, or `None` if there is no limit.

    Args:
        function: The function to export.
        static_shape: The batch size and source length for which XLA compiles the search, if any.
    """
    limits = [static_shape[1] if static_shape else None]
    if function.takes_token_source:
        (input_spec,) = function.source_specs.values()
        limits += [input_spec.shape[1], function.model.max_source_length, MAX_PIECES if function.tokenizer else None]
    return min((limit for limit in limits if limit is not None), default=None)


def build_signatures(
    function: ForwardFunction, tokenizer: GraphTokenizer | None, static_shape: tuple[int, int] | None
) -> dict[str, Signature]:
    """Builds every signature that applies to `function`.

    Args:
        function: The function to export.
        tokenizer: The function's tokenizer, or `None` to omit the signatures that take or return text.
        static_shape: The batch size and source length for which XLA compiles the search, if any.

    Returns:
        The signatures by name.
    """
    if not isinstance(function, GenerationFunction):
        return {DEFAULT_SIGNATURE: Signature(function, function.input_specs)}
    search = GroupedSearch(function, static_shape)
    if function.source_spec.is_text:
        return _build_translator_signatures(search, tokenizer)
    return _build_captioner_signatures(search, tokenizer)


def _build_translator_signatures(search: GroupedSearch, tokenizer: GraphTokenizer | None) -> dict[str, Signature]:
    max_source_length = get_max_source_length(search.function, search.static_shape)
    (input_spec,) = search.function.source_specs.values()
    source_shape = [None, input_spec.shape[1]]
    seed_specs = {SEED_INPUT: tf.TensorSpec([None], tf.int32)} if search.function.is_sampling else {}
    ids_signature = Signature(
        lambda inputs: search_ids(search, max_source_length, **inputs),
        {
            "source": tf.TensorSpec(source_shape, tf.int32),
            "source_length": tf.TensorSpec([None], tf.int32),
            **seed_specs,
        },
    )
    if search.function.tokenizer is None:
        return {DEFAULT_SIGNATURE: _build_unvalidated_signature(search), "ids": ids_signature}
    if tokenizer is None:
        return {DEFAULT_SIGNATURE: ids_signature, "ids": ids_signature}

    def build_text_signature(with_alignment: bool) -> Signature:
        return Signature(
            lambda inputs: translate_text(search, tokenizer, max_source_length or MAX_PIECES, with_alignment, **inputs),
            {"text": _STRING_SPEC, **seed_specs},
        )

    return {
        DEFAULT_SIGNATURE: build_text_signature(with_alignment=False),
        "alignment": build_text_signature(with_alignment=True),
        "ids": ids_signature,
    }


def _build_captioner_signatures(search: GroupedSearch, tokenizer: GraphTokenizer | None) -> dict[str, Signature]:
    if search.function.tokenizer is None:
        return {DEFAULT_SIGNATURE: _build_unvalidated_signature(search)}
    pixels_signature = Signature(lambda inputs: search_pixels(search, inputs), search.function.input_specs)
    if tokenizer is None:
        return {DEFAULT_SIGNATURE: pixels_signature, "pixels": pixels_signature}

    input_specs = dict(
        (IMAGE_BYTES_INPUT, _STRING_SPEC) if is_decodable_image(name, spec) else (name, spec)
        for name, spec in search.function.input_specs.items()
    )

    def build_caption_signature(with_alignment: bool) -> Signature:
        return Signature(lambda inputs: caption_images(search, tokenizer, with_alignment, inputs), input_specs)

    return {
        DEFAULT_SIGNATURE: build_caption_signature(with_alignment=False),
        "alignment": build_caption_signature(with_alignment=True),
        "pixels": pixels_signature,
    }


def _build_unvalidated_signature(search: GroupedSearch) -> Signature:
    """The inputs and outputs of the ONNX and LiteRT files, without `status`."""

    def search_all_rows(inputs: Tensors) -> Tensors:
        tensors = list(inputs.values())
        return search.search_tensors(tensors, is_valid=tf.ones(tf.shape(tensors[0])[:1], tf.bool))

    return Signature(search_all_rows, search.function.input_specs)
