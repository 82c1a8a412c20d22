"""The train step on torch."""

from typing import Any

import torch

from keras_align.models.train_step.loss import (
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
    loss = compute_loss(model, shard, training=True, return_logits=needs_logits(model))
    # `DistributedDataParallel` averages only the gradients of the model's `call`, and would ignore token counts.
    ddp_model = getattr(model, "ddp_model", None)
    shard_loss = loss.total
    if ddp_model is not None:
        counts = count_positions(model, shard)
        (global_counts,) = _sum_over_processes([counts], ddp_model.process_group)
        shard_loss = weight_loss(loss, counts / global_counts.clamp(min=1))
    weights = model.trainable_weights
    scaled_loss = model.optimizer.scale_loss(shard_loss)
    gradients = list(torch.autograd.grad(scaled_loss, [weight.value for weight in weights], allow_unused=True))
    with torch.no_grad():
        if ddp_model is not None:
            gradients = _sum_over_processes(gradients, ddp_model.process_group)
        model.optimizer.apply(gradients, weights)
        return update_metrics(model, shard, loss)


def _sum_over_processes(tensors: Any, group: Any) -> list[Any]:
    """Sums each of `tensors` that is not `None` over the process `group`."""
    sums = [None if x is None else x.clone(memory_format=torch.contiguous_format) for x in tensors]
    for request in [torch.distributed.all_reduce(x, group=group, async_op=True) for x in sums if x is not None]:
        request.wait()
    return sums
