"""A `RelativePositionBias` stays shared by exactly the layers that held it."""

import keras
import pytest

from keras_align import layers as L


def create_blocks(block_class):
    """Returns four blocks with two tables of the same name."""
    tables = [L.RelativePositionBias(2, name="bias") for _ in range(2)]
    return [block_class(2, 4, position_encoding=table) for table in tables * 2]


def build_functional_model():
    inputs = keras.Input((3, 4))
    x = inputs
    for block in create_blocks(L.TransformerEncoderBlock):
        x = block(x)
    return keras.Model(inputs, x)


def build_sequential_model():
    return keras.Sequential([keras.Input((3, 4)), *create_blocks(L.TransformerEncoderBlock)])


def create_decoder():
    return L.TransformerDecoder(L.TokenEmbedding(5, 4), create_blocks(L.TransformerDecoderBlock), None)


def list_tables(holder):
    blocks = holder.blocks if isinstance(holder, L.TransformerDecoder) else holder.layers[-4:]
    return [block.self_attention.relative_bias for block in blocks]


@pytest.mark.parametrize(
    "create_holder",
    [
        create_decoder,
        pytest.param(build_functional_model, marks=pytest.mark.integration),
        pytest.param(build_sequential_model, marks=pytest.mark.slow),
    ],
)
def test_each_restored_copy_has_its_own_shared_tables(create_holder):
    original = create_holder()
    holders = [original, *(type(original).from_config(original.get_config()) for _ in range(2))]
    for first, second, third, fourth in map(list_tables, holders):
        assert first is third
        assert second is fourth
    assert len({id(table) for holder in holders for table in list_tables(holder)}) == 6
