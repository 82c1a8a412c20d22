"""The return type of the builders."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import keras

from keras_align.layers import Decoder


class ModelComponents(NamedTuple):
    """The arguments of `Seq2Seq` that a builder decides. A builder may also return a plain `(encoder, decoder)`."""

    encoder: keras.Model
    decoder: Decoder
    head: Any = None
    metadata: Mapping[str, Any] | None = None
