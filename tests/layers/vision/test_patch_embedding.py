"""`PatchEmbedding` against a strided convolution."""

import numpy as np
import pytest
import tensorflow as tf

from keras_align import layers as L
from support.formulas import build_with_random_weights, draw_normal

IMAGES = draw_normal(2, 4, 6, 3)


def test_matches_strided_convolution():
    layer = build_with_random_weights(L.PatchEmbedding(2, 5), IMAGES)
    kernel, bias = layer.get_weights()
    expected = tf.nn.conv2d(IMAGES, kernel.reshape(2, 2, 3, 5), 2, "VALID") + bias
    np.testing.assert_allclose(layer(IMAGES), expected.numpy().reshape(2, 6, 5), atol=1e-5)


def test_image_size_not_divisible_by_patch_size_raises():
    with pytest.raises(ValueError, match="patch_size=4"):
        L.PatchEmbedding(4, 5)(IMAGES)
