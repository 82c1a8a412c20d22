"""The train step on TensorFlow, which `fit` and the trainer both run."""

import functools
from typing import Any

import tensorflow as tf

from keras_align.models.train_step.loss import (
    Shard,
    ShardLoss,
    compute_loss,
    count_positions,
    create_shard,
    needs_logits,
    update_metrics,
    weight_loss,
)
from keras_align.types import Tensor


def run_train_step(model: Any, data: Any) -> dict[str, Tensor]:
    """Updates `model` from one batch `(inputs, labels[, weights])`, and returns the logs."""
    shard = create_shard(model, data)
    (loss,) = _update_weights(model, [shard], return_logits=needs_logits(model))
    return update_metrics(model, shard, loss)


def update_from_batches(model: Any, batches: list[Any], compile_gradients: bool) -> Tensor:
    """Takes one optimizer step on all `batches` together.

    Args:
        model: A compiled `Seq2Seq`.
        batches: Tuples `(inputs, labels, sample_weight)`, one per shard.
        compile_gradients: Whether XLA compiles the gradient computation only. It cannot compile the all-reduce
            operations around it.

    Returns:
        A vector of the summed loss and the number of unmasked tokens.
    """
    shards = [create_shard(model, batch) for batch in batches]
    losses = _update_weights(model, shards, compile_gradients=compile_gradients)
    return tf.add_n(
        [tf.stack([loss.total, 1.0]) * shard.token_count for shard, loss in zip(shards, losses, strict=True)]
    )


def _update_weights(
    model: Any, shards: list[Shard], compile_gradients: bool = False, return_logits: bool = False
) -> list[ShardLoss]:
    # Shards and replicas have different token counts, so each is weighted by its fraction of the global count.
    replica_context = tf.distribute.get_replica_context()
    shard_counts = [count_positions(model, shard) for shard in shards]
    global_counts = tf.maximum(replica_context.all_reduce("SUM", tf.add_n(shard_counts)), 1.0)
    compute_gradients = functools.partial(_compute_gradients, model, return_logits)
    if compile_gradients:
        compute_gradients = tf.function(compute_gradients, jit_compile=True, autograph=False)
    loss_scales = (model.optimizer.scale_loss(counts / global_counts) for counts in shard_counts)
    shard_gradients, losses = zip(*map(compute_gradients, shards, loss_scales), strict=True)
    gradients = tf.nest.map_structure(lambda *terms: tf.add_n(terms), *shard_gradients)
    if replica_context.num_replicas_in_sync > 1:
        # Keras clips and checks for overflow before it sums over replicas. So replica 0 gets the whole sum, and the
        # others get the sum times zero, which keeps an overflow visible to them.
        is_first_replica = tf.cast(tf.equal(replica_context.replica_id_in_sync_group, 0), tf.float32)
        summed_gradients = replica_context.all_reduce("SUM", list(gradients.values()))
        gradients = {
            index: gradient * tf.cast(is_first_replica, gradient.dtype)
            for index, gradient in zip(gradients, summed_gradients, strict=True)
        }
    model.optimizer.apply_gradients(
        (gradients.get(index), weight) for index, weight in enumerate(model.trainable_weights)
    )
    return list(losses)


def _compute_gradients(
    model: Any, return_logits: bool, shard: Shard, loss_scales: Tensor
) -> tuple[dict[int, Tensor], ShardLoss]:
    """Returns the gradients of `weight_loss(loss, loss_scales)` by weight index, and the shard's loss."""
    with tf.GradientTape() as tape:
        loss = compute_loss(model, shard, training=True, return_logits=return_logits)
        scaled_loss = weight_loss(loss, loss_scales)
    gradients = tape.gradient(scaled_loss, model.trainable_weights)
    # Adam's sparse update is slower than its dense one at these sizes, and clipping needs dense gradients.
    dense_gradients = {
        index: tf.convert_to_tensor(gradient) for index, gradient in enumerate(gradients) if gradient is not None
    }
    return dense_gradients, loss
