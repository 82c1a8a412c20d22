"""Creating a checkpoint's source, target and output embeddings, tied wherever their tables are equal."""

from typing import NamedTuple

import numpy as np

from keras_align import layers


class Embeddings(NamedTuple):
    """The embedding of the encoder, of the decoder and of the output head. They may be the same layer."""

    source: layers.TokenEmbedding
    target: layers.TokenEmbedding
    output: layers.TokenEmbedding


def create_embeddings(
    source_table: np.ndarray,
    target_table: np.ndarray,
    output_table: np.ndarray,
    pad_id: int,
    scale: float | None,
    logit_bias: np.ndarray | None = None,
) -> Embeddings:
    """Returns embeddings that hold the given tables (V, D).

    The values decide what is tied, because transformers 5 saves `tie_word_embeddings=true` for untied T5 models too.
    `scale` is the argument of `TokenEmbedding`. `logit_bias` (V,) is omitted if it is zero, as it costs time per step.
    """

    def create_embedding(table: np.ndarray, name: str, use_logit_bias: bool = False) -> layers.TokenEmbedding:
        vocabulary_size, width = table.shape
        embedding = layers.TokenEmbedding(vocabulary_size, width, pad_id, scale, use_logit_bias, name=name)
        embedding.table.assign(table)
        if use_logit_bias:
            embedding.logit_bias.assign(logit_bias)
        return embedding

    has_bias = logit_bias is not None and bool(logit_bias.any())
    is_output_tied = np.array_equal(output_table, target_table)
    target = create_embedding(target_table, "embedding", has_bias and is_output_tied)
    output = target if is_output_tied else create_embedding(output_table, "output_embedding", has_bias)
    is_source_tied = np.array_equal(source_table, target_table)
    source = target if is_source_tied else create_embedding(source_table, "source_embedding")
    return Embeddings(source, target, output)
