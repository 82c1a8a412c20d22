"""`ka.align_words`."""

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import keras_align as ka
from support.conformance import TOY_MODEL_OPTIONS

PAIRS = [("the gebe mukebuba be", "vota tesi virasa"), ("", "vota"), ("lu café", "犬 tivepuno"), ("lu", " ")]
WORDS = ["gebe", "mukukuda", "犬猫", "éé", "x’y", "ﬁ"]  # no two of them share a piece


@pytest.fixture(scope="module")
def tokenizer():
    return ka.Tokenizer.learn(["gebe lu be vota tesi the", "muku kuda vira sati puno"] * 5, 330)


class CopyDecoder(ka.layers.Decoder):
    """A user's decoder that defines only `call`. It attends to the source tokens that equal its input token."""

    def call(self, tokens, memory, memory_mask=None, return_attention_scores=False, training=None):
        embeddings = self.embedding(tokens)
        differences = keras.ops.expand_dims(embeddings, 2) - keras.ops.expand_dims(memory, 1)
        scores = keras.ops.cast(keras.ops.all(differences == 0, axis=-1), "float32")
        return (embeddings, scores) if return_attention_scores else embeddings


@pytest.fixture(scope="module")
def copy_model(tokenizer):
    embedding = ka.layers.TokenEmbedding(tokenizer.vocabulary_size, 4)
    source = keras.Input((None,), dtype="int32")
    return ka.Seq2Seq(keras.Model(source, embedding(source)), CopyDecoder(embedding), tokenizer=tokenizer)


def build_translator(name, tokenizer):
    return ka.models.build(name, tokenizer, ka.models.Size(**TOY_MODEL_OPTIONS))


def find_word_starts(ids, tokenizer):
    return np.flatnonzero([piece.startswith("▁") for piece in tokenizer.pieces(ids)])


@given(st.lists(st.permutations(WORDS), min_size=1, max_size=3), st.data())
def test_links_of_a_shuffled_sentence_are_its_permutation(copy_model, sources, data):
    targets = [data.draw(st.permutations(source)) for source in sources]
    separator = data.draw(st.sampled_from([" ", "\t", "  ", "\xa0"]))
    pairs = [(separator.join(source), f" {' '.join(target)} ") for source, target in zip(sources, targets, strict=True)]
    alignments = ka.align_words(copy_model, pairs, offset=1)
    for alignment, source, target in zip(alignments, sources, targets, strict=True):
        assert alignment.links == [(index, target.index(word)) for index, word in enumerate(source)]


def test_word_without_pieces_keeps_its_index(copy_model):
    (alignment,) = ka.align_words(copy_model, [("\u200b lu \x01 be", "be \ufeff lu")], offset=1)
    assert alignment.pharaoh() == "1-2 3-0"


@pytest.mark.parametrize(
    "name",
    [
        name if name in ("luong", "transformer") else pytest.param(name, marks=pytest.mark.slow)
        for name in sorted(set(ka.models.TRANSLATORS) - {"rnn"})
    ],
)
def test_weights_are_the_attention_summed_over_the_pieces_of_each_word(name, tokenizer):
    model = build_translator(name, tokenizer)
    alignments = list(ka.align_words(model, PAIRS))
    assert [len(alignment.links) for alignment in alignments] == [3, 0, 2, 0]

    source_ids, target_ids = tokenizer.encode(PAIRS[2])
    memory, memory_mask, _ = model.encode([np.array([source_ids])])
    decoder_input = np.array([[model.special_ids.start, *target_ids[:-1]]])
    layer_attentions = np.array(model.decoder.layer_alignments(decoder_input, memory, memory_mask))[:, 0]
    mean_attention = layer_attentions.mean(axis=0)
    _, scores = model.decoder(decoder_input, memory, memory_mask=memory_mask, return_attention_scores=True)
    assert any(np.allclose(scores[0], attention, atol=1e-6) for attention in (layer_attentions[-1], mean_attention))

    cases = [(alignments[2], mean_attention[:-1])]
    if name == "transformer":
        (first_layer_alignment,) = ka.align_words(model, PAIRS[2:3], layer=-2, offset=1)
        cases.append((first_layer_alignment, layer_attentions[0, 1:]))
    for alignment, attention in cases:
        by_target_word = np.add.reduceat(attention[:, :-1], find_word_starts(target_ids, tokenizer), axis=0)
        by_word = np.add.reduceat(by_target_word, find_word_starts(source_ids, tokenizer), axis=1)
        np.testing.assert_allclose(alignment.weights, by_word / (by_word.sum(axis=0) + 0.1), atol=1e-5)


def test_invalid_pair_is_reported_and_other_pairs_are_aligned(copy_model):
    alignments = ka.align_words(copy_model, [("lu", "lu"), ("lu", "lu " * 1024), ("be", "be")], offset=1)
    results = [next(alignments) for _ in range(3)]
    assert [alignment.pharaoh() for alignment in results] == ["0-0", "", "0-0"]
    assert [alignment.error is None for alignment in results] == [True, False, True]
    with pytest.raises(ka.InvalidItemsError, match="Line 2 of the target .* limit is 1024"):
        next(alignments)


def test_invalid_arguments_raise(tokenizer, copy_model):
    model_without_attention = build_translator("rnn", tokenizer)
    for model, pairs, message in [
        (model_without_attention, PAIRS, "no attention"),
        (model_without_attention.encoder, PAIRS, "need a translator"),
        (copy_model, PAIRS[0], "list of .source, target. pairs"),
    ]:
        with pytest.raises(ka.UserError, match=message):
            list(ka.align_words(model, pairs))
    with pytest.raises(ka.UserError, match="no layer 1: this decoder gives 1"):
        list(ka.align_words(copy_model, PAIRS, layer=1))
