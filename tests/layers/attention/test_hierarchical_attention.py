"""The word-then-sentence model of Yang et al. (2016), with `AttentionPooling` under `TimeDistributed`."""

import functools

import keras
import numpy as np
import pytest

import keras_align as ka
from support.formulas import apply_attention_pooling, apply_dense, randomize_weights, sigmoid
from support.runtimes import FORMATS, run_export

pytestmark = [
    pytest.mark.integration,
    # Keras 3.16's wrappers and recurrent layers apply their mask, but warn that their output has none.
    pytest.mark.filterwarnings("ignore:.*type (TimeDistributed|Bidirectional|GRU).*was passed an input with a mask"),
]

WRAPPED_OBJECTS = ["layers", "sentence_model"]
DOCUMENTS = np.array(
    [
        [[1, 2, 3, 4], [5, 6, 0, 0], [7, 0, 0, 0]],
        [[8, 1, 0, 0], [0, 0, 0, 0], [2, 2, 5, 0]],
        [[3, 0, 0, 0], [0, 0, 0, 0], [0, 0, 0, 0]],
        [[0, 0, 0, 0], [0, 0, 0, 0], [0, 0, 0, 0]],
    ],
    "int32",
)


class HierarchicalClassifier:
    def __init__(self, create_encoder):
        self.embedding = keras.layers.Embedding(9, 5, mask_zero=True)
        self.word_encoder = create_encoder()
        self.word_pooling = ka.layers.AttentionPooling()
        self.sentence_encoder = create_encoder()
        self.sentence_pooling = ka.layers.AttentionPooling(3, num_heads=2)
        self.classifier = keras.layers.Dense(2)

    def build_model(self, wrapped_object, sentence_count=3):
        ids = keras.Input((sentence_count, None), dtype="int32", name="ids")
        word_mask = keras.ops.not_equal(ids, 0)
        sentence_mask = keras.ops.any(word_mask, axis=-1)
        if wrapped_object == "layers":
            words = keras.layers.TimeDistributed(self.word_encoder)(self.embedding(ids))
            sentences = keras.layers.TimeDistributed(self.word_pooling)(words, mask=word_mask)
        else:
            word_ids = keras.Input((None,), dtype="int32")
            words = self.word_encoder(self.embedding(word_ids))
            sentence_model = keras.Model(word_ids, self.word_pooling(words, x_mask=keras.ops.not_equal(word_ids, 0)))
            sentences = keras.layers.TimeDistributed(sentence_model)(ids)
        document = self.sentence_pooling(self.sentence_encoder(sentences, mask=sentence_mask), x_mask=sentence_mask)
        return keras.Model(ids, {"logits": self.classifier(document)})

    def compute_expected_logits(self, document):
        """Classifies one document in NumPy, after removing all of its padding."""
        sentences = []
        for ids in filter(np.any, document):
            words = apply_bidirectional_gru(self.word_encoder, self.embedding.embeddings.numpy()[ids[ids > 0]])
            sentences.append(apply_attention_pooling(self.word_pooling, words)[0])
        if not sentences:
            return self.classifier.bias.numpy()
        states = apply_bidirectional_gru(self.sentence_encoder, np.array(sentences))
        return apply_dense(self.classifier, apply_attention_pooling(self.sentence_pooling, states)[0])


def create_keras_encoder():
    return keras.layers.Bidirectional(keras.layers.GRU(2, return_sequences=True))


def apply_gru(x, kernel, recurrent_kernel, bias):
    states = [np.zeros(len(recurrent_kernel))]
    for features in x:
        input_update, input_reset, input_candidate = np.split(features @ kernel + bias[0], 3)
        state_update, state_reset, state_candidate = np.split(states[-1] @ recurrent_kernel + bias[1], 3)
        update_gate = sigmoid(input_update + state_update)
        candidate = np.tanh(input_candidate + sigmoid(input_reset + state_reset) * state_candidate)
        states.append(update_gate * states[-1] + (1 - update_gate) * candidate)
    return np.array(states[1:])


def apply_bidirectional_gru(encoder, x):
    weights = encoder.get_weights()
    return np.concatenate([apply_gru(x, *weights[:3]), apply_gru(x[::-1], *weights[3:])[::-1]], axis=1)


def build_random_classifier(create_encoder, wrapped_object):
    """Returns the classifier, its model, and the expected logits of `DOCUMENTS`."""
    classifier = HierarchicalClassifier(create_encoder)
    model = classifier.build_model(wrapped_object)
    randomize_weights(model)
    return classifier, model, [classifier.compute_expected_logits(document) for document in DOCUMENTS]


@pytest.mark.parametrize("wrapped_object", WRAPPED_OBJECTS)
def test_logits_equal_numpy_at_any_padding(wrapped_object):
    classifier, model, expected = build_random_classifier(create_keras_encoder, wrapped_object)
    np.testing.assert_allclose(model(DOCUMENTS)["logits"], expected, atol=1e-5)
    padded_documents = np.pad(DOCUMENTS, [(0, 0), (1, 0), (1, 2)])
    longer_model = classifier.build_model(wrapped_object, sentence_count=4)
    np.testing.assert_allclose(longer_model(padded_documents)["logits"], expected, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("wrapped_object", WRAPPED_OBJECTS)
def test_model_reloads_exports_and_trains(wrapped_object, tmp_path):
    create_encoder = functools.partial(ka.layers.RecurrentEncoder, 2, "gru", bidirectional=True)
    _, model, expected = build_random_classifier(create_encoder, wrapped_object)
    model.save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    ka.export(model, tmp_path)
    for format_name in FORMATS:
        logits = run_export(tmp_path, format_name, {"ids": DOCUMENTS})["logits"]
        np.testing.assert_allclose(logits, expected, atol=1e-5, err_msg=format_name)

    initial_weights = model.get_weights()
    model.compile("sgd", "mse", run_eagerly=True)
    model.train_on_batch(DOCUMENTS, {"logits": np.ones((len(DOCUMENTS), 2))})
    for initial, trained in zip(initial_weights, model.get_weights(), strict=True):
        assert np.isfinite(trained).all()
        assert not np.array_equal(trained, initial)
