"""The stateless train and test steps on JAX. Under `keras.distribution` they see the global batch."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import keras

from keras_align.models.train_step.loss import compute_loss, create_shard, evaluate_batch, needs_logits, update_metrics
from keras_align.types import Tensor

# The values of each group of variables, in the order of Keras's JAX trainer.
State = tuple[list[Tensor], ...]


def run_train_step(model: Any, state: State, data: Any) -> tuple[dict[str, Tensor], State]:
    """Returns the logs and the state after an update from one batch `(inputs, labels[, weights])`."""
    groups = (
        model.trainable_variables,
        model.non_trainable_variables,
        model.optimizer.variables,
        model.metrics_variables,
    )
    shard = create_shard(model, data)

    def compute_scaled_loss(trainable_values: list[Tensor]) -> tuple[Tensor, Any]:
        with _create_scope(groups, (trainable_values, *state[1:])) as scope:
            loss = compute_loss(model, shard, training=True, return_logits=needs_logits(model))
            # The logits would lose their Keras mask as an output of `jax.grad`, so the metrics are updated here.
            logs = update_metrics(model, shard, loss)
            scaled_loss = model.optimizer.scale_loss(loss.total)
        return scaled_loss, (logs, _read_state(scope, groups[1:]))

    gradients, (logs, other_state) = jax.grad(compute_scaled_loss, has_aux=True)(state[0])
    non_trainable_values, optimizer_values, metrics_values = other_state
    trainable_values, optimizer_values = model.optimizer.stateless_apply(optimizer_values, gradients, state[0])
    return logs, (trainable_values, non_trainable_values, optimizer_values, metrics_values)


def run_test_step(model: Any, state: State, data: Any) -> tuple[dict[str, Tensor], State]:
    """Returns the logs and the state after the evaluation of one batch `(inputs, labels[, weights])`."""
    groups = (model.trainable_variables, model.non_trainable_variables, model.metrics_variables)
    with _create_scope(groups, state) as scope:
        logs = evaluate_batch(model, data)
    return logs, _read_state(scope, groups)


def _create_scope(groups: Sequence[list[keras.Variable]], state: State) -> keras.StatelessScope:
    mapping = zip(itertools.chain(*groups), itertools.chain(*state), strict=True)
    return keras.StatelessScope(list(mapping), collect_losses=True)


def _read_state(scope: keras.StatelessScope, groups: Sequence[list[keras.Variable]]) -> State:
    return tuple([scope.get_current_value(variable) for variable in group] for group in groups)
