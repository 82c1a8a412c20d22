"""The built-in loss and the metrics of one batch, on any backend."""

from typing import Any, NamedTuple

import keras
from keras import ops

from keras_align.types import Tensor


class Shard(NamedTuple):
    """The rows of a batch whose gradient is computed together."""

    inputs: Any
    labels: Tensor  # (B, T)
    token_weights: Tensor  # (B, T), zero at padding
    token_count: Tensor  # of unmasked labels


class ShardLoss(NamedTuple):
    total: Tensor  # per unmasked token, including the regularization losses
    encoder_regularization: Tensor  # the encoder's part of `total`
    logits: Tensor | None


class _MaskedCopy(keras.Layer):
    """Maps `[x, mask]` to a copy of `x` with that Keras mask, which no public function can set."""

    def call(self, inputs: list[Tensor]) -> Tensor:
        return ops.copy(inputs[0])

    def compute_mask(self, inputs: list[Tensor], previous_mask: Any = None) -> Tensor:
        return inputs[1]


def create_shard(model: Any, data: Any) -> Shard:
    """Returns the shard of the batch `(inputs, labels[, weights])`. The weights are per sentence or per token."""
    inputs, labels, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
    labels = ops.cast(labels, "int32")
    label_mask = ops.cast(labels != model.special_ids.pad, "float32")
    token_weights = label_mask
    if sample_weight is not None:
        token_weights = label_mask * ops.reshape(ops.cast(sample_weight, "float32"), (ops.shape(labels)[0], -1))
    return Shard(inputs, labels, token_weights, ops.sum(label_mask))


def compute_loss(model: Any, shard: Shard, training: bool, return_logits: bool) -> ShardLoss:
    """Computes the label-smoothed cross-entropy per unmasked token, plus the losses of the layers and weights."""
    features = model.features(shard.inputs, training=training)
    token_losses = model.head.compute_token_losses(features, shard.labels, model.label_smoothing)
    mean_loss = ops.sum(token_losses * shard.token_weights) / ops.maximum(shard.token_count, 1.0)
    total = mean_loss + _sum_regularization_losses(model)
    encoder_regularization = _sum_regularization_losses(model.encoder)
    return ShardLoss(total, encoder_regularization, model.head(features) if return_logits else None)


def needs_logits(model: Any) -> bool:
    """Returns whether `model` has a metric other than the loss, which needs no logits."""
    return len(model.metrics) > 1


def update_metrics(model: Any, shard: Shard, loss: ShardLoss) -> dict[str, Tensor]:
    """Updates the metrics of `model` with one shard, and returns the logs."""
    loss_tracker = next(metric for metric in model.metrics if metric.name == "loss")
    loss_tracker.update_state(loss.total, sample_weight=shard.token_count)
    if loss.logits is None:
        return dict(model.get_metrics_result())
    logits = loss.logits
    if model.decoder.starts_with_padding:
        # The decoder's mask includes position 0 of a row that only pads the batch.
        logits = _MaskedCopy(autocast=False, name="masked_logits")([logits, shard.labels != model.special_ids.pad])
    return dict(model.compute_metrics(shard.inputs, shard.labels, logits, shard.token_weights))


def evaluate_batch(model: Any, data: Any) -> dict[str, Tensor]:
    """Updates the metrics of `model` with the batch `(inputs, labels[, weights])`, and returns the logs."""
    shard = create_shard(model, data)
    return update_metrics(model, shard, compute_loss(model, shard, training=False, return_logits=needs_logits(model)))


def count_positions(model: Any, shard: Shard) -> Tensor:
    """Returns the two counts that the loss is a mean over: target tokens, and unmasked source tokens or else rows."""
    is_counted = ops.any(shard.labels != model.special_ids.pad, axis=1, keepdims=True)
    source = ops.convert_to_tensor(shard.inputs[model.inputs[0].name if isinstance(shard.inputs, dict) else 0])
    # This is also true of an encoder that has further inputs.
    if keras.backend.is_int_dtype(source.dtype) and len(source.shape) == 2:
        is_counted = ops.logical_and(is_counted, source != model.special_ids.pad)
    return ops.stack([shard.token_count, ops.sum(ops.cast(is_counted, "float32"))])


def weight_loss(loss: ShardLoss, fractions: Tensor) -> Tensor:
    """Returns a shard's part of the loss of a whole batch, given its `fractions` of that batch's `count_positions`."""
    return loss.total * fractions[0] + loss.encoder_regularization * (fractions[1] - fractions[0])


def _sum_regularization_losses(layer: keras.Layer) -> Tensor:
    return sum((ops.cast(ops.sum(loss), "float32") for loss in layer.losses), start=ops.zeros((), "float32"))
