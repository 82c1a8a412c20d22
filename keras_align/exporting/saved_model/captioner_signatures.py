"""The functions behind the signatures of a model that takes images, regions or other tensors."""

from collections.abc import Iterable

import tensorflow as tf

from keras_align.exporting.saved_model import status
from keras_align.exporting.saved_model.graph_tokenizer import GraphTokenizer
from keras_align.exporting.saved_model.grouped_search import GroupedSearch, Tensors, pad_to_shape
from keras_align.exporting.saved_model.image_decoding import decode_images
from keras_align.exporting.saved_model.translator_signatures import TEXT_OUTPUT_SOURCES
from keras_align.ops.masking import expand_mask
from keras_align.runtime.source_spec import SourceKind
from keras_align.types import Tensor

IMAGE_INPUT = "image"
IMAGE_BYTES_INPUT = "image_bytes"
_PER_REGION_INPUTS = ("region_features", "boxes", "classes", "confidences", "masks")  # each (B, N, ...)


def is_decodable_image(name: str, spec: tf.TensorSpec) -> bool:
    """Returns whether the input `name` holds RGB pixels of a fixed size, which the graph can decode from a file."""
    is_rgb = spec.dtype == tf.uint8 and spec.shape.rank == 4 and spec.shape[3] == 3
    return bool(name == IMAGE_INPUT and is_rgb and spec.shape[1:].is_fully_defined())


def search_pixels(search: GroupedSearch, inputs: Tensors) -> Tensors:
    """The `pixels` signature.

    Args:
        search: The export's search.
        inputs: The encoder's inputs by name.

    Returns:
        The outputs of the search, and `status`.
    """
    return _search_valid_rows(search, inputs)


def caption_images(search: GroupedSearch, tokenizer: GraphTokenizer, with_alignment: bool, inputs: Tensors) -> Tensors:
    """The `serving_default` and `alignment` signatures.

    Args:
        search: The export's search.
        tokenizer: The export's tokenizer.
        with_alignment: Whether to return the alignment, and the pieces and length of its target axis.
        inputs: The encoder's inputs by name, with `image_bytes` in place of an `image` that the graph can decode.

    Returns:
        `caption`, `score` and `status`, and the outputs that `with_alignment` adds.
    """
    output_names = (*TEXT_OUTPUT_SOURCES, "alignment") if with_alignment else TEXT_OUTPUT_SOURCES
    image_spec = search.function.input_specs.get(IMAGE_INPUT)
    if image_spec is not None and is_decodable_image(IMAGE_INPUT, image_spec):
        images = decode_images(inputs[IMAGE_BYTES_INPUT], *image_spec.shape[1:3])
        inputs = {**inputs, IMAGE_INPUT: images.pixels}
        results = _search_valid_rows(search, inputs, output_names, images.is_readable, images.is_within_limit)
    else:
        results = _search_valid_rows(search, inputs, output_names)

    best = {name: results[name][:, 0] for name in output_names}
    outputs = {
        "caption": tokenizer.decode(best["ids"], best["lengths"]),
        "score": best["scores"],
        "status": results["status"],
    }
    if not with_alignment:
        return outputs
    pieces = tokenizer.get_pieces(best["ids"], best["lengths"])
    return {**outputs, "alignment": best["alignment"], "pieces": pieces, "length": best["lengths"]}


def _search_valid_rows(
    search: GroupedSearch,
    inputs: Tensors,
    output_names: Iterable[str] | None = None,
    is_readable: Tensor = True,
    is_within_limit: Tensor = True,
) -> Tensors:
    source_spec = search.function.source_spec
    inputs = {name: inputs[name] for name in search.function.input_specs}
    is_empty = tf.zeros(tf.shape(next(iter(inputs.values())))[:1], tf.bool)
    if source_spec.has_regions:
        region_count = tf.reshape(tf.cast(inputs["region_count"], tf.int32), [-1])
        regions = {name: x for name, x in inputs.items() if name in _PER_REGION_INPUTS}
        is_readable &= region_count >= 0
        for x in regions.values():
            is_readable &= region_count <= tf.shape(x)[1]
        if "image_size" in inputs:
            is_readable &= _reduce_all_by_row(inputs["image_size"] > 0)
        if source_spec.kind == SourceKind.REGION_FEATURES:
            is_empty |= region_count == 0
        max_region_count = search.static_shape[1] if search.static_shape else tf.int32.max
        if any(x.shape[1] is None for x in regions.values()):
            is_within_limit &= region_count <= max_region_count
        inputs |= _normalize_region_padding(regions, region_count, max_region_count)
    for x in inputs.values():
        is_empty |= tf.size(x) == 0
        if x.dtype.is_floating:
            is_readable &= _reduce_all_by_row(tf.math.is_finite(x))

    input_status = status.get_input_status(is_readable, is_within_limit, is_empty)
    outputs = search.search_tensors(list(inputs.values()), input_status == status.OK, output_names)
    # Finite inputs can still be outside the encoder's domain, such as a box of negative width under a logarithm.
    has_score = ~tf.math.is_nan(outputs["scores"][:, 0])
    outputs = {
        name: tf.where(expand_mask(has_score, x.shape.rank), x, search.get_padding_value(name))
        for name, x in outputs.items()
    }
    input_status = tf.where(has_score, input_status, status.UNREADABLE)
    return {**outputs, "status": status.get_output_status(input_status, outputs["finished"][:, 0])}


def _normalize_region_padding(regions: Tensors, region_count: Tensor, max_region_count: int) -> Tensors:
    """Zeroes the regions beyond `region_count`, and gives every dynamic region axis one size of at least 1."""
    request_width = tf.reduce_max([1, *(tf.shape(x)[1] for x in regions.values())])
    width = tf.minimum(request_width, max_region_count)
    normalized = {}
    for name, x in regions.items():
        static_shape = x.shape
        zero = tf.zeros([], x.dtype)
        if static_shape[1] is None:
            x = pad_to_shape(x[:, :width], tf.one_hot(1, static_shape.rank, on_value=width, off_value=0), zero)
        mask = tf.sequence_mask(region_count, tf.shape(x)[1])
        normalized[name] = tf.ensure_shape(tf.where(expand_mask(mask, x.shape.rank), x, zero), static_shape)
    return normalized


def _reduce_all_by_row(condition: Tensor) -> Tensor:
    return tf.reduce_all(condition, axis=list(range(1, condition.shape.rank)))
