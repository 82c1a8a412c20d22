"""The inputs that conformance cases pass to layers.

Every input is a function of two batches of token ids, `target_ids` (B, T) and `source_ids` (B, S), in which 0 is
padding. The same function therefore yields NumPy arrays for a direct call and symbolic tensors for a functional model.
"""

import dataclasses
import functools
from collections.abc import Callable

import keras
import numpy as np
from keras import ops

# Every axis has a different size, so that swapped axes cannot pass.
VOCABULARY_SIZE = 23
WIDTH = 8
MEMORY_WIDTH = 6
TARGET_LENGTH = 5
SOURCE_LENGTH = 7

RELATION_COUNT = 11


def make_padded_ids(lengths, padded_length, seed=0):
    """Returns random int32 ids (len(lengths), padded_length) without special tokens, right-padded with 0."""
    ids = np.random.default_rng(seed).integers(3, VOCABULARY_SIZE, (len(lengths), padded_length), dtype=np.int32)
    is_valid = np.arange(padded_length) < np.array(lengths)[:, None]
    return ids * is_valid.astype(np.int32)


TARGET_IDS = make_padded_ids([5, 3, 1], TARGET_LENGTH)
SOURCE_IDS = make_padded_ids([2, 7, 4], SOURCE_LENGTH, seed=1)


def create_id_inputs():
    target_ids = keras.Input((None,), dtype="int32", name="target")
    source_ids = keras.Input((None,), dtype="int32", name="source")
    return target_ids, source_ids


def look_up(table, ids, **embedding_options):
    """Returns `table[ids]`, through a stock `Embedding` if `ids` is symbolic."""
    if isinstance(ids, np.ndarray):
        return table[ids].astype("float32")
    embedding = keras.layers.Embedding(*table.shape, **embedding_options)
    rows = embedding(ids)
    embedding.set_weights([table])
    return rows


def embed(ids, width, seed, mask_zero=True):
    table = np.random.default_rng(seed).standard_normal((VOCABULARY_SIZE, width))
    return look_up(table, ids, mask_zero=mask_zero)


def make_boxes(target_ids, source_ids):
    rng = np.random.default_rng(0)
    corners = rng.integers(0, 30, (VOCABULARY_SIZE, 2))
    sizes = np.maximum(rng.integers(-5, 40, (VOCABULARY_SIZE, 2)), 0)  # Some boxes have no area.
    table = np.concatenate([corners, corners + sizes], axis=1)
    return look_up(table, target_ids, mask_zero=True, trainable=False, dtype="float32")


def make_image_size(target_ids, source_ids):
    return look_up(np.full((VOCABULARY_SIZE, 2), 64), source_ids[:, 0], trainable=False, dtype="float32")


def make_image(shape, target_ids, source_ids):
    flat_image = embed(source_ids[:, 0], int(np.prod(shape)), seed=5, mask_zero=False)
    return ops.reshape(flat_image, (-1, *shape))


def make_relations(target_ids, source_ids):
    pair_ids = ops.add(ops.expand_dims(target_ids, 2), 2 * ops.expand_dims(target_ids, 1))
    return ops.maximum(ops.mod(pair_ids, RELATION_COUNT + 4) - 3, 0)


def make_edge_index(target_ids, source_ids):
    """Returns one edge per position, to that position or an earlier one."""
    position_counts = ops.cumsum(ops.ones_like(target_ids), axis=1)
    return ops.stack([position_counts - 1, ops.mod(target_ids, position_counts)], axis=-1)


def make_parents(target_ids, source_ids):
    """Returns the parent indices of a complete binary tree."""
    return ops.cumsum(ops.ones_like(target_ids), axis=1) // 2 - 1


@dataclasses.dataclass(frozen=True)
class InputKind:
    """One kind of call argument.

    Attributes:
        make: Maps `(target_ids, source_ids)` to a tensor, or to a tuple of tensors.
        axes: The batch axis and the padded axes that follow it: "B", "BT", "BS" or "BTT".
        has_mask: Whether the tensor carries a Keras mask.
        is_differentiable: Whether gradient checks differentiate with respect to it.
    """

    make: Callable
    axes: str
    has_mask: bool = False
    is_differentiable: bool = False


def define_features(make, axes):
    return InputKind(make, axes, has_mask=axes != "B", is_differentiable=True)


INPUT_KINDS = {
    "tokens": InputKind(lambda target, source: target, "BT"),
    "x": define_features(lambda target, source: embed(target, WIDTH, seed=1), "BT"),
    "instances": define_features(lambda target, source: embed(target, WIDTH, seed=6), "BT"),
    "vector": define_features(lambda target, source: embed(target[:, 0], WIDTH, seed=1, mask_zero=False), "B"),
    "memory": define_features(lambda target, source: embed(source, MEMORY_WIDTH, seed=2), "BS"),
    "memory_like_x": define_features(lambda target, source: embed(source, WIDTH, seed=3), "BS"),
    "memory_pair": define_features(
        lambda target, source: (embed(source, MEMORY_WIDTH, seed=2), embed(source, 4, seed=4)), "BS"
    ),
    "grid": define_features(functools.partial(make_image, (2, 3, 4)), "B"),
    "pixels": define_features(functools.partial(make_image, (4, 6, 3)), "B"),
    "boxes": InputKind(make_boxes, "BT", has_mask=True),
    "image_size": InputKind(make_image_size, "B"),
    "classes": InputKind(lambda target, source: target, "BT"),
    "confidences": InputKind(lambda target, source: ops.cast(target, "float32") / VOCABULARY_SIZE, "BT"),
    "relations": InputKind(make_relations, "BTT"),
    "edge_index": InputKind(make_edge_index, "BT", has_mask=True),
    "edge_labels": InputKind(lambda target, source: ops.mod(target, RELATION_COUNT + 1), "BT"),
    "parents": InputKind(make_parents, "BT"),
}


def compute_valid_mask(axes, target_ids=TARGET_IDS, source_ids=SOURCE_IDS):
    """Returns a boolean array with the given `axes`, such as "BTS", that is false wherever an index is padding."""
    mask = np.ones(len(target_ids), bool)
    for axis in axes[1:]:
        axis_mask = (target_ids if axis == "T" else source_ids) > 0
        mask = np.einsum("b...,bl->b...l", mask, axis_mask)
    return mask


@keras.saving.register_keras_serializable(package="conformance")
class AttachMask(keras.layers.Layer):
    """Gives `[values, mask]` an implicit Keras mask. Unlike `Masking`, it keeps the values at masked positions."""

    def __init__(self, **kwargs):
        super().__init__(**{**kwargs, "autocast": False})

    def call(self, inputs):
        return ops.copy(inputs[0])

    def compute_output_spec(self, inputs):
        return keras.KerasTensor(inputs[0].shape, inputs[0].dtype)

    def compute_mask(self, inputs, previous_mask=None):
        return inputs[1]
