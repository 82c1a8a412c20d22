"""A task that traces in a second and is not a translator: label each one-hot vector of a row with its index."""

import dataclasses
import os
import signal

import keras
import numpy as np

import keras_align as ka
from keras_align.data.examples import batch_indices_by_length, shift_labels_right
from keras_align.training import Task, TrainingOptions, train

TOY_OPTIONS = TrainingOptions(epochs=3, batch_tokens=24, learning_rate=0.05)
TOY_STEP_COUNT = 12


@keras.saving.register_keras_serializable("tests")
class ToyDecoder(ka.layers.Decoder):
    def __init__(self, embedding, dropout, **kwargs):
        super().__init__(embedding, **kwargs)
        self.dropout = dropout
        self.dropout_layer = keras.layers.Dropout(dropout)

    def call(self, tokens, memory, memory_mask=None, training=None):
        return self.dropout_layer(self.embedding(tokens) + memory, training=training)


class ToyExamples:
    """Records the rows of each batch in `requested_rows`, then calls `on_batch` with the number of batches so far."""

    def __init__(self, on_batch):
        self.on_batch = on_batch
        self.requested_rows = []
        self.lengths = np.array([1, 6, 2, 5, 1, 3, 4, 1, 2, 9, 13, 3])
        self.labels = np.random.default_rng(0).integers(3, 7, (12, 13)) * (np.arange(13) < self.lengths[:, None])

    def __len__(self):
        return len(self.lengths)

    def digest(self):
        return "toy"

    def batch_rows(self, batch_tokens, seed):
        return batch_indices_by_length(self.lengths, batch_tokens, seed)

    def batch(self, rows):
        self.requested_rows.append(rows.tolist())
        self.on_batch(len(self.requested_rows))
        labels = self.labels[rows, : self.lengths[rows].max()]
        return (np.eye(7)[labels], shift_labels_right(labels, ka.SpecialIds())), labels, 1 + rows / 10


def make_toy_task(dropout=0.2, on_batch=lambda batch_count: None, validator=lambda model: None):
    def build_model():
        vectors = keras.Input((None, 7), name="vectors")
        encoder = keras.Model(vectors, keras.layers.Dense(8)(vectors))
        return ka.Seq2Seq(encoder, ToyDecoder(ka.layers.TokenEmbedding(7, 8), dropout))

    examples = ToyExamples(on_batch)
    return Task({"dropout": dropout}, build_model, lambda model: examples, validator, "Score")


def get_requested_rows(task):
    return task.examples(None).requested_rows


def train_toy(run_directory, task=None, resume=False, verbose=False, **options):
    return train(task or make_toy_task(), run_directory, dataclasses.replace(TOY_OPTIONS, **options), resume, verbose)


def call_at_batch(batch_number, function):
    """Returns an `on_batch` callback that calls `function` before the batch with this 1-based number."""
    return lambda batch_count: function() if batch_count == batch_number else None


def send_signal_at_batch(batch_number, signal_number=signal.SIGINT):
    """Returns an `on_batch` callback that signals this process before the batch with this 1-based number."""
    return call_at_batch(batch_number, lambda: os.kill(os.getpid(), signal_number))


def assert_same_weights(model, expected_model, atol=1e-6):
    for weight, expected in zip(model.weights, expected_model.weights, strict=True):
        np.testing.assert_allclose(weight.numpy(), expected.numpy(), rtol=0, atol=atol, err_msg=weight.path)
