"""Recurrent translators, each with one bidirectional encoder layer and one decoder cell."""

import math

import keras

from keras_align import layers
from keras_align.arguments import require_choice, require_positive
from keras_align.layers.recurrent.cells import CELL_CLASSES
from keras_align.models.mask_layers import MaskOf
from keras_align.models.sizes import Size


def build_rnn(
    embedding: layers.TokenEmbedding, size: Size, cell: str = "gru", units: int | None = None
) -> tuple[keras.Model, layers.Decoder]:
    """Builds a translator without attention: the decoder gets only the encoder's final state (Sutskever et al., 2014).

    Args:
        embedding: The shared token embedding.
        size: The model's dimensions.
        cell: "gru" or "lstm".
        units: The decoder's state size. The default gives about as many parameters as a Transformer of this `size`.

    Returns:
        `(encoder, decoder)`.
    """
    units = _resolve_units(size, cell, units, matrices_per_gate=3.8)
    decoder = layers.RecurrentDecoder(embedding, CELL_CLASSES[cell](units), size.dropout, name="decoder")
    return _build_encoder(embedding, size, cell, units), decoder


def build_bahdanau(
    embedding: layers.TokenEmbedding, size: Size, cell: str = "gru", units: int | None = None, normalize: bool = False
) -> tuple[keras.Model, layers.Decoder]:
    """Builds a translator with additive attention before each cell update (Bahdanau et al., 2015).

    Args:
        embedding: The shared token embedding.
        size: The model's dimensions.
        cell: "gru" or "lstm".
        units: The decoder's state size. The default gives about as many parameters as a Transformer of this `size`.
        normalize: Whether the attention score uses weight normalization.

    Returns:
        `(encoder, decoder)`.
    """
    units = _resolve_units(size, cell, units, matrices_per_gate=6.6)
    half_units = math.ceil(units / 2)
    attention = layers.BahdanauAttention(half_units, normalize)
    decoder = layers.BahdanauDecoder(
        embedding, CELL_CLASSES[cell](units), attention, half_units, size.dropout, name="decoder"
    )
    return _build_encoder(embedding, size, cell, units), decoder


def build_luong(
    embedding: layers.TokenEmbedding, size: Size, cell: str = "gru", units: int | None = None, scale: bool = False
) -> tuple[keras.Model, layers.Decoder]:
    """Builds a translator with multiplicative attention after each cell update and input feeding (Luong et al., 2015).

    Args:
        embedding: The shared token embedding.
        size: The model's dimensions.
        cell: "gru" or "lstm".
        units: The decoder's state size. The default gives about as many parameters as a Transformer of this `size`.
        scale: Whether the attention score has a learned scale.

    Returns:
        `(encoder, decoder)`.
    """
    units = _resolve_units(size, cell, units, matrices_per_gate=6.6)
    attention = layers.LuongAttention(scale=scale, temperature=units**0.5)
    decoder = layers.AttentionDecoder(
        embedding, CELL_CLASSES[cell](units), attention, units, dropout=size.dropout, name="decoder"
    )
    return _build_encoder(embedding, size, cell, units), decoder


def _resolve_units(size: Size, cell: str, units: int | None, matrices_per_gate: float) -> int:
    require_choice("cell", cell, CELL_CLASSES)
    require_positive(units=units)
    gate_count = 3 if cell == "gru" else 4
    return units or size.compute_matching_units(matrices_per_gate * gate_count)


def _build_encoder(embedding: layers.TokenEmbedding, size: Size, cell: str, units: int) -> keras.Model:
    """Builds an encoder whose memory is the encoded sequence, then the decoder's initial states."""
    source = keras.Input((None,), dtype="int32", name="source")
    embedded = keras.layers.Dropout(size.dropout)(embedding(source))
    sequence, *final_states = layers.RecurrentEncoder(math.ceil(3 * units / 4), cell, return_state=True)(embedded)
    initial_states = [
        keras.layers.Dense(units, activation="tanh")(keras.layers.Dropout(size.dropout)(state))
        for state in final_states
    ]
    memory = (keras.layers.Dropout(size.dropout)(sequence), *initial_states)
    return keras.Model(source, (memory, MaskOf()(embedded)), name="encoder")
