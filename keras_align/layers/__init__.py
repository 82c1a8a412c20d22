"""Attention and alignment layers. They run on every Keras backend and keep no state between calls."""

from keras_align.layers.attention.attention_pooling import AttentionPooling
from keras_align.layers.attention.bahdanau_attention import BahdanauAttention
from keras_align.layers.attention.dot_product_attention import ScaledDotProductAttention
from keras_align.layers.attention.luong_attention import LuongAttention
from keras_align.layers.attention.monotonic_attention import MonotonicAttention
from keras_align.layers.attention.multi_head_attention import MultiHeadAttention
from keras_align.layers.attention.soft_attention import SoftAttention
from keras_align.layers.attention.soft_dtw import SoftDTW
from keras_align.layers.convolutional.convolutional_decoder import ConvolutionalDecoder
from keras_align.layers.convolutional.convolutional_encoder import ConvolutionalEncoder
from keras_align.layers.convolutional.gated_convolution import GatedConvolution
from keras_align.layers.core.decoder import Decoder
from keras_align.layers.core.feed_forward import FeedForward
from keras_align.layers.core.normalization import LayerNorm, RMSNorm
from keras_align.layers.core.positions import LearnedPositions, SinusoidalEncoding
from keras_align.layers.core.relative_position_bias import RelativePositionBias
from keras_align.layers.core.token_embedding import TokenEmbedding
from keras_align.layers.graph.gcn_relation_encoder import GCNRelationEncoder
from keras_align.layers.graph.hierarchy_encoder import HierarchyEncoder
from keras_align.layers.graph.tree_lstm import TreeLSTM
from keras_align.layers.heads.late_fusion import FusedDecoder, FusedHead
from keras_align.layers.heads.output_head import OutputHead
from keras_align.layers.heads.shortlist_head import ShortlistHead
from keras_align.layers.recurrent.attention_decoder import AttentionDecoder
from keras_align.layers.recurrent.attention_rnn import AttentionRNN
from keras_align.layers.recurrent.bahdanau_decoder import BahdanauDecoder
from keras_align.layers.recurrent.recurrent_decoder import RecurrentDecoder
from keras_align.layers.recurrent.recurrent_encoder import RecurrentEncoder
from keras_align.layers.recurrent.show_attend_tell_decoder import ShowAttendTellDecoder
from keras_align.layers.recurrent.show_tell_decoder import ShowTellDecoder
from keras_align.layers.recurrent.up_down_decoder import UpDownDecoder
from keras_align.layers.transformer.multi_branch_attention import MultiBranchAttention
from keras_align.layers.transformer.transformer_blocks import TransformerDecoderBlock, TransformerEncoderBlock
from keras_align.layers.transformer.transformer_decoder import TransformerDecoder
from keras_align.layers.transformer.universal_transformer import UniversalTransformerBlock
from keras_align.layers.transformer.weighted_decoder_block import WeightedDecoderBlock
from keras_align.layers.vision.patch_embedding import PatchEmbedding
from keras_align.layers.vision.region_embedding import RegionEmbedding
from keras_align.layers.vision.region_pooling import RegionPooling
from keras_align.layers.vision.relation_classifier import RelationClassifier
from keras_align.layers.vision.semantic_relations import SemanticRelations
from keras_align.layers.vision.spatial_relations import SpatialRelations

__all__ = [
    "AttentionDecoder",
    "AttentionPooling",
    "AttentionRNN",
    "BahdanauAttention",
    "BahdanauDecoder",
    "ConvolutionalDecoder",
    "ConvolutionalEncoder",
    "Decoder",
    "FeedForward",
    "FusedDecoder",
    "FusedHead",
    "GCNRelationEncoder",
    "GatedConvolution",
    "HierarchyEncoder",
    "LayerNorm",
    "LearnedPositions",
    "LuongAttention",
    "MonotonicAttention",
    "MultiBranchAttention",
    "MultiHeadAttention",
    "OutputHead",
    "PatchEmbedding",
    "RMSNorm",
    "RecurrentDecoder",
    "RecurrentEncoder",
    "RegionEmbedding",
    "RegionPooling",
    "RelationClassifier",
    "RelativePositionBias",
    "ScaledDotProductAttention",
    "SemanticRelations",
    "ShortlistHead",
    "ShowAttendTellDecoder",
    "ShowTellDecoder",
    "SinusoidalEncoding",
    "SoftAttention",
    "SoftDTW",
    "SpatialRelations",
    "TokenEmbedding",
    "TransformerDecoder",
    "TransformerDecoderBlock",
    "TransformerEncoderBlock",
    "TreeLSTM",
    "UniversalTransformerBlock",
    "UpDownDecoder",
    "WeightedDecoderBlock",
]
