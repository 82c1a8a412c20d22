"""The values of the `status` output, which reports on each row of a request without failing the other rows."""

import tensorflow as tf

from keras_align.types import Tensor

OK = 0
STOPPED_AT_LIMIT = 1
# A row with one of the following values is not searched, and its result is empty.
TOO_LARGE = 2
UNREADABLE = 3
EMPTY = 4
SEVERAL_SENTENCES = 5  # and the model does not record whether to split them

DESCRIPTIONS = {
    TOO_LARGE: "it exceeds a size limit",
    UNREADABLE: "it has a value that is not finite, or an id, count or size that is out of range",
    EMPTY: "it is empty",
}


def get_input_status(is_readable: Tensor, is_within_limit: Tensor, is_empty: Tensor) -> Tensor:
    """Returns int32 (B,): the first that applies of `UNREADABLE`, `TOO_LARGE` and `EMPTY`, or else `OK`."""
    return tf.where(is_readable, tf.where(is_within_limit, tf.where(is_empty, EMPTY, OK), TOO_LARGE), UNREADABLE)


def get_output_status(input_status: Tensor, is_finished: Tensor) -> Tensor:
    """Returns `input_status`, with `STOPPED_AT_LIMIT` for each searched row whose best result has no EOS token."""
    return tf.where((input_status == OK) & ~is_finished, STOPPED_AT_LIMIT, input_status)
