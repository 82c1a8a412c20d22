"""A BOS id that equals the padding id, in a decoder that knows nothing of it."""

import keras
import numpy as np
import pytest
from keras import ops

import keras_align as ka

SOURCE = np.int32([[0, 3, 4, 1]])
TARGET = np.int32([[0, 5, 0]])


@keras.saving.register_keras_serializable("tests")
class MaskingDecoder(ka.layers.Decoder):
    """Returns the embeddings, with zeros wherever they are masked."""

    def __init__(self, embedding):
        super().__init__(embedding)

    def build(self, tokens_shape, memory_shape):
        pass

    def call(self, tokens, memory, memory_mask=None, training=None):
        return self.embed_unmasked(tokens)

    def step(self, token, index, context, state):
        return self.embed_unmasked(token), state, None

    def layer_alignments(self, tokens, memory, memory_mask):
        return [self.embed_unmasked(tokens)]

    def embed_unmasked(self, tokens):
        mask = ops.cast(self.embedding.compute_mask(tokens), "float32")
        return self.embedding(tokens) * ops.expand_dims(mask, -1)


def build_model(start_id):
    embedding = ka.layers.TokenEmbedding(6, 4)
    source = keras.Input((None,), dtype="int32", name="source")
    encoder = keras.Model(source, embedding(source))
    return ka.Seq2Seq(encoder, MaskingDecoder(embedding), special_ids=ka.SpecialIds(pad=0, start=start_id, end=1))


def find_unmasked(values):
    return ops.convert_to_numpy(values).any(axis=-1).tolist()


@pytest.mark.parametrize("start_id", [0, 2])
def test_position_zero_is_unmasked_only_in_a_decoder_that_starts_with_padding(start_id):
    model = build_model(start_id)
    memory, memory_mask, _ = model.encode([SOURCE])
    expected = [[start_id == 0, True, False]]
    assert find_unmasked(model([SOURCE, TARGET])) == expected
    assert find_unmasked(model.decoder.layer_alignments(TARGET, memory, memory_mask)[0]) == expected
    assert find_unmasked(model.decoder.step(TARGET[:, 0], 0, (), ())[0]) == [start_id == 0]
    assert ops.convert_to_numpy(memory_mask).tolist() == [[False, True, True, True]]


def test_decoder_config_keeps_starts_with_padding():
    config = build_model(start_id=0).decoder.get_config()
    assert MaskingDecoder.from_config(config).starts_with_padding
