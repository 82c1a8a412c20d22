"""Distribution strategies, and communication between the worker processes of one run."""

import contextlib
import functools
import hashlib
import json
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from keras_align.arguments import require_choice
from keras_align.errors import UserError
from keras_align.training.backend_check import require_tensorflow_backend
from keras_align.types import Tensor


@functools.cache
def get_named_strategy(name: str) -> tf.distribute.Strategy:
    """Returns one strategy per name and process. "multi-worker" must be created before any TensorFlow operation."""
    require_choice("strategy", name, ("mirrored", "multi-worker"))
    if name == "mirrored":
        return tf.distribute.MirroredStrategy()
    _require_valid_tf_config()
    return tf.distribute.MultiWorkerMirroredStrategy()


def _require_valid_tf_config() -> None:
    try:
        config = json.loads(os.environ["TF_CONFIG"])
        config["cluster"][config["task"]["type"]][int(config["task"]["index"])]
    except (LookupError, TypeError, ValueError):
        raise UserError(
            "`strategy='multi-worker'` requires TF_CONFIG to list every worker and to identify this one, as in "
            '{"cluster": {"worker": ["host-a:2222", "host-b:2222"]}, "task": {"type": "worker", "index": 0}}.'
        ) from None


class WorkerGroup:
    """The processes of a distribution strategy, as seen from this one. The chief is the process with replica 0.

    Args:
        strategy: A strategy or its name. By default, the current strategy.
    """

    def __init__(self, strategy: tf.distribute.Strategy | str | None = None) -> None:
        require_tensorflow_backend()
        self.strategy = (
            get_named_strategy(strategy) if isinstance(strategy, str) else strategy or tf.distribute.get_strategy()
        )
        self.replica_count = self.strategy.num_replicas_in_sync
        replica_ids = self.strategy.experimental_distribute_values_from_function(
            lambda context: context.replica_id_in_sync_group
        )
        self.local_replica_ids = [int(value) for value in self.strategy.experimental_local_results(replica_ids)]
        self.is_chief = 0 in self.local_replica_ids
        self.is_single_process = len(self.local_replica_ids) == self.replica_count
        self._traced_gather = tf.function(self._gather, [tf.TensorSpec([None], tf.float64)], autograph=False)

    def all_gather(self, *values: float) -> np.ndarray:
        """Blocks until every worker has called it. Returns their `values` as rows, the chief's first."""
        local_values = np.array(values, np.float64)
        return local_values[None] if self.is_single_process else self._traced_gather(local_values).numpy()

    def wait_for_all(self) -> None:
        """Blocks until every worker has called it."""
        self.all_gather(0)

    def require_same_value(self, value: Any, description: str) -> None:
        """Raises `UserError` on every worker unless all pass the same JSON `value`.

        Workers that took different branches would deadlock, or silently train different models.
        """
        fingerprint = hashlib.sha256(json.dumps(value, sort_keys=True).encode()).digest()[:6]  # exact in float64
        if len(np.unique(self.all_gather(int.from_bytes(fingerprint)))) > 1:
            raise UserError(f"Every worker needs the same {description}.")

    @contextlib.contextmanager
    def translate_worker_errors(self) -> Iterator[None]:
        """Raises `ConnectionError` instead of the errors with which TensorFlow reports a terminated worker."""
        try:
            yield
        except (tf.errors.UnavailableError, tf.errors.AbortedError, tf.errors.CancelledError) as error:
            if self.is_single_process:
                raise
            raise ConnectionError("Another worker has terminated; restart all workers and resume the run.") from error

    def _gather(self, local_values: Tensor) -> Tensor:
        def scatter_to_replica_row() -> Tensor:
            replica_id = tf.distribute.get_replica_context().replica_id_in_sync_group
            return tf.one_hot(replica_id, self.replica_count, dtype=tf.float64)[:, None] * local_values

        return self.strategy.reduce("SUM", self.strategy.run(scatter_to_replica_row), axis=None)
