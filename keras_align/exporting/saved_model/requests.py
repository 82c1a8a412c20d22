"""Converts a batch of the model's own inputs to a request for any signature."""

import numpy as np
import tensorflow as tf

from keras_align.exporting.saved_model.captioner_signatures import IMAGE_BYTES_INPUT, IMAGE_INPUT
from keras_align.exporting.saved_model.session import build_ids_request, create_seed_input
from keras_align.exporting.saved_model.signatures import Signature
from keras_align.runtime.tokenizer import Tokenizer
from keras_align.types import Arrays

_MAX_DECODED_TOKENS = 64  # decoding random ids and encoding the text again can multiply the token count


def build_request(signature: Signature, sample: Arrays, tokenizer: Tokenizer | None) -> Arrays:
    """Builds the request that corresponds to `sample`.

    Args:
        signature: The signature to call.
        sample: A batch of the model's inputs by name.
        tokenizer: The model's tokenizer, which decodes the ids for a signature that takes text.

    Returns:
        The signature's inputs by name.
    """
    signature_dtypes = {name: spec.dtype for name, spec in signature.input_specs.items()}
    if signature_dtypes == {name: tf.as_dtype(array.dtype) for name, array in sample.items()}:
        return sample
    if IMAGE_BYTES_INPUT in signature_dtypes:
        other_inputs = {name: array for name, array in sample.items() if name != IMAGE_INPUT}
        return {**other_inputs, IMAGE_BYTES_INPUT: tf.io.encode_png(sample[IMAGE_INPUT]).numpy()}
    source, *seeds = sample.values()
    if "text" in signature_dtypes and tokenizer is not None:
        rows = source[:, :_MAX_DECODED_TOKENS].astype(int).tolist()
        texts = np.array([tokenizer.source.decode(row).encode() for row in rows], object)
        return {"text": texts, **create_seed_input(*seeds)}
    return build_ids_request(source, *seeds)
