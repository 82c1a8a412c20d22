"""Training with Keras's `fit`: the built-in loss, and the corpus that supplies its batches."""

import gzip

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

import keras_align as ka
from keras_align.data import EncodedCorpus, ParallelText
from keras_align.data.dates import date_pairs
from support.conformance import VOCABULARY_SIZE, make_padded_ids

PAIRS = date_pairs(120)
SIZES = {"width": 8, "num_layers": 1, "intermediate_dim": 8, "num_heads": 2, "dropout": 0.0}


@pytest.fixture(scope="module")
def tokenizer():
    return ka.Tokenizer.learn(sentence for pair in PAIRS for sentence in pair)


@pytest.mark.integration
def test_step_matches_keras_smoothed_cross_entropy_over_unmasked_tokens():
    source = make_padded_ids([4, 2, 3], 4)
    labels = make_padded_ids([6, 1, 3], 6, seed=1)
    target = np.where(labels > 0, np.roll(labels, 1, axis=1) + (np.arange(6) == 0), 0) % VOCABULARY_SIZE
    inputs = [source, target]
    model = ka.models.build("transformer", VOCABULARY_SIZE, **SIZES)
    with tf.GradientTape() as tape:
        one_hot = tf.one_hot(labels, VOCABULARY_SIZE)
        losses = keras.losses.categorical_crossentropy(one_hot, model(inputs), from_logits=True, label_smoothing=0.1)
        loss = tf.reduce_mean(tf.boolean_mask(losses, labels > 0))
    gradients = tape.gradient(loss, model.trainable_weights)
    expected_weights = [
        weight.numpy() - tf.convert_to_tensor(gradient)
        for weight, gradient in zip(model.trainable_weights, gradients, strict=True)
    ]

    model.compile(keras.optimizers.SGD(1.0))
    history = model.fit(inputs, labels, validation_data=(inputs, labels), verbose=0).history
    assert history["loss"][0] == pytest.approx(float(loss), abs=1e-5)
    assert "val_loss" in history
    for weight, expected in zip(model.trainable_weights, expected_weights, strict=True):
        np.testing.assert_allclose(weight, expected, atol=1e-5, err_msg=weight.path)


@pytest.mark.parametrize(
    ("policy", "scale", "tolerance"), [("mixed_bfloat16", 1, 0.03), ("mixed_float16", 4, 0.01), ("float32", 300, 1e-3)]
)
def test_loss_keeps_its_gradient_in_half_precision_and_where_it_is_clipped(policy, scale, tolerance):
    rng = np.random.default_rng(0)
    labels = np.arange(12)
    table = rng.standard_normal((50, 8)) / 3
    head = ka.layers.OutputHead(ka.layers.TokenEmbedding(50, 8), dtype=policy)
    head.embedding.table.assign(table)
    features = tf.constant(scale * rng.standard_normal((12, 8)), tf.float32)
    with tf.GradientTape() as tape:
        tape.watch(features)
        losses = head.compute_token_losses(features, labels, 0.0)
    log_probs = tf.nn.log_softmax(features.numpy() @ table.T).numpy()
    np.testing.assert_allclose(losses, np.minimum(-log_probs[labels, labels], -np.log(2e-38)), atol=tolerance)
    expected_gradient = np.exp(log_probs) @ table - table[labels]
    np.testing.assert_allclose(tape.gradient(losses, features), expected_gradient, atol=tolerance)


@pytest.mark.slow
def test_fit_accepts_the_corpus_dataset_metrics_and_a_custom_loss(tokenizer):
    dataset = EncodedCorpus(PAIRS, tokenizer).dataset(256)
    model = ka.models.build("transformer", tokenizer, **SIZES)
    model.compile(keras.optimizers.Adam(0.03), weighted_metrics=["sparse_categorical_accuracy"])
    history = model.fit(dataset, epochs=6, shuffle=False, verbose=0).history
    assert history["loss"][-1] < history["loss"][0] - 1
    assert history["sparse_categorical_accuracy"][-1] > 0.15
    model.compile(loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    assert model.evaluate(dataset, verbose=0, return_dict=True)["loss"] < history["loss"][0]


@given(batch_tokens=st.integers(1, 400), seed=st.integers(0, 9))
def test_epoch_contains_each_pair_once_within_the_token_limit(tokenizer, batch_tokens, seed):
    corpus = EncodedCorpus(PAIRS, tokenizer)
    decoded_pairs = []
    for rows in corpus.batch_rows(batch_tokens, seed):
        (source, target), labels = corpus.batch(rows)
        assert len(rows) == 1 or max(source.size, labels.size) <= batch_tokens
        assert (target[:, 0] == 1).all()
        assert (target[:, 1:] == np.where(labels == 2, 0, labels)[:, :-1]).all()
        decoded_pairs += zip(
            map(tokenizer.decode, source.tolist()), map(tokenizer.decode, labels.tolist()), strict=True
        )
    assert sorted(decoded_pairs) == sorted(PAIRS)


def test_blank_and_overlong_pairs_are_listed(tokenizer):
    corpus = EncodedCorpus([PAIRS[0], (" ", "x"), ("x " * 2000, "x"), PAIRS[1]], tokenizer)
    assert len(corpus) == 2
    assert corpus.blank_lines == [2]
    assert corpus.long_lines == [3]


def test_unseen_characters_round_trip_and_line_breaks_become_spaces(tokenizer):
    assert tokenizer.decode(tokenizer.encode(["東京 🙂 Cafe\u0301"])[0]) == "東京 🙂 Caf\u00e9"
    newline_id = tokenizer.target.processor.piece_to_id("<0x0A>")
    assert tokenizer.decode([*tokenizer.encode(["May"])[0][:-1], newline_id]) == "May "


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbfa b\r\nc\r\n",
        b"a b\nc",
        b"a b\rc\r",
        b"a b\nc\n\n\n",
        "a\u2028b\nc\n".encode(),
        b"a\tb\nc\n",
        b"a\rb\nc\n",
    ],
)
def test_files_stay_parallel_with_any_line_endings(tmp_path, tokenizer, content):
    (tmp_path / "é source.GZ").write_bytes(gzip.compress(content))
    (tmp_path / "target").write_text("x\ny\n")
    sources, targets = zip(*ParallelText(tmp_path / "é source.GZ", tmp_path / "target"), strict=True)
    assert tokenizer.encode(sources) == tokenizer.encode(["a b", "c"])
    assert targets == ("x", "y")


def test_corpus_on_disk_gives_the_same_batches(tokenizer, monkeypatch):
    rows = np.array([119, 0, 57])
    expected_batch = EncodedCorpus(PAIRS, tokenizer).batch(rows)
    monkeypatch.setattr("keras_align.data.text.corpus._BYTES_IN_MEMORY", 100)
    np.testing.assert_equal(EncodedCorpus(PAIRS, tokenizer).batch(rows), expected_batch)
