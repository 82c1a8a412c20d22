import dataclasses
import functools
import io
import json

import keras
import numpy as np
import pytest
import sentencepiece

import keras_align as ka
from keras_align.errors import UserError
from keras_align.models.traversal import list_layers

pytestmark = pytest.mark.integration

SMALL_SIZE = ka.models.Size(width=8, num_layers=1, intermediate_dim=8, num_heads=2, dropout=0.0)
SOURCE = np.array([[4, 5, 2]])
TARGET = np.array([[1, 6]])


def copy_through_config(model):
    return type(model).from_config(json.loads(json.dumps(model.get_config())))


def list_embeddings(model):
    return [layer for layer in list_layers(model) if isinstance(layer, ka.layers.TokenEmbedding)]


@pytest.mark.parametrize("copy_model", [copy_through_config, keras.models.clone_model])
def test_copies_keep_embeddings_tied(copy_model):
    model = ka.models.build("transformer", 20, SMALL_SIZE)
    copy = copy_model(model)
    (embedding,) = list_embeddings(copy)
    assert embedding not in [*list_embeddings(model), *list_embeddings(copy_model(model))]
    copy.set_weights(model.get_weights())
    np.testing.assert_allclose(copy([SOURCE, TARGET]), model([SOURCE, TARGET]), atol=1e-6)


@pytest.mark.parametrize("copy_model", [copy_through_config, keras.models.clone_model])
@pytest.mark.parametrize("embedding_count", [1, 2])
def test_copies_tie_a_nested_embedding_only_if_the_original_does(copy_model, embedding_count):
    embeddings = [ka.layers.TokenEmbedding(20, 8, name="table") for _ in range(embedding_count)]
    source = keras.Input((None,), dtype="int32", name="source")
    encoder = keras.Model(source, keras.Sequential([embeddings[0]], name="nested")(source))
    decoder = ka.layers.TransformerDecoder(embeddings[-1], [ka.layers.TransformerDecoderBlock(2, 8)], None)
    copy = copy_model(ka.Seq2Seq(encoder, decoder))
    assert len({id(embedding) for embedding in list_embeddings(copy)}) == embedding_count


def test_clone_model_keeps_a_head_tied_in_a_functional_model():
    embedding = ka.layers.TokenEmbedding(20, 8)
    tokens = keras.Input((None,), dtype="int32")
    clone = keras.models.clone_model(keras.Model(tokens, ka.layers.OutputHead(embedding)(embedding(tokens))))
    assert len(list_embeddings(clone)) == 1


def test_clone_model_accepts_an_embedding_in_two_nested_models():
    embedding = ka.layers.TokenEmbedding(20, 8)
    towers = []
    for _ in range(2):
        tokens = keras.Input((None,), dtype="int32")
        towers.append(keras.Model(tokens, ka.layers.LayerNorm()(embedding(tokens))))
    inputs = [keras.Input((None,), dtype="int32") for _ in towers]
    model = keras.Model(inputs, ka.layers.OutputHead(embedding)(towers[0](inputs[0]) + towers[1](inputs[1])))
    clone = keras.models.clone_model(model)
    for clone_embedding in list_embeddings(clone):
        clone_embedding.set_weights(embedding.get_weights())
    np.testing.assert_allclose(clone([SOURCE, SOURCE + 1]), model([SOURCE, SOURCE + 1]), atol=1e-5)


def test_source_spec_and_metadata_are_saved(tmp_path):
    model = ka.models.build("transformer", 20, SMALL_SIZE)
    source_spec = dataclasses.replace(model.source_spec, split_sentences=True)
    model = model.with_changes(source_spec=source_spec, metadata={"language": "de", "image_side": 3})
    model.with_changes(label_smoothing=0.0).save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.source_spec == ka.models.SourceSpec(ka.models.SourceKind.TOKENS, split_sentences=True)
    assert loaded.metadata == {"language": "de", "image_side": 3}
    assert loaded.metadata.image_side == 3


@functools.cache
def train_sentencepiece_without_bos():
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["a dog runs", "a cat sleeps"]),
        model_writer=model,
        model_type="char",
        vocab_size=20,
        hard_vocab_limit=False,
        pad_id=0,
        eos_id=1,
        unk_id=2,
        bos_id=-1,
        user_defined_symbols=["<go>"],
        minloglevel=2,
    )
    return model.getvalue()


@pytest.mark.parametrize("start_id", [3, 0])
def test_special_ids_supply_a_missing_bos_id(start_id, tmp_path):
    tokenizer = ka.Tokenizer(train_sentencepiece_without_bos())
    special_ids = ka.SpecialIds(pad=0, start=start_id, end=1)
    model = ka.models.build("transformer", tokenizer.vocabulary_size, SMALL_SIZE)
    model = ka.Seq2Seq(model.encoder, model.decoder, tokenizer=tokenizer, special_ids=special_ids)
    model.save(tmp_path / "model.keras")
    for candidate in (model, model.with_changes(), keras.saving.load_model(tmp_path / "model.keras")):
        assert candidate.special_ids == candidate.tokenizer.special_ids == special_ids


@pytest.mark.parametrize(
    ("special_ids", "message"),
    [
        (None, "no BOS piece"),
        (ka.SpecialIds(pad=0, start=99, end=1), "BOS id must be from 0"),
        (ka.SpecialIds(pad=0, start=3, end=2), "must equal the tokenizer's"),
    ],
)
def test_missing_or_conflicting_special_ids_raise(special_ids, message):
    tokenizer = ka.Tokenizer(train_sentencepiece_without_bos())
    model = ka.models.build("transformer", tokenizer.vocabulary_size, SMALL_SIZE)
    with pytest.raises(UserError, match=message):
        ka.Seq2Seq(model.encoder, model.decoder, tokenizer=tokenizer, special_ids=special_ids)


def test_non_finite_padding_from_a_custom_encoder_layer_does_not_change_generation():
    model = ka.models.build("transformer", 20, SMALL_SIZE)
    source = keras.Input((None,), dtype="int32", name="source")
    mask = keras.ops.not_equal(source, 0)
    embedded = model.decoder.embedding(source) / keras.ops.expand_dims(keras.ops.cast(mask, "float32"), -1)
    encoder = keras.Model(source, ka.layers.TransformerEncoderBlock(2, 8)(embedded, x_mask=mask))
    model = model.with_changes(encoder=encoder)
    padded_scores = model.generate(np.array([[4, 5, 2, 0, 0]]), max_length=3)["scores"]
    np.testing.assert_allclose(padded_scores, model.generate(SOURCE, max_length=3)["scores"], atol=1e-5)
