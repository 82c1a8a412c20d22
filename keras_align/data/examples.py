"""The trainer's dataset protocol, and the batching logic that its implementations share."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from keras_align.runtime.batching import split_sorted_lengths
from keras_align.text import SpecialIds

Inputs = tuple[np.ndarray, ...]  # (*encoder inputs, target), in the order of `model.inputs`
Batch = tuple[Inputs, np.ndarray] | tuple[Inputs, np.ndarray, np.ndarray]  # (inputs, labels[, sample weights])


class Examples(Protocol):
    """Training examples, indexed by row. Zero padding along an input's dynamic axes must not affect the loss."""

    def __len__(self) -> int: ...

    def digest(self) -> str:
        """Returns a hash of the content, which prevents resuming a run on different data."""

    def batch_rows(self, batch_tokens: int, seed: Any) -> Sequence[np.ndarray]:
        """Splits one epoch into batches.

        Args:
            batch_tokens: The limit on a batch's token count, padding included.
            seed: A seed for `np.random.default_rng`. Every seed must give the same number of batches.

        Returns:
            The row indices of each batch.
        """

    def batch(self, rows: np.ndarray) -> Batch:
        """Builds one batch. It runs in the main thread just before the train step, so it may use the current model.

        Args:
            rows: Row indices. With several replicas, one replica's shard of a batch, which is never empty.

        Returns:
            `(inputs, labels)`, or `(inputs, labels, sample_weights)` with one weight per row.
        """


def shift_labels_right(labels: np.ndarray, ids: SpecialIds) -> np.ndarray:
    """Returns the decoder input (B, T): the BOS token, then each row of `labels` without its last token."""
    shifted = np.insert(labels[:, :-1], 0, ids.start, axis=1)
    return np.where(labels == ids.pad, ids.pad, shifted).astype(np.int32)


def batch_indices_by_length(lengths: np.ndarray, batch_tokens: int, seed: Any) -> list[np.ndarray]:
    """Splits rows into batches of similar lengths, in an order that depends only on `seed`.

    A batch holds at most `batch_tokens`, padding included, unless it is a single longer row. Every seed gives the same
    batch sizes and maximum lengths.
    """
    generator = np.random.default_rng(seed)
    longest_first = np.lexsort((generator.random(len(lengths)), lengths))[::-1]
    batches = [longest_first[rows][::-1] for rows in split_sorted_lengths(lengths[longest_first], batch_tokens)]
    return [batches[index] for index in generator.permutation(len(batches))]
