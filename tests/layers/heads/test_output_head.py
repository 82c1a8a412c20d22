"""The loss of `OutputHead`, which has a custom gradient, against the plain cross-entropy formula."""

import numpy as np
import pytest
import tensorflow as tf

from keras_align import layers as L
from support.formulas import draw_normal

FEATURES = draw_normal(2, 3, 4)
LABELS = np.array([[1, 6, 0], [3, 3, 5]], "int32")
LABEL_SMOOTHING = 0.1


@pytest.mark.parametrize("use_graph", [False, True], ids=["eager", "dynamic_shape_graph"])
def test_loss_and_first_and_second_derivatives_match_reference(use_graph):
    head = L.OutputHead(L.TokenEmbedding(7, 4))
    table = head.embedding.table.value

    def compute_reference_losses(features, labels, label_smoothing):
        targets = (1 - label_smoothing) * tf.one_hot(labels, 7) + label_smoothing / 7
        logits = tf.einsum("btd,vd->btv", features, table)
        return tf.reduce_logsumexp(logits, axis=-1) - tf.reduce_sum(targets * logits, axis=-1)

    def compute_derivatives(compute_losses):
        def run(features, labels):
            with tf.GradientTape() as outer_tape:
                outer_tape.watch(features)
                with tf.GradientTape() as inner_tape:
                    inner_tape.watch(features)
                    losses = compute_losses(features, labels, LABEL_SMOOTHING)
                gradient = inner_tape.gradient(losses, features)
                gradient_penalty = tf.reduce_sum(gradient**2)
            second_derivatives = outer_tape.gradient(gradient_penalty, [features, table])
            return [losses, gradient, *map(tf.convert_to_tensor, second_derivatives)]

        if use_graph:
            input_signature = [tf.TensorSpec((None, None, 4)), tf.TensorSpec((None, None), tf.int32)]
            run = tf.function(run, input_signature=input_signature, autograph=False)
        return run(tf.constant(FEATURES), tf.constant(LABELS))

    actual_values = compute_derivatives(head.compute_token_losses)
    for actual, expected in zip(actual_values, compute_derivatives(compute_reference_losses), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_negative_label_gives_nan_instead_of_indexing_from_the_end():
    losses = L.OutputHead(L.TokenEmbedding(7, 4)).compute_token_losses(FEATURES[0], np.array([1, -1, 0]), 0.0)
    assert np.isnan(losses).tolist() == [False, True, False]


def test_shortlist_tokens_outside_the_vocabulary_raise():
    embedding = L.TokenEmbedding(7, 4)
    with pytest.raises(ValueError, match=r"max\(common\)=7"):
        L.ShortlistHead(embedding, common=[2, 7], source_size=2, per_token=1)
    with pytest.raises(ValueError, match=r"max\(translations\)=7"):
        L.ShortlistHead(embedding, common=[2], source_size=2, per_token=1).fill([[-1], [7]])
