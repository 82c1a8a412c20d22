"""T5's table of attention biases, which several attention layers can share."""

from typing import Any

import keras
from keras import ops

from keras_align.arguments import require_positive, require_range
from keras_align.layers.base import Layer, register
from keras_align.layers.cloning import SharedInConfigs
from keras_align.ops.positions import compute_relative_buckets
from keras_align.types import Tensor

_MIN_BUCKET_COUNT = 4  # one exact and one logarithmic bucket per direction


@register
class RelativePositionBias(SharedInConfigs, Layer):
    """A trainable attention bias for each head and each bucket of distances between a key and its query.

    `table[bucket(s − t)]` for query t and key s. Half of the buckets hold one distance each, and the others grow
    logarithmically. Pass one instance as the `position_encoding` of every block in a stack to share it, as T5 does.
    (Raffel et al., 2020, "Exploring the Limits of Transfer Learning with a Unified Text-to-Text Transformer".)

    Args:
        num_heads: The number of attention heads, H.
        num_buckets: The number of rows of the table.
        max_distance: The distance from which all keys on one side of the query share a bucket.
        **kwargs: Base layer arguments, such as `name` and `dtype`.

    Call arguments:
        distances: The integers s − t, of any shape (...).
        bidirectional: Whether keys after the query get half of the buckets. Causal attention passes false.

    Returns:
        The biases (..., H).

    >>> bias = ka.layers.RelativePositionBias(num_heads=2)
    >>> blocks = [ka.layers.TransformerEncoderBlock(2, 16, position_encoding=bias) for _ in range(3)]
    >>> bias(np.arange(-2, 3)).shape
    TensorShape([5, 2])
    """

    def __init__(self, num_heads: int, num_buckets: int = 32, max_distance: int = 128, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        require_positive(num_heads=num_heads)
        require_range("num_buckets", num_buckets, minimum=_MIN_BUCKET_COUNT)
        require_range("max_distance", max_distance, above=num_buckets // 2)
        self.num_heads = num_heads
        self.num_buckets = num_buckets
        self.max_distance = max_distance
        self.autocast = False  # half precision would round distances that are passed as floats
        initializer = keras.initializers.RandomNormal(stddev=1.0)
        self.table = self.add_weight((num_buckets, num_heads), initializer, name="table", autocast=False)
        self.built = True

    def call(self, distances: Tensor, bidirectional: bool = True) -> Tensor:
        return ops.cast(self.look_up_bias(ops.cast(distances, "int32"), bidirectional), self.compute_dtype)

    def look_up_bias(self, distances: Tensor, bidirectional: bool) -> Tensor:
        """Returns the biases (..., H) of the int32 `distances` in float32, the dtype of the softmax."""
        buckets = compute_relative_buckets(distances, self.num_buckets, self.max_distance, bidirectional)
        return ops.take(ops.cast(self.table, "float32"), buckets, axis=0)
