"""The conformance cases of the public layers. A new layer needs at least one."""

import keras

from keras_align import layers
from support.conformance.inputs import RELATION_COUNT, VOCABULARY_SIZE, WIDTH, create_id_inputs
from support.conformance.layer_case import LayerCase

CROSS_ATTENTION = {"input_kinds": ("x", "memory"), "causal": True}
VECTOR_QUERY = {"input_kinds": ("vector", "memory"), "output_axes": ("B",)}
DECODING = {"input_kinds": ("tokens", "memory"), "causal": True}
CAUSAL_MASK = {"call_options": {"use_causal_mask": True}, "causal": True}


def create_embedding(width=WIDTH):
    return layers.TokenEmbedding(VOCABULARY_SIZE, width)


def create_transformer_decoder():
    blocks = [layers.TransformerDecoderBlock(2, 12)]
    return layers.TransformerDecoder(create_embedding(), blocks, layers.LearnedPositions(32))


def create_t5_style_decoder():
    options = {"key_dim": 3, "attention_scale": 1.0, "use_bias": False, "normalization": "rms"}
    table = layers.RelativePositionBias(2, num_buckets=4, max_distance=6)
    blocks = [
        layers.TransformerDecoderBlock(
            2, 12, activation="gelu_tanh", position_encoding=table, gated_feed_forward=True, **options
        )
        for _ in range(2)
    ]
    return layers.TransformerDecoder(create_embedding(), blocks, None)


def create_weighted_decoder_block_with_options():
    options = {
        "num_key_value_heads": 1,
        "use_bias": False,
        "gated_feed_forward": True,
        "kernel_initializer": "he_normal",
    }
    branches = layers.MultiBranchAttention(2, 12, shared_feed_forward=False, **options)
    return layers.WeightedDecoderBlock(branches, position_encoding="alibi", sliding_window=3)


def create_weighted_decoder_block():
    branches = layers.MultiBranchAttention(2, 12, norm_first=False, shared_feed_forward=False)
    return layers.WeightedDecoderBlock(branches)


def create_recurrent_decoder():
    return layers.RecurrentDecoder(create_embedding(), keras.layers.SimpleRNNCell(9), dropout=0.1)


def create_bahdanau_decoder():
    cell = keras.layers.GRUCell(9, dropout=0.1, recurrent_dropout=0.1)
    return layers.BahdanauDecoder(create_embedding(), cell, layers.BahdanauAttention(3), readout_units=4)


def create_attention_decoder():
    cell = keras.layers.StackedRNNCells([keras.layers.GRUCell(4), keras.layers.LSTMCell(9, dropout=0.1)])
    attention = layers.MonotonicAttention(layers.LuongAttention(), noise=1.0)
    return layers.AttentionDecoder(create_embedding(), cell, attention, 10)


def create_attention_rnn():
    cell = keras.layers.StackedRNNCells([keras.layers.GRUCell(4), keras.layers.LSTMCell(9, dropout=0.1)])
    return layers.AttentionRNN(cell, layers.MonotonicAttention(layers.BahdanauAttention(3), noise=1.0))


def create_projected_attention_rnn():
    return layers.AttentionRNN(keras.layers.GRUCell(9), layers.LuongAttention(), 4, project_output=True)


def create_show_tell_decoder(width=WIDTH, **options):
    return layers.ShowTellDecoder(create_embedding(width), keras.layers.SimpleRNNCell(9), **options)


def create_show_attend_tell_decoder():
    attention = layers.SoftAttention(3, gate=True, coverage_weight=1.0)
    return layers.ShowAttendTellDecoder(create_embedding(), keras.layers.LSTMCell(9), attention, dropout=0.1)


def create_up_down_decoder():
    cells = keras.layers.StackedRNNCells([keras.layers.GRUCell(4), keras.layers.LSTMCell(9)])
    return layers.UpDownDecoder(create_embedding(), cells, layers.SoftAttention(3, "scaled_dot"))


def create_convolutional_decoder():
    return layers.ConvolutionalDecoder(create_embedding(), [(6, 3), (9, 1)], max_length=32, dropout=0.1)


def create_fused_decoder():
    return layers.FusedDecoder([create_show_tell_decoder(3, every_step=True), create_show_tell_decoder()])


def create_fused_head():
    return layers.FusedHead([layers.OutputHead(create_embedding(width)) for width in (5, 3)], [0.7, 0.3])


def create_relation_classifier():
    class_names = [f"class {class_id}" for class_id in range(1, VOCABULARY_SIZE)]
    return layers.RelationClassifier(class_names, ["on", "near"], 12, 4)


def create_semantic_relations():
    classifier = layers.RelationClassifier(["a", "b"], ["on", "by", "in"], 8, 4)
    return layers.SemanticRelations(classifier, [1, 2, 0] * 4)


CORE_CASES = [
    LayerCase("sinusoidal", layers.SinusoidalEncoding, causal=True),
    LayerCase("sinusoidal-offset", lambda: layers.SinusoidalEncoding("concatenated"), call_options={"start": 3}),
    LayerCase("learned-positions", lambda: layers.LearnedPositions(32), causal=True),
    LayerCase("layer-norm", layers.LayerNorm, causal=True),
    LayerCase("rms-norm", layers.RMSNorm, causal=True),
    LayerCase("relative-position-bias", lambda: layers.RelativePositionBias(2), ("relations",), output_axes=("BTT",)),
    LayerCase("feed-forward-gated", lambda: layers.FeedForward(12, "silu", gated=True, use_bias=False), causal=True),
    LayerCase("feed-forward", lambda: layers.FeedForward(12), causal=True),
    LayerCase("token-embedding", create_embedding, ("tokens",), causal=True),
]

ATTENTION_CASES = [
    LayerCase("dot-self-causal", layers.ScaledDotProductAttention, scores="softmax", **CAUSAL_MASK),
    LayerCase("dot-cross", lambda: layers.ScaledDotProductAttention(0.1), ("x", "memory_like_x"), scores="softmax"),
    LayerCase("multi-head-self", lambda: layers.MultiHeadAttention(2, dropout=0.1), scores="softmax"),
    LayerCase("multi-head-causal", lambda: layers.MultiHeadAttention(3, 5, 2), scores="softmax", **CAUSAL_MASK),
    LayerCase(
        "multi-head-rotary-grouped",
        lambda: layers.MultiHeadAttention(4, 4, num_key_value_heads=2, position_encoding="rotary"),
        scores="softmax",
        **CAUSAL_MASK,
    ),
    LayerCase(
        "multi-head-alibi-window",
        lambda: layers.MultiHeadAttention(3, 2, position_encoding="alibi", sliding_window=2),
        scores="softmax",
    ),
    LayerCase(
        "multi-head-relative",
        lambda: layers.MultiHeadAttention(2, position_encoding="relative", kernel_regularizer=keras.regularizers.L2()),
        scores="softmax",
    ),
    LayerCase("multi-head-cross", lambda: layers.MultiHeadAttention(2, 3, 5), scores="softmax", **CROSS_ATTENTION),
    LayerCase(
        "bahdanau", lambda: layers.BahdanauAttention(3), scores="softmax", representative=True, **CROSS_ATTENTION
    ),
    LayerCase("bahdanau-vector", lambda: layers.BahdanauAttention(3, True), scores="softmax", **VECTOR_QUERY),
    LayerCase("luong", lambda: layers.LuongAttention(scale=True), scores="softmax", **CROSS_ATTENTION),
    LayerCase("soft", lambda: layers.SoftAttention(3, "scaled_dot", True, 1.0), scores="softmax", **CROSS_ATTENTION),
    LayerCase("soft-additive", lambda: layers.SoftAttention(3), scores="softmax", **CROSS_ATTENTION),
    LayerCase(
        "monotonic",
        lambda: layers.MonotonicAttention(layers.BahdanauAttention(3), "recursive", noise=1.0),
        scores="at_most_one",
        **CROSS_ATTENTION,
    ),
    LayerCase(
        "monotonic-hard",
        lambda: layers.MonotonicAttention(layers.LuongAttention(), "hard"),
        scores="at_most_one",
        **VECTOR_QUERY,
    ),
    LayerCase("pooling", layers.AttentionPooling, output_axes=("B",), scores="softmax"),
    LayerCase(
        "pooling-multi-head",
        lambda: layers.AttentionPooling(5, 2, dropout=0.1),
        output_axes=("B",),
        scores="softmax",
    ),
    LayerCase(
        "soft-dtw",
        lambda: layers.SoftDTW(4.0),
        ("x", "memory_like_x"),
        call_options={"return_alignment": True},
        output_axes=("B", "BTS"),
    ),
]

TRANSFORMER_CASES = [
    LayerCase("encoder-block-gelu", lambda: layers.TransformerEncoderBlock(2, 12, activation="gelu"), scores="softmax"),
    LayerCase(
        "encoder-block-post-norm",
        lambda: layers.TransformerEncoderBlock(2, 12, norm_first=False),
        scores="softmax",
        **CAUSAL_MASK,
    ),
    LayerCase(
        "decoder-block",
        lambda: layers.TransformerDecoderBlock(2, 12),
        scores="softmax",
        representative=True,
        **CROSS_ATTENTION,
    ),
    LayerCase("transformer-decoder", create_transformer_decoder, scores="softmax", **DECODING),
    LayerCase("transformer-decoder-t5-style", create_t5_style_decoder, scores="softmax", **DECODING),
    LayerCase(
        "weighted-decoder-block-options",
        create_weighted_decoder_block_with_options,
        scores="softmax",
        **CROSS_ATTENTION,
    ),
    LayerCase(
        "universal-rotary",
        lambda: layers.UniversalTransformerBlock(
            2, 12, 2, position_encoding="rotary", num_key_value_heads=1, normalization="rms"
        ),
        scores="softmax",
        **CROSS_ATTENTION,
    ),
    LayerCase("multi-branch", lambda: layers.MultiBranchAttention(2, 12), scores="softmax", representative=True),
    LayerCase("weighted-decoder-block", create_weighted_decoder_block, scores="softmax", **CROSS_ATTENTION),
    LayerCase(
        "universal-convolution",
        lambda: layers.UniversalTransformerBlock(2, 12, 3, transition="convolution", halting_bias=0.0),
        scores="softmax",
    ),
    LayerCase(
        "universal-fixed-depth",
        lambda: layers.UniversalTransformerBlock(2, 12, 2, adaptive=False, norm_first=False),
        scores="softmax",
        **CROSS_ATTENTION,
    ),
]

RECURRENT_CASES = [
    LayerCase("recurrent-encoder", lambda: layers.RecurrentEncoder(3, "lstm"), representative=True),
    LayerCase("recurrent-encoder-dropout", lambda: layers.RecurrentEncoder(3, dropout=0.1, recurrent_dropout=0.1)),
    LayerCase("attention-rnn", create_attention_rnn, scores="at_most_one", **CROSS_ATTENTION),
    LayerCase("attention-rnn-rollout", create_projected_attention_rnn, ("x", "memory"), {"steps": 4}, ("B",)),
    LayerCase("recurrent-decoder", create_recurrent_decoder, scores="zeros", **DECODING),
    LayerCase("bahdanau-decoder", create_bahdanau_decoder, scores="softmax", **DECODING),
    LayerCase("attention-decoder", create_attention_decoder, scores="at_most_one", **DECODING),
    LayerCase("show-tell-decoder", create_show_tell_decoder, scores="zeros", **DECODING),
    LayerCase("show-attend-tell-decoder", create_show_attend_tell_decoder, scores="softmax", **DECODING),
    LayerCase("up-down-decoder", create_up_down_decoder, scores="softmax", **DECODING),
]

CONVOLUTIONAL_CASES = [
    LayerCase("gated-convolution", lambda: layers.GatedConvolution(6, 2, causal=True), causal=True),
    LayerCase("convolutional-encoder", lambda: layers.ConvolutionalEncoder([(6, 3)])),
    LayerCase(
        "convolutional-encoder-scaled-gradient",
        lambda: layers.ConvolutionalEncoder([(6, 3), (6, 5)], 0.1, gradient_scale=0.5),
        scales_gradient=True,
    ),
    LayerCase(
        "convolutional-decoder",
        create_convolutional_decoder,
        ("tokens", "memory_like_x"),
        scores="softmax",
        causal=True,
    ),
]

HEAD_CASES = [
    LayerCase("output-head", lambda: layers.OutputHead(create_embedding()), causal=True),
    LayerCase("shortlist-head", lambda: layers.ShortlistHead(create_embedding(), [2, 5], 9, 2), causal=True),
    LayerCase("fused-head", create_fused_head, causal=True),
    LayerCase("fused-decoder", create_fused_decoder, ("tokens", "memory_pair")),
]

# Each target token stands for a region, and the first source token for the image.
VISION_AND_GRAPH_CASES = [
    LayerCase("patches", lambda: layers.PatchEmbedding(2, 5), ("pixels",), output_axes=("B",)),
    LayerCase("region-pooling", layers.RegionPooling, ("boxes", "image_size", "grid")),
    LayerCase(
        "region-embedding", lambda: layers.RegionEmbedding(5, 9), ("x", "boxes", "image_size", "classes", "confidences")
    ),
    LayerCase("relation-classifier", create_relation_classifier, ("boxes", "classes"), output_axes=("BTT",)),
    LayerCase("spatial-relations", layers.SpatialRelations, ("boxes", "image_size"), output_axes=("BTT",)),
    LayerCase("semantic-relations", create_semantic_relations, ("boxes", "classes"), output_axes=("BTT",)),
    LayerCase("gcn", lambda: layers.GCNRelationEncoder(RELATION_COUNT, 0.1), ("x", "relations")),
    LayerCase(
        "gcn-edge-list",
        lambda: layers.GCNRelationEncoder(RELATION_COUNT, 0.1),
        keyword_kinds={"edge_index": "edge_index", "edge_labels": "edge_labels"},
    ),
    LayerCase("tree-lstm", lambda: layers.TreeLSTM(3), ("x", "parents")),
    LayerCase("hierarchy", lambda: layers.HierarchyEncoder(3), ("x", "instances", "boxes")),
]


def collect_layer_cases():
    return [
        *CORE_CASES,
        *ATTENTION_CASES,
        *TRANSFORMER_CASES,
        *RECURRENT_CASES,
        *CONVOLUTIONAL_CASES,
        *HEAD_CASES,
        *VISION_AND_GRAPH_CASES,
    ]


def build_all_layers_model(cases=None):
    """Returns a model of `[target_ids, source_ids]` with `cases` in parallel, so that one conversion covers them all.

    `cases` defaults to every case. The outputs are a dictionary with keys `<case name>_<output index>`.
    """
    keras.utils.set_random_seed(0)
    id_inputs = create_id_inputs()
    outputs = {}
    for case in cases or collect_layer_cases():
        for index, output in enumerate(keras.tree.flatten(case.call_on_ids(*id_inputs))):
            outputs[f"{case.name.replace('-', '_')}_{index}"] = output
    return keras.Model(list(id_inputs), outputs)
