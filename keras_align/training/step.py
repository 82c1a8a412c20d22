"""One distributed training step: sharding a batch, padding it to static shapes, precision and dropout seeds."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_align.backend.static_shapes import round_up_to_static_size
from keras_align.data import Examples
from keras_align.models import Seq2Seq
from keras_align.models.precision import override_dtype_policy
from keras_align.models.train_step.tensorflow_step import update_from_batches
from keras_align.models.traversal import list_layers
from keras_align.runtime.batching import pad_to_shape
from keras_align.training.adam import FusedAdam
from keras_align.training.cpu_threads import get_cpu_shard_count
from keras_align.training.options import TrainingOptions
from keras_align.training.workers import WorkerGroup
from keras_align.types import Nest, Tensor


def compile_for_training(model: Seq2Seq, precision: str = "float32") -> None:
    """Compiles `model` with a built Adam optimizer, which scales the loss if `precision` is "mixed_float16"."""
    optimizer = FusedAdam(0.0, beta_1=0.9, beta_2=0.98, epsilon=1e-9, global_clipnorm=1.0)
    model.compile(keras.optimizers.LossScaleOptimizer(optimizer) if precision == "mixed_float16" else optimizer)
    model.optimizer.build(model.trainable_weights)


class DistributedStep:
    """Updates a model from one batch. Every worker calls it with the same rows, and reads only its own shards.

    Args:
        model: A compiled model whose variables were created under `workers.strategy`.
        examples: The training data.
        options: Supplies `seed`, `precision` and `jit_compile`.
        workers: The processes and replicas that train together.
    """

    def __init__(self, model: Seq2Seq, examples: Examples, options: TrainingOptions, workers: WorkerGroup) -> None:
        self.model = model
        self.examples = examples
        self.options = options
        self.workers = workers

        input_specs = tuple(tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in model.inputs)
        self._batch_spec = (input_specs, tf.TensorSpec((None, None), tf.int32), tf.TensorSpec((None,), tf.float32))
        attributes = (value for layer in list_layers(model) for value in vars(layer).values())
        self._seed_states = [value.state for value in attributes if isinstance(value, keras.random.SeedGenerator)]

        is_replicated = workers.replica_count > 1
        self._has_static_shapes = options.jit_compile
        self._shards_per_replica = 1 if self._has_static_shapes or is_replicated else get_cpu_shard_count()
        local_shard_count = len(workers.local_replica_ids) * self._shards_per_replica
        signature = [tf.TensorSpec((2,), tf.int64), [self._batch_spec] * local_shard_count]
        # Static shapes get one trace each. Separate processes must trace at the same time, so they trace only once.
        is_traced_per_shape = self._has_static_shapes and workers.is_single_process
        self._traced_step = tf.function(
            self._run_on_all_replicas,
            None if is_traced_per_shape else signature,
            autograph=False,
            jit_compile=(options.jit_compile and not is_replicated) or None,
        )

    def __call__(self, rows: np.ndarray, step_index: int) -> tuple[float, int]:
        """Takes one step.

        Args:
            rows: The indices of the batch's examples.
            step_index: The number of earlier steps in the run, which seeds dropout.

        Returns:
            The loss per target token and the number of target tokens, over all replicas.
        """
        shards = tf.nest.map_structure(tf.constant, self._load_local_shards(rows))
        seed = np.random.default_rng((self.options.seed, step_index)).integers(2**62, size=2)
        loss_sum, token_count = self._traced_step(tf.constant(seed), shards).numpy()
        return float(loss_sum / max(token_count, 1)), int(token_count)

    def _load_local_shards(self, rows: np.ndarray) -> list[Nest]:
        """Returns `(inputs, labels, weights)` for each local replica, or for each CPU shard of a single replica."""
        has_cpu_shards = self._shards_per_replica > 1
        shard_indices = range(self._shards_per_replica) if has_cpu_shards else self.workers.local_replica_ids
        shards = [self._load_shard(rows, shard_index) for shard_index in shard_indices]
        if not self._has_static_shapes:
            return shards
        pad_id = self.model.special_ids.pad
        source_padding = pad_id if self.model.source_spec.is_text else 0
        padding_values = (*[source_padding] * len(self.model.encoder.inputs), pad_id, pad_id, 0)
        arrays_by_field = zip(*map(tf.nest.flatten, shards), strict=True)
        padded_by_field = map(_pad_to_common_shape, arrays_by_field, tf.nest.flatten(self._batch_spec), padding_values)
        return [tf.nest.pack_sequence_as(self._batch_spec, arrays) for arrays in zip(*padded_by_field, strict=True)]

    def _load_shard(self, rows: np.ndarray, shard_index: int) -> Nest:
        shard_rows = rows[shard_index :: self.workers.replica_count * self._shards_per_replica]
        is_empty = len(shard_rows) == 0
        inputs, labels, *optional_weights = self.examples.batch(rows[:1] if is_empty else shard_rows)
        if is_empty:  # it must still join the collective operations, so it gets one row whose labels are all padding
            if self.model.source_spec.is_text:  # a batch with so few rows has long ones; a copy would double the memory
                inputs = tuple(array[:, :1] for array in inputs)
                labels = labels[:, :1]
            labels = np.full_like(labels, self.model.special_ids.pad)
        weights = optional_weights[0] if optional_weights else np.ones(len(labels))
        return tf.nest.map_structure(
            lambda array, spec: np.asarray(array, spec.dtype.as_numpy_dtype),
            (tuple(inputs), labels, weights),
            self._batch_spec,
        )

    def _run_on_all_replicas(self, seed: Tensor, shards: list[Nest]) -> Tensor:
        strategy = self.workers.strategy

        def get_replica_shards(context: tf.distribute.experimental.ValueContext) -> list[Nest]:
            start = self.workers.local_replica_ids.index(context.replica_id_in_sync_group) * self._shards_per_replica
            return shards[start : start + self._shards_per_replica]

        distributed_shards = strategy.experimental_distribute_values_from_function(get_replica_shards)
        # Only the traced step is in mixed precision, so validation and the saved model stay in float32.
        with override_dtype_policy(self.model, self.options.precision, lambda policy: policy == "float32"):
            return strategy.reduce("SUM", strategy.run(self._run_on_replica, (seed, distributed_shards)), axis=None)

    def _run_on_replica(self, seed: Tensor, shards: list[Nest]) -> Tensor:
        # Dropout is seeded by the step and the replica: a resumed run reproduces it, and replicas differ.
        replica_id = tf.cast(tf.distribute.get_replica_context().replica_id_in_sync_group, tf.int64)
        states = tf.random.stateless_uniform((len(self._seed_states), 2), seed + replica_id, 0, 2**30, tf.int32)
        for variable, state in zip(self._seed_states, tf.unstack(states), strict=True):
            variable.assign(state)
        return update_from_batches(self.model, shards, self.options.jit_compile and self.workers.replica_count > 1)


def _pad_to_common_shape(arrays: tuple[np.ndarray, ...], spec: tf.TensorSpec, padding_value: Any) -> list[np.ndarray]:
    """Pads the axes that are dynamic in `spec` to the same static size in all `arrays`."""
    max_sizes = np.max([array.shape for array in arrays], axis=0).tolist()
    shape = [fixed or round_up_to_static_size(size) for fixed, size in zip(spec.shape, max_sizes, strict=True)]
    return [pad_to_shape(array, shape, padding_value) for array in arrays]
