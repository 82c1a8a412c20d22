import keras
import numpy as np
import pytest

from keras_align import layers
from keras_align.errors import UserError
from support import block_formulas as formulas

X = np.random.default_rng(0).normal(size=(2, 5, 8)).astype("float32")
MEMORY = np.random.default_rng(1).normal(size=(2, 7, 6)).astype("float32")
X_MASK = np.arange(5) < np.array([[5], [2]])

BLOCK_CONSTRUCTORS = {
    "encoder": layers.TransformerEncoderBlock,
    "decoder": layers.TransformerDecoderBlock,
    "multi-branch": layers.MultiBranchAttention,
    "universal": lambda *sizes: layers.UniversalTransformerBlock(*sizes, max_steps=2),
}


@pytest.mark.parametrize("norm_first", [True, False])
def test_decoder_block_equals_formula(norm_first):
    block = layers.TransformerDecoderBlock(2, 12, norm_first=norm_first)
    block(X, MEMORY)
    formulas.perturb_weights(block)
    x = formulas.apply_residual(
        block.self_residual, X[0], lambda x: formulas.apply_attention(block.self_attention, x, causal=True)
    )
    x = formulas.apply_residual(
        block.cross_residual, x, lambda x: formulas.apply_attention(block.cross_attention, x, MEMORY[0])
    )
    expected = formulas.apply_residual(
        block.feed_forward_residual, x, lambda x: formulas.apply_feed_forward(block.feed_forward, x)
    )
    np.testing.assert_allclose(block(X, MEMORY)[0], expected, atol=2e-5)


def test_explicit_mask_propagates_through_a_stack_of_blocks():
    stack = [layers.MultiBranchAttention(2, 12), layers.UniversalTransformerBlock(2, 12, 2)]
    first_block = layers.TransformerEncoderBlock(2, 12)
    padded = first_block(X, x_mask=X_MASK)
    unpadded = first_block(X[1:, :2])
    for block in stack:
        padded = block(padded)
        unpadded = block(unpadded)
    np.testing.assert_allclose(padded[1:, :2], unpadded, atol=1e-5)


@pytest.mark.parametrize("name", BLOCK_CONSTRUCTORS)
def test_keras_hub_argument_order_raises(name):
    with pytest.raises(UserError, match=r"\(num_\w+, intermediate_dim\).*KerasHub.*num_\w+=128, intermediate_dim=4"):
        BLOCK_CONSTRUCTORS[name](128, 4)


def test_keyword_sizes_may_have_more_heads_than_hidden_units():
    block = layers.TransformerEncoderBlock(num_heads=8, intermediate_dim=4)
    restored_block = keras.saving.deserialize_keras_object(keras.saving.serialize_keras_object(block))
    assert restored_block.num_heads == 8
    assert restored_block(X).shape == X.shape


def test_alignment_block_out_of_range_raises():
    blocks = [layers.TransformerDecoderBlock(2, 12)]
    with pytest.raises(UserError, match=r"alignment_block=1, len\(blocks\)=1"):
        layers.TransformerDecoder(layers.TokenEmbedding(9, 8), blocks, None, alignment_block=1)
