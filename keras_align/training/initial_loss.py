"""The loss of a trained model on new data, which sets the default learning rate of fine-tuning."""

import math

import tensorflow as tf

from keras_align.data import Examples
from keras_align.models import Seq2Seq

# Each batch holds rows of one length, so several small batches are a better sample than a large one.
_BATCH_COUNT = 8
_BATCH_TOKENS = 256


def compute_relative_loss(model: Seq2Seq, examples: Examples) -> float:
    """Returns the cross-entropy per token on a fixed sample of `examples`, divided by a uniform distribution's."""
    token_losses = []
    for rows in examples.batch_rows(_BATCH_TOKENS, 0)[:_BATCH_COUNT]:
        inputs, labels, *_ = examples.batch(rows)
        logits = tf.cast(model(list(inputs), training=False), tf.float32)
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)
        token_losses.append(losses[labels != model.special_ids.pad] / math.log(logits.shape[-1]))
    return float(tf.reduce_mean(tf.concat(token_losses, axis=0)))
