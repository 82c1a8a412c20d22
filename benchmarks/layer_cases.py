"""The layers that layers.py times, their inputs, and their built-in Keras counterparts."""

from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

import keras_align as ka

L = ka.layers
K = keras.layers

BATCH_SIZE = 6
WIDTH = 192
VOCABULARY_SIZE = 5000


def call_with_arguments(layer, *inputs, **options):
    return layer(*inputs, **options)


def call_with_list(layer, *inputs, **options):
    return layer(list(inputs), **options)


def call_with_memory_tuple(layer, tokens, *memories, **options):
    return layer(tokens, memories, **options)


def call_additive_attention(layers, query, memory, **options):
    """Keras's `AdditiveAttention` has no projections, so they are separate layers."""
    attention, query_projection, key_projection = layers
    return attention([query_projection(query), memory, key_projection(memory)], **options)


class Implementation(NamedTuple):
    create_layer: Callable[[], Any]
    call_layer: Callable[..., Any] = call_with_arguments


class LayerCase(NamedTuple):
    """One layer to time.

    Attributes:
        create_layer: Returns a new instance.
        input_kinds: Space-separated keys of `generate_inputs`.
        length_exponent: The exponent of the sequence length in the layer's asymptotic cost.
        baseline: The built-in Keras counterpart, if there is one.
        call_layer: Applies the layer to its inputs.
    """

    create_layer: Callable[[], Any]
    input_kinds: str
    length_exponent: int
    baseline: Implementation | None = None
    call_layer: Callable[..., Any] = call_with_arguments


def generate_inputs(input_kinds: str, length: int) -> list[tf.Tensor]:
    rng = np.random.default_rng(0)
    generators: dict[str, Callable[[], np.ndarray]] = {
        "x": lambda: rng.standard_normal((BATCH_SIZE, length, WIDTH), "float32"),
        "tokens": lambda: rng.integers(1, VOCABULARY_SIZE, (BATCH_SIZE, length), "int32"),
        "classes": lambda: rng.integers(0, 3, (BATCH_SIZE, length), "int32"),
        "offsets": lambda: rng.integers(-length, length, length, "int32"),
        "edges": lambda: rng.integers(0, 12, (BATCH_SIZE, length, length), "int32"),
        "parents": lambda: np.tile((np.arange(length, dtype="int32") - 1) // 4, (BATCH_SIZE, 1)),
        "boxes": lambda: np.sort(rng.uniform(0, 100, (BATCH_SIZE, length, 4))).astype("float32"),
        "image_size": lambda: np.full((BATCH_SIZE, 2), 100, "float32"),
        "confidences": lambda: rng.random((BATCH_SIZE, length), "float32"),
        "grid": lambda: rng.standard_normal((BATCH_SIZE, 7, 7, WIDTH), "float32"),
        "image": lambda: rng.random((BATCH_SIZE, 48, 16 * (length // 3), 3), "float32"),
    }
    return [tf.constant(generators[kind]()) for kind in input_kinds.split()]


def create_embedding():
    return L.TokenEmbedding(VOCABULARY_SIZE, WIDTH)


def create_cell():
    return K.LSTMCell(WIDTH)


def create_relation_classifier():
    return L.RelationClassifier(["cat", "mat"], ["on", "under"])


def create_transformer_decoder():
    return L.TransformerDecoder(create_embedding(), [L.TransformerDecoderBlock(4, 384)], L.SinusoidalEncoding())


def create_fused_decoder():
    return L.FusedDecoder([create_transformer_decoder(), create_transformer_decoder()])


def create_fused_head():
    heads = [L.OutputHead(L.TokenEmbedding(VOCABULARY_SIZE, WIDTH // 2)) for _ in range(2)]
    return L.FusedHead(heads, [0.5, 0.5])


def create_up_down_decoder():
    return L.UpDownDecoder(create_embedding(), K.StackedRNNCells([create_cell(), create_cell()]), L.SoftAttention(96))


def create_keras_additive_attention():
    return K.AdditiveAttention(), K.Dense(96, use_bias=False), K.Dense(96, use_bias=False)


LAYER_CASES = [
    LayerCase(L.ScaledDotProductAttention, "x x", 2, Implementation(K.Attention, call_with_list)),
    LayerCase(lambda: L.MultiHeadAttention(4), "x x", 2, Implementation(lambda: K.MultiHeadAttention(4, WIDTH // 4))),
    LayerCase(
        lambda: L.BahdanauAttention(96),
        "x x",
        2,
        Implementation(create_keras_additive_attention, call_additive_attention),
    ),
    LayerCase(lambda: L.LuongAttention("dot"), "x x", 2, Implementation(K.Attention, call_with_list)),
    LayerCase(L.LayerNorm, "x", 1, Implementation(K.LayerNormalization)),
    LayerCase(L.RMSNorm, "x", 1, Implementation(K.RMSNormalization)),
    LayerCase(lambda: L.RelativePositionBias(4), "offsets", 1),
    LayerCase(
        create_embedding, "tokens", 1, Implementation(lambda: K.Embedding(VOCABULARY_SIZE, WIDTH, mask_zero=True))
    ),
    LayerCase(
        lambda: L.FeedForward(384),
        "x",
        1,
        Implementation(lambda: keras.Sequential([K.Dense(384, "relu"), K.Dense(WIDTH)])),
    ),
    LayerCase(
        lambda: L.RecurrentEncoder(96),
        "x",
        1,
        Implementation(lambda: K.Bidirectional(K.GRU(96, return_sequences=True))),
    ),
    LayerCase(lambda: L.PatchEmbedding(16, WIDTH), "image", 1, Implementation(lambda: K.Conv2D(WIDTH, 16, 16))),
    LayerCase(
        lambda: L.OutputHead(create_embedding()),
        "x",
        1,
        Implementation(lambda: K.Dense(VOCABULARY_SIZE, use_bias=False)),
    ),
    LayerCase(create_fused_head, "x", 1),
    LayerCase(L.SinusoidalEncoding, "x", 1),
    LayerCase(lambda: L.LearnedPositions(512), "x", 1),
    LayerCase(lambda: L.MonotonicAttention(L.LuongAttention()), "x x", 2),
    LayerCase(lambda: L.SoftAttention(96, gate=True), "x x", 2),
    LayerCase(lambda: L.AttentionPooling(96), "x", 1),
    LayerCase(lambda: L.TransformerEncoderBlock(4, 384), "x", 2),
    LayerCase(lambda: L.TransformerDecoderBlock(4, 384), "x x", 2),
    LayerCase(lambda: L.MultiBranchAttention(4, 384), "x", 2),
    LayerCase(lambda: L.WeightedDecoderBlock(L.MultiBranchAttention(4, 384)), "x x", 2),
    LayerCase(lambda: L.UniversalTransformerBlock(4, 384, 4), "x", 2),
    LayerCase(lambda: L.GatedConvolution(WIDTH), "x", 1),
    LayerCase(lambda: L.ConvolutionalEncoder([(WIDTH, 3)] * 2), "x", 1),
    LayerCase(lambda: L.ConvolutionalDecoder(create_embedding(), [(WIDTH, 3)] * 2, 512), "tokens x", 2),
    LayerCase(create_transformer_decoder, "tokens x", 2),
    LayerCase(lambda: L.AttentionRNN(create_cell(), L.BahdanauAttention(96)), "x x", 2),
    LayerCase(create_fused_decoder, "tokens x x", 2, call_layer=call_with_memory_tuple),
    LayerCase(lambda: L.RecurrentDecoder(create_embedding(), create_cell()), "tokens x", 1),
    LayerCase(lambda: L.AttentionDecoder(create_embedding(), create_cell(), L.LuongAttention(), WIDTH), "tokens x", 2),
    LayerCase(lambda: L.BahdanauDecoder(create_embedding(), create_cell(), L.BahdanauAttention(96), 96), "tokens x", 2),
    LayerCase(lambda: L.ShowTellDecoder(create_embedding(), create_cell()), "tokens x", 1),
    LayerCase(lambda: L.ShowAttendTellDecoder(create_embedding(), create_cell(), L.SoftAttention(96)), "tokens x", 2),
    LayerCase(create_up_down_decoder, "tokens x", 2),
    LayerCase(L.RegionPooling, "boxes image_size grid", 1),
    LayerCase(lambda: L.RegionEmbedding(WIDTH, 2), "x boxes image_size classes confidences", 1),
    LayerCase(L.SpatialRelations, "boxes image_size", 2),
    LayerCase(create_relation_classifier, "boxes classes", 2),
    LayerCase(lambda: L.SemanticRelations(create_relation_classifier(), [0, 1, 2]), "boxes classes", 2),
    LayerCase(lambda: L.GCNRelationEncoder(11), "x edges", 2),
    LayerCase(lambda: L.TreeLSTM(96), "x parents", 1),
    LayerCase(lambda: L.HierarchyEncoder(96), "x x boxes", 2),
    LayerCase(L.SoftDTW, "x x", 2),
]
