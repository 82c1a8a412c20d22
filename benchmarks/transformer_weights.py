"""Converts the weights of a pre-norm keras_align Transformer to the layout of the peer libraries."""

import keras
import numpy as np

import keras_align as ka
from keras_align.runtime.tokenizer import MAX_PIECES


def get_encoder_blocks(model: ka.Seq2Seq) -> list[ka.layers.TransformerEncoderBlock]:
    return [layer for layer in model.encoder.layers if isinstance(layer, ka.layers.TransformerEncoderBlock)]


def reorder_fused_weights(dense: keras.Layer, num_heads: int, projection_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the kernel and bias with columns grouped by projection (queries, keys, values) instead of by head."""
    kernel, bias = dense.get_weights()
    column_order = np.arange(len(bias)).reshape(num_heads, projection_count, -1).swapaxes(0, 1).ravel()
    return kernel[:, column_order], bias[column_order]


def compute_position_encodings(width: int) -> np.ndarray:
    encodings = ka.layers.SinusoidalEncoding(dtype="float32")(np.zeros((1, MAX_PIECES, width), "float32"))
    return keras.ops.convert_to_numpy(encodings)[0]
