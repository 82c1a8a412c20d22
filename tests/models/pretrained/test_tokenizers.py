"""Checkpoints' tokenizers against a recording of transformers; record_tokenizers.py writes it."""

import gzip
import json
import os
import re
from pathlib import Path

import pytest
import tensorflow as tf

import keras_align as ka
from keras_align.exporting.saved_model.graph_tokenizer import GraphTokenizer
from keras_align.runtime.tokenizer import LINE_BREAKS
from support.tokenizer_checkpoints import (
    CHECKPOINT_WRITERS,
    build_model,
    load_checkpoint_tokenizer,
    write_checkpoint,
    write_json,
)

RECORDING_PATH = Path(os.environ.get("TOKENIZER_RECORDING", Path(__file__).with_name("tokenizers.json.gz")))
RECORDING = json.loads(gzip.decompress(RECORDING_PATH.read_bytes()))
SENTENCES = RECORDING["sentences"]


@pytest.fixture(scope="module", params=RECORDING["checkpoints"])
def recorded_tokenizer(request, tmp_path_factory):
    name = request.param
    directory = write_checkpoint(name, tmp_path_factory.mktemp("ids")) if name in CHECKPOINT_WRITERS else Path(name)
    return load_checkpoint_tokenizer(directory), RECORDING["checkpoints"][name]


def assert_texts_match(texts, recorded_texts):
    """Output is one line, and a truncated UTF-8 sequence gives one U+FFFD where SentencePiece gives one per byte."""
    expected = [re.sub("\ufffd+", "\ufffd", re.sub(LINE_BREAKS, " ", text)) for text in recorded_texts]
    assert [re.sub("\ufffd+", "\ufffd", text) for text in texts] == expected


def update_json(path, **changes):
    write_json(path, json.loads(path.read_bytes()) | changes)


def test_ids_and_text_equal_transformers(recorded_tokenizer):
    tokenizer, expected = recorded_tokenizer
    assert tokenizer.encode(SENTENCES) == expected["source_ids"]
    assert [tokenizer.encode([sentence])[0] for sentence in SENTENCES] == expected["source_ids"]
    assert tokenizer.encode_target(SENTENCES) == expected["target_ids"]
    assert_texts_match(map(tokenizer.decode, expected["target_ids"] + expected["random_ids"]), expected["texts"])


@pytest.mark.integration
def test_saved_graph_equals_transformers(recorded_tokenizer, tmp_path):
    tokenizer, expected = recorded_tokenizer
    module = tf.Module()
    module.tokenizer = GraphTokenizer(tokenizer)
    module.encode = tf.function(module.tokenizer.encode, [tf.TensorSpec([None], tf.string)], autograph=False)
    decode_specs = [tf.TensorSpec([None, None], tf.int32), tf.TensorSpec([None], tf.int32)]
    module.decode = tf.function(module.tokenizer.decode, decode_specs, autograph=False)
    tf.saved_model.save(module, str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))
    assert loaded.encode(tf.constant(SENTENCES)).to_list() == expected["source_ids"]
    assert loaded.encode(tf.constant([], tf.string)).to_list() == []
    rows = expected["target_ids"] + expected["random_ids"]
    texts = [text.decode() for text in loaded.decode(tokenizer.pad(rows), list(map(len, rows))).numpy()]
    assert_texts_match(texts, expected["texts"])
    assert texts == list(map(tokenizer.decode, rows))


def test_special_ids_and_sizes_come_from_the_config(tmp_path):
    t5 = load_checkpoint_tokenizer(write_checkpoint("t5", tmp_path))
    assert (t5.special_ids, t5.vocabulary_size) == (ka.SpecialIds(pad=0, start=0, end=1), 224)
    assert t5.pieces([0, 223]) == ["<pad>", "<id_223>"]
    directory = write_checkpoint("marian_separate", tmp_path)
    marian = load_checkpoint_tokenizer(directory)
    sizes = [len(json.loads((directory / name).read_bytes())) for name in ("vocab.json", "target_vocab.json")]
    assert [marian.source_vocabulary_size, marian.vocabulary_size] == sizes
    assert marian.special_ids == ka.SpecialIds(pad=2, start=2, end=0)
    assert marian.pad([[5], [5, 6]]).tolist() == [[5, 2], [5, 6]]


@pytest.mark.parametrize(
    ("name", "prefix", "typed_prefix"),
    [("t5", "translate: ", "translate: "), ("t5", "translate:", "translate: "), ("marian", ">>fra<<", ">>fra<< ")],
)
def test_source_prefix_equals_typing_it(name, prefix, typed_prefix, tmp_path):
    directory = write_checkpoint(name, tmp_path)
    plain = load_checkpoint_tokenizer(directory)
    prefixed = ka.Tokenizer(load_checkpoint_tokenizer(directory, prefix).model)
    assert prefixed.encode(SENTENCES) == plain.encode(typed_prefix + sentence for sentence in SENTENCES)
    assert prefixed.encode_target(SENTENCES) == plain.encode_target(SENTENCES)
    assert prefixed.decode_source(prefixed.encode(["a dog"])[0]) == "a dog"
    assert list(map(prefixed.is_blank, prefixed.encode([" ", "a"]))) == [True, False]
    assert prefixed.with_source_prefix("").model == plain.model
    assert prefixed.file_name != plain.file_name


def test_invalid_source_prefix_raises(tmp_path):
    with pytest.raises(ka.UserError, match=r"language codes \(>>deu<< >>fra<<\).*>>spa<<"):
        load_checkpoint_tokenizer(write_checkpoint("marian", tmp_path), ">>spa<<")
    with pytest.raises(ka.UserError, match="Only a checkpoint's tokenizer"):
        ka.Tokenizer.learn(["a dog"]).with_source_prefix("summarize: ")


def test_legacy_added_tokens_file_is_read(tmp_path):
    directory = write_checkpoint("t5", tmp_path)
    (directory / "added_tokens.json").write_text('\ufeff{\r\n"<hl>": 220\r\n}', "utf-8")
    tokenizer = load_checkpoint_tokenizer(directory)
    assert tokenizer.encode(["<hl>"]) == [[220, 1]]
    assert tokenizer.decode([220]) == "<hl>"


def test_tokenizer_json_overrides_a_stale_sentencepiece_model(tmp_path):
    directory = write_checkpoint("fine_tuned_t5", tmp_path)
    expected_ids = load_checkpoint_tokenizer(directory).encode(SENTENCES)
    (write_checkpoint("marian", tmp_path) / "target.spm").rename(directory / "spiece.model")
    assert load_checkpoint_tokenizer(directory).encode(SENTENCES) == expected_ids


@pytest.mark.parametrize(
    ("name", "file_name", "change", "message"),
    [
        ("t5", "spiece.model", None, "must hold spiece.model or tokenizer.json"),
        ("t5", "spiece.model", b"version https://git-lfs.github.com/spec/v1", "spiece.model does not hold a valid"),
        ("t5", "spiece.model", b"", "spiece.model does not hold a valid"),
        ("t5", "config.json", {"vocab_size": 100}, "embedding has 100 rows"),
        ("t5", "config.json", {"eos_token_id": 2}, "`eos_token_id` must be the id of '</s>'"),
        ("t5", "config.json", {"decoder_start_token_id": 224}, "`decoder_start_token_id` must be .* to 223"),
        ("t5", "config.json", {"model_type": "bart"}, "bart"),
        ("t5", "tokenizer_config.json", b"{", "tokenizer_config.json is not valid JSON"),
        ("t5", "tokenizer_config.json", {"sp_model_kwargs": {"enable_sampling": True}}, "sp_model_kwargs"),
        ("t5", "tokenizer_config.json", {"tokenizer_class": "ByT5Tokenizer"}, "ByT5Tokenizer"),
        ("fine_tuned_t5", "tokenizer.json", {"model": {"type": "BPE"}}, "model.type=BPE"),
        ("fine_tuned_t5", "tokenizer.json", {"normalizer": {"type": "Lowercase"}}, "type=Lowercase"),
        ("fine_tuned_t5", "tokenizer.json", {"added_tokens": [{}]}, "unexpected structure"),
        ("marian", "vocab.json", None, "vocab.json is missing"),
        ("marian_separate", "target_vocab.json", {"<pad>": 7}, r"`pad_token_id` must be .* \[2, 7\]"),
    ],
)
def test_invalid_checkpoint_raises(name, file_name, change, message, tmp_path):
    path = write_checkpoint(name, tmp_path) / file_name
    if change is None:
        path.unlink()
    elif isinstance(change, bytes):
        path.write_bytes(change)
    else:
        update_json(path, **change)
    with pytest.raises(ka.UserError, match=message):
        load_checkpoint_tokenizer(path.parent)


def test_shared_vocabulary_without_the_source_pieces_raises(tmp_path):
    directory = write_checkpoint("marian", tmp_path)
    source_model = build_model(["<unk>", "<s>", "</s>"], [f"▁word{index}" for index in range(100)])
    (directory / "source.spm").write_bytes(source_model.SerializeToString())
    with pytest.raises(ka.UserError, match="only 4.% of those of source.spm.*separate_vocabs"):
        load_checkpoint_tokenizer(directory)
