"""The partition of the (B·H, T, S) attention scores into tiles of shape (G, query block, key block)."""

from typing import NamedTuple

from keras import ops

from keras_align.backend.blocks import gather_blocks, get_sizes, maximum, minimum, pad_end
from keras_align.types import Tensor

UNLIMITED_REACH = 2**30


class TileOptions(NamedTuple):
    """The kernel's arguments. Query t attends to the keys from `t - reach_before` to `t + reach_after`."""

    reach_before: int
    reach_after: int
    dropout_rate: float
    max_block_size: int
    max_tile_elements: int


class Partition(NamedTuple):
    """An axis of `length` elements, which `padding` more make `count` blocks of `size` elements."""

    length: Tensor
    count: Tensor
    size: Tensor
    padding: Tensor


class Tiling:
    """The partitions of the heads (B·H, in groups of G), of the queries and of the keys.

    All tiles have one shape, which depends only on the inputs' shapes, as XLA requires.

    Args:
        options: The band of allowed pairs, and the size of a tile.
        queries: Shape (B, H, T, D).
        keys: Shape (B, H, S, D).
    """

    def __init__(self, options: TileOptions, queries: Tensor, keys: Tensor) -> None:
        self.options = options
        self.batch_size, self.num_heads, query_length, _ = get_sizes(queries)
        self.queries = _create_partition(query_length, options.max_block_size)
        self.keys = _create_partition(get_sizes(keys)[2], options.max_block_size)
        max_group_size = maximum(options.max_tile_elements // (self.queries.size * self.keys.size), 1)
        self.heads = _create_partition(self.batch_size * self.num_heads, max_group_size)
        self.nonempty_group_count = minimum(self.heads.count, self.heads.length)
        self._group_offsets = ops.arange(self.heads.size, dtype="int32")

    def split_blocks(self, x: Tensor, axis: Partition, padding_value: float = 0.0) -> Tensor:
        """(B, H, length, width) -> (padded B·H · block count, block size, width)."""
        width = get_sizes(x)[3]
        x = ops.reshape(x, (self.heads.length, axis.length, width))
        x = pad_end(x, [self.heads.padding, axis.padding, 0], padding_value)
        return ops.reshape(x, (-1, axis.size, width))

    def merge_blocks(self, blocks: Tensor, axis: Partition) -> Tensor:
        """Inverts `split_blocks`."""
        width = get_sizes(blocks)[2]
        x = ops.reshape(blocks, (-1, axis.count * axis.size, width))
        return ops.reshape(x[: self.heads.length, : axis.length], (self.batch_size, self.num_heads, axis.length, width))

    def get_head_indices(self, group: Tensor) -> Tensor:
        """Returns the indices (G,) into B·H of one group."""
        return group * self.heads.size + self._group_offsets

    def get_key_range(self, query_block: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the start and stop of the key blocks that `query_block` attends to."""
        return _get_block_range(
            query_block, self.queries, self.keys, self.options.reach_before, self.options.reach_after
        )

    def get_query_range(self, key_block: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the start and stop of the query blocks that attend to `key_block`."""
        return _get_block_range(key_block, self.keys, self.queries, self.options.reach_after, self.options.reach_before)


class TiledMask:
    """An attention mask in tiles. Its axes of size 1 are not broadcast.

    Args:
        tiling: The tiling of the scores.
        mask: A boolean tensor of rank 4 that broadcasts to (B, H, T, S).
        is_transposed: Whether a tile's rows are keys.
    """

    def __init__(self, tiling: Tiling, mask: Tensor, is_transposed: bool) -> None:
        self._tiling = tiling
        self._batch_size, self._num_heads, query_length, key_length = get_sizes(mask)
        queries = _create_partition(query_length, tiling.queries.size)
        keys = _create_partition(key_length, tiling.keys.size)
        self._query_count = queries.count
        self._key_count = keys.count
        head_count = self._batch_size * self._num_heads
        mask = ops.reshape(mask, (head_count, query_length, key_length))
        mask = pad_end(mask, [0, queries.padding, keys.padding], False)
        mask = ops.reshape(mask, (head_count * queries.count, queries.size, keys.count, keys.size))
        tiles = ops.transpose(mask, (0, 2, 3, 1) if is_transposed else (0, 2, 1, 3))
        self._tiles = ops.reshape(tiles, (head_count * queries.count * keys.count, *get_sizes(tiles)[2:]))

    def get_tile(self, head_indices: Tensor, query_block: Tensor, key_block: Tensor) -> Tensor:
        """Returns the mask of one tile of scores."""
        batch_indices = minimum(head_indices // self._tiling.num_heads, self._batch_size - 1)
        indices = batch_indices * self._num_heads + minimum(head_indices % self._tiling.num_heads, self._num_heads - 1)
        indices = indices * self._query_count + minimum(query_block, self._query_count - 1)
        return gather_blocks(self._tiles, indices * self._key_count + minimum(key_block, self._key_count - 1))


def expand_diagonals(diagonals: Tensor, row_count: Tensor, column_count: Tensor) -> Tensor:
    """Returns the Toeplitz matrices (G, rows, columns) with entries `diagonals[:, column - row + rows - 1]`.

    Reading repetitions of `diagonals` (G, rows + columns) in rows that are one element shorter shifts each row by one,
    which is several times faster than a gather. The last element of `diagonals` is not used.
    """
    group_size = get_sizes(diagonals)[0]
    period = row_count + column_count
    repeated = ops.broadcast_to(ops.expand_dims(diagonals, 1), (group_size, row_count, period))
    shifted = ops.reshape(repeated, (group_size, row_count * period))[:, row_count - 1 : -1]
    return ops.reshape(shifted, (group_size, row_count, period - 1))[:, :, :column_count]


def sum_diagonals(matrices: Tensor, row_count: Tensor, column_count: Tensor) -> Tensor:
    """Returns the gradient (G, rows + columns) of `expand_diagonals`, given the gradient `matrices` of its result."""
    group_size = get_sizes(matrices)[0]
    period = row_count + column_count
    shifted = ops.reshape(pad_end(matrices, [0, 0, row_count - 1], 0.0), (group_size, row_count * (period - 1)))
    repeated = ops.reshape(ops.pad(shifted, [[0, 0], [row_count - 1, 1]]), (group_size, row_count, period))
    return ops.sum(repeated, axis=1)


def _create_partition(length: Tensor, max_size: Tensor) -> Partition:
    """Divides `length` into equal blocks with the least padding: at least one, as XLA cannot index an empty tensor."""
    last_index = maximum(length - 1, 0)
    count = last_index // max_size + 1
    size = last_index // count + 1
    return Partition(length, count, size, count * size - length)


def is_unlimited(reach: Tensor) -> bool:
    """Returns whether `reach` is known to be `UNLIMITED_REACH` while tracing."""
    return isinstance(reach, int) and reach == UNLIMITED_REACH


def _get_block_range(
    block: Tensor, axis: Partition, other_axis: Partition, reach_before: Tensor, reach_after: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns the start and stop of the blocks of `other_axis` that are within reach of `block`."""
    if is_unlimited(reach_before) and is_unlimited(reach_after):
        return 0, other_axis.count
    first_index = block * axis.size
    start = maximum(first_index - reach_before, 0) // other_axis.size
    return start, minimum((first_index + axis.size - 1 + reach_after) // other_axis.size + 1, other_axis.count)
