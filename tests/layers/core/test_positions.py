import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from keras import ops

from keras_align import layers as L
from support.autodiff import compile_function, convert_to_numpy

WIDTH = 16
FREQUENCIES = 10000.0 ** (-np.arange(0, WIDTH, 2) / WIDTH)


def compute_encoding(length, width=WIDTH, start=0, **options):
    encoding = L.SinusoidalEncoding(**options)(np.zeros((1, length, width), "float32"), start=start)
    return convert_to_numpy(ops.cast(encoding, "float32"))[0]


@given(position=st.integers(0, 100), offset=st.integers(0, 100))
def test_offset_rotates_each_channel_pair(position, offset):
    encoding = compute_encoding(201)
    cosines = np.cos(FREQUENCIES * offset)
    sines = np.sin(FREQUENCIES * offset)
    rotations = np.array([[cosines, sines], [-sines, cosines]])
    expected = np.einsum("ijk,kj->ki", rotations, encoding[position].reshape(-1, 2))
    np.testing.assert_allclose(encoding[position + offset], expected.ravel(), atol=1e-4)


@given(position=st.integers(100, 200), distance=st.integers(0, 100))
def test_dot_product_depends_only_on_distance(position, distance):
    encoding = compute_encoding(301)
    expected = np.cos(FREQUENCIES * distance).sum()
    for other_position in (position + distance, position - distance):
        assert encoding[position] @ encoding[other_position] == pytest.approx(expected, abs=1e-3)


def test_adjacent_positions_are_closest():
    encoding = compute_encoding(500, 512)
    distances = np.linalg.norm(encoding[1:] - encoding[0], axis=1)
    assert distances.argmin() == 0
    assert distances[0] == pytest.approx(3.714, abs=1e-3)


def test_concatenated_layout_matches_formula():
    angles = np.arange(1, 6)[:, None] * 10000.0 ** (-np.arange(8) / 7)
    expected = np.hstack([np.sin(angles), np.cos(angles)])
    np.testing.assert_allclose(compute_encoding(5, start=1, layout="concatenated"), expected, atol=1e-5)


def test_large_start_with_odd_width():
    np.testing.assert_allclose(compute_encoding(1, 7, start=5000)[0], compute_encoding(5001, 7)[5000], atol=1e-5)


def test_bfloat16_distinguishes_positions_256_and_257():
    encoding = compute_encoding(258, dtype="mixed_bfloat16")
    assert np.abs(encoding[256] - encoding[257]).max() > 0.1


@pytest.mark.parametrize("start", [2, -1])
def test_learned_positions_outside_the_table_raise(start):
    with pytest.raises(ValueError, match="max_length=4"):
        L.LearnedPositions(4)(np.zeros((1, 3, 2), "float32"), start=start)


@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="Only TensorFlow traces dynamic lengths.")
def test_learned_positions_outside_the_table_raise_in_a_graph():
    import tensorflow as tf

    model = keras.Sequential([keras.Input((None, 2)), L.LearnedPositions(4)])
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"not in \[0, 4\)"):
        compile_function(model, [(None, None, 2)])(np.zeros((1, 5, 2), "float32"))


class PositionWrapper(keras.layers.Layer):
    """A user's layer, whose shape inference does not go through this library's base class."""

    def build(self, x_shape):
        self.positions = L.LearnedPositions(max_length=50)
        self.positions.build(x_shape)

    def call(self, x):
        return self.positions(x)


@pytest.mark.parametrize("create_layer", [lambda: L.LearnedPositions(max_length=50), PositionWrapper])
def test_learned_positions_build_with_dynamic_length(create_layer):
    model = keras.Sequential([keras.Input((None, 2)), create_layer()])
    assert model.output_shape == (None, None, 2)
    (table,) = model.get_weights()
    np.testing.assert_array_equal(convert_to_numpy(model(np.zeros((1, 7, 2), "float32")))[0], table[:7])
