"""Helpers for a decoder's memory: a sequence (B, S, D), or a tuple of that sequence and further tensors."""

from keras import ops, tree

from keras_align.ops.masking import get_mask_or_ones
from keras_align.types import Nest, Shape, Tensor


def flatten_memory_shapes(memory_shape: Shape) -> list[Shape]:
    """Returns the shape of each tensor in a memory, starting with the sequence's."""
    if isinstance(memory_shape[0], list | tuple):
        return [shape for nested_shape in memory_shape for shape in flatten_memory_shapes(nested_shape)]
    return [tuple(memory_shape)]


def unpack_memory(memory: Nest, mask: Nest) -> tuple[list[Tensor], Tensor]:
    """Returns the tensors of `memory` and the boolean mask (B, S) of its sequence.

    Keras passes the implicit masks of a tuple as a tuple, of which only the first is used.
    """
    tensors = tree.flatten(memory)
    return tensors, get_mask_or_ones(tensors[0], tree.flatten(mask)[0])


def repeat_per_beam(vectors: Tensor, beam_rows: Tensor) -> Tensor:
    """Repeats each row of `vectors` (B, D) once per beam. Returns (R, D), where R is the row count of `beam_rows`."""
    row_count = ops.shape(beam_rows)[0]
    beam_count = row_count // ops.shape(vectors)[0]
    return ops.take(vectors, ops.arange(row_count, dtype="int32") // beam_count, axis=0)
