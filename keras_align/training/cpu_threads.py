"""Data parallelism over a few CPU cores: single-threaded kernels, and one shard of each batch per core."""

import contextlib
import os

import tensorflow as tf

from keras_align.runtime.sessions import get_cpu_count

_MAX_SHARD_COUNT = 4  # each shard adds a copy of the step's graph


def use_one_core_a_kernel() -> None:
    """Makes each CPU core train on its own shard of a batch. Call it before TensorFlow runs any operation.

    On up to four cores, that is faster than parallelizing every small kernel. The call has no effect with more
    cores, with a GPU, after TensorFlow has initialized, or if `TF_NUM_INTRAOP_THREADS` is set.
    """
    is_configured = "TF_NUM_INTRAOP_THREADS" in os.environ
    if get_cpu_count() <= _MAX_SHARD_COUNT and not is_configured and not tf.config.list_physical_devices("GPU"):
        with contextlib.suppress(RuntimeError):
            tf.config.threading.set_intra_op_parallelism_threads(1)
            tf.config.threading.set_inter_op_parallelism_threads(get_cpu_count())


def get_cpu_shard_count() -> int:
    """Returns the number of shards to split a batch into, so that no core idles when kernels are single-threaded."""
    if tf.config.threading.get_intra_op_parallelism_threads() != 1 or tf.config.list_physical_devices("GPU"):
        return 1
    thread_count = tf.config.threading.get_inter_op_parallelism_threads() or get_cpu_count()
    return min(thread_count, _MAX_SHARD_COUNT)
