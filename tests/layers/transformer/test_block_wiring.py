"""Tests how the Transformer blocks connect attention, normalization and dropout."""

import keras
import numpy as np
import pytest

from keras_align import layers as L
from support.autodiff import convert_to_numpy
from support.formulas import build_with_random_weights, draw_normal, layer_norm, make_length_mask


def test_cross_attention_uses_the_source_mask():
    source_mask = make_length_mask(7, 4)
    embedding = keras.layers.Embedding(9, 8, mask_zero=True)
    target = embedding(make_length_mask(1, 3) * 3)
    source = embedding(source_mask * 5)
    _, weights = L.TransformerDecoderBlock(2, 4)(target, source, return_attention_scores=True)
    np.testing.assert_array_equal(convert_to_numpy(weights)[:, 0, 0] > 0, source_mask)


def test_encoder_block_is_permutation_equivariant():
    x = draw_normal(2, 7, 8)
    permutation = np.random.default_rng(0).permutation(7)
    block = L.TransformerEncoderBlock(2, 4)
    expected = convert_to_numpy(block(x))[:, permutation]
    np.testing.assert_allclose(convert_to_numpy(block(x[:, permutation])), expected, atol=1e-5)


@pytest.mark.parametrize("norm_first", [False, True])
def test_encoder_block_matches_formula(norm_first):
    x = draw_normal(2, 7, 8)
    block = build_with_random_weights(L.TransformerEncoderBlock(2, 4, norm_first=norm_first), x)
    expand_kernel, expand_bias, contract_kernel, contract_bias = block.feed_forward.get_weights()

    def attend(hidden):
        return convert_to_numpy(block.self_attention(hidden))

    def feed_forward(hidden):
        return np.maximum(hidden @ expand_kernel + expand_bias, 0) @ contract_kernel + contract_bias

    expected = x
    for sublayer, residual in ((attend, block.self_residual), (feed_forward, block.feed_forward_residual)):
        if norm_first:
            expected = expected + sublayer(layer_norm(expected, residual))
        else:
            expected = layer_norm(expected + sublayer(expected), residual)
    np.testing.assert_allclose(convert_to_numpy(block(x)), expected, atol=1e-4)


def test_base_blocks_have_the_parameter_counts_of_the_paper():
    encoder_block = L.TransformerEncoderBlock(8, 2048)
    encoder_block.build((None, None, 512))
    decoder_block = L.TransformerDecoderBlock(8, 2048)
    decoder_block.build((None, None, 512), (None, None, 512))
    assert encoder_block.count_params() == 3_152_384
    assert decoder_block.count_params() == 4_204_032


def test_dropout_applies_only_in_training():
    x = draw_normal(2, 7, 8)
    block = L.TransformerEncoderBlock(2, 4, dropout=0.5)
    np.testing.assert_array_equal(*convert_to_numpy([block(x), block(x)]))
    assert not np.allclose(*convert_to_numpy([block(x, training=True), block(x, training=True)]))


def test_invalid_dropout_rate_raises():
    with pytest.raises(ValueError, match="dropout=1.5"):
        L.TransformerEncoderBlock(2, 4, dropout=1.5)(draw_normal(1, 2, 8))
