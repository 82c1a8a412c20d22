"""Sentence pairs as token ids, batched by length and token count."""

import array
import hashlib
import itertools
import tempfile
import threading
import warnings
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from keras_align.data.examples import Batch, batch_indices_by_length, shift_labels_right
from keras_align.errors import UserError
from keras_align.runtime.batching import pad_to_shape
from keras_align.runtime.tokenizer import MAX_PIECES
from keras_align.text import Tokenizer

_TOKEN_BYTES = 4
_BYTES_IN_MEMORY = 64 * 2**20
_PAIRS_PER_CHUNK = 256


class EncodedCorpus:
    """Tokenized pairs, stored contiguously at four bytes per token; above 64 MiB, in a temporary file.

    It implements `Examples`. Pairs with a blank side, or with more than 1,024 tokens on a side, are skipped.

    Args:
        pairs: (source, target) sentences, such as a `ParallelText` or a `ParallelTable`.
        tokenizer: Encodes both sides, and puts its source prefix before each source.

    Attributes:
        lengths: int32 (rows, 2): the source and target token counts of each row, EOS included.
        blank_lines: The 1-based numbers of the pairs that were skipped as blank.
        long_lines: The 1-based numbers of the pairs that were skipped as too long.
    """

    def __init__(self, pairs: Iterable[tuple[str, str]], tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.blank_lines: list[int] = []
        self.long_lines: list[int] = []
        self._token_file = tempfile.SpooledTemporaryFile(_BYTES_IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._token_file.close)
        self._read_lock = threading.Lock()
        self._hash = hashlib.sha256()
        lengths = array.array("i")
        for number, (source, target) in enumerate(_encode_pairs(pairs, tokenizer), start=1):
            if tokenizer.is_blank(source) or len(target) == 1:  # only EOS
                self.blank_lines.append(number)
            elif max(len(source), len(target)) > MAX_PIECES:
                self.long_lines.append(number)
            else:
                tokens = array.array("i", source + target)
                self._token_file.write(tokens)
                self._hash.update(tokens)
                lengths.extend((len(source), len(target)))
        if not lengths:
            raise UserError(f"No pair has text on both sides and at most {MAX_PIECES} tokens on each.")
        self.lengths = np.asarray(lengths).reshape(-1, 2)
        pair_lengths = self.lengths.sum(axis=1)
        self._offsets = np.cumsum(pair_lengths) - pair_lengths

    def __len__(self) -> int:
        return len(self.lengths)

    def describe_skipped_pairs(self) -> list[str]:
        """Returns one message per reason for which pairs were skipped, with their count and the first one's number."""
        reasons = {"a blank side": self.blank_lines, f"more than {MAX_PIECES} tokens": self.long_lines}
        return [
            f"Skipped {len(numbers):,} pairs with {reason}; the first is pair {numbers[0]}."
            for reason, numbers in reasons.items()
            if numbers
        ]

    def digest(self) -> str:
        """Returns a hash of the token ids."""
        return self._hash.hexdigest()

    def batch_rows(self, batch_tokens: int, seed: Any) -> list[np.ndarray]:
        """Returns the row indices of one epoch's batches, shuffled by `seed`, with at most `batch_tokens` per side."""
        return batch_indices_by_length(self.lengths.max(axis=1), batch_tokens, seed)

    def batch(self, rows: np.ndarray) -> Batch:
        """Returns the padded `((source, target), labels)` of the row indices `rows`."""
        sources, targets = zip(*map(self.pair, rows), strict=True)
        labels = self.tokenizer.pad(targets)
        decoder_input = shift_labels_right(labels, self.tokenizer.special_ids)
        return (self.tokenizer.pad(sources), decoder_input), labels

    def pair(self, row: int) -> tuple[array.array, array.array]:
        """Returns the source and target token ids at the index `row`."""
        source_length, target_length = self.lengths[row].tolist()
        with self._read_lock:  # each `tf.data.Dataset` reads from its own thread
            self._token_file.seek(_TOKEN_BYTES * int(self._offsets[row]))
            tokens = array.array("i", self._token_file.read(_TOKEN_BYTES * (source_length + target_length)))
        return tokens[:source_length], tokens[source_length:]

    def dataset(self, batch_tokens: int = 2048, seed: int = 0, static_shapes: bool = False) -> Any:
        """Builds the input of `model.fit`, and warns with the count of any skipped pairs.

        Args:
            batch_tokens: The limit on a batch's token count per side, padding included.
            seed: Determines the order of the batches.
            static_shapes: Whether to pad the rows and lengths of each batch to a few sizes, beyond `batch_tokens`.
                Under `keras.distribution`, the rows are always padded so that they divide evenly among the replicas.

        Returns:
            A `tf.data.Dataset` of `((source, target), labels)`. Each iteration is one reshuffled epoch.
        """
        import tensorflow as tf

        from keras_align.backend.static_shapes import get_replica_count, round_up_row_count, round_up_to_static_size

        for message in self.describe_skipped_pairs():
            warnings.warn(message, stacklevel=2)
        ids_spec = tf.TensorSpec((None, None), tf.int32)
        seed_generator = np.random.default_rng(seed)
        batch_count = len(self.batch_rows(batch_tokens, seed))

        # The distribution is a setting of this thread, and the dataset reads from another one.
        replica_count = get_replica_count()

        def pad_ids(ids: np.ndarray) -> np.ndarray:
            length = round_up_to_static_size(ids.shape[1]) if static_shapes else ids.shape[1]
            shape = (round_up_row_count(len(ids), replica_count), length)
            return pad_to_shape(ids, shape, self.tokenizer.special_ids.pad)

        def load_batch(rows: np.ndarray) -> Batch:
            batch = self.batch(rows)
            return tf.nest.map_structure(pad_ids, batch) if static_shapes or replica_count > 1 else batch

        def generate_batches() -> Iterator[Batch]:
            return map(load_batch, self.batch_rows(batch_tokens, seed_generator.integers(2**32)))

        epoch = tf.data.Dataset.from_generator(generate_batches, output_signature=((ids_spec, ids_spec), ids_spec))
        return epoch.apply(tf.data.experimental.assert_cardinality(batch_count)).prefetch(2)


def _encode_pairs(pairs: Iterable[tuple[str, str]], tokenizer: Tokenizer) -> Iterator[tuple[list[int], list[int]]]:
    iterator = iter(pairs)
    while chunk := list(itertools.islice(iterator, _PAIRS_PER_CHUNK)):
        sources, targets = zip(*chunk, strict=True)
        yield from zip(tokenizer.encode(sources), tokenizer.encode_target(targets), strict=True)
