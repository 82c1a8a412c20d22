"""The few sizes that training batches are padded to, since XLA compiles once per shape."""

import math

import keras

_MIN_STATIC_SIZE = 8


def round_up_to_static_size(size: int, minimum: int = _MIN_STATIC_SIZE) -> int:
    """Rounds up to `minimum` or more, and to one of 1, 2, 3, 4, 6, 8, 12, 16, 24, ...: two sizes per doubling."""
    size = max(size, minimum)
    power_of_two = 1 << (size - 1).bit_length()
    intermediate_size = power_of_two * 3 // 4
    return intermediate_size if size <= intermediate_size else power_of_two


def round_up_row_count(row_count: int, replica_count: int) -> int:
    """Rounds up to a batch size that gives each replica the same static size."""
    return replica_count * round_up_to_static_size(math.ceil(row_count / replica_count), minimum=1)


def get_replica_count() -> int:
    """Returns the number of parts into which this thread's `keras.distribution` splits a batch."""
    distribution = keras.distribution.distribution()
    return 1 if distribution is None else distribution.num_model_replicas
