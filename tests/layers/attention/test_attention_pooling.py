import keras
import numpy as np
import pytest

from keras_align.errors import UserError
from keras_align.layers import AttentionPooling
from support.formulas import apply_attention_pooling, build_with_random_weights, draw_normal, make_length_mask


@pytest.mark.parametrize(
    "options", [{}, {"units": 5}, {"units": 5, "num_heads": 3}, {"num_heads": 6, "use_bias": False}]
)
def test_output_and_weights_equal_numpy(options):
    lengths = (4, 1, 3)
    x = draw_normal(3, 4, 6)
    layer = build_with_random_weights(AttentionPooling(**options), x)
    outputs = layer(x, x_mask=make_length_mask(*lengths), return_attention_scores=True)
    output, weights = map(keras.ops.convert_to_numpy, outputs)
    assert weights.shape == ((3, 4) if layer.num_heads == 1 else (3, layer.num_heads, 4))
    for row, length in enumerate(lengths):
        expected_output, expected_weights = apply_attention_pooling(layer, x[row, :length])
        np.testing.assert_allclose(output[row], expected_output, atol=1e-5)
        np.testing.assert_allclose(np.atleast_2d(weights[row])[:, :length], expected_weights, atol=1e-5)


@pytest.mark.parametrize("dtype", ["float32", "mixed_float16", "mixed_bfloat16"])
def test_fully_padded_row_gives_zeros(dtype):
    x = draw_normal(2, 3, 4)
    x[1, 0] = np.nan
    layer = AttentionPooling(num_heads=2, dtype=dtype)
    for output in layer(x, x_mask=make_length_mask(3, 0), return_attention_scores=True):
        values = keras.ops.convert_to_numpy(keras.ops.cast(output, "float32"))
        assert values[0].all()
        assert not values[1].any()


def test_output_has_no_mask():
    class MaskRecorder(keras.Layer):
        def call(self, x, mask=None):
            received_masks.append(mask)
            return x

    received_masks = []
    embeddings = keras.layers.Embedding(5, 4, mask_zero=True)(np.array([[1, 2, 0]]))
    for output in AttentionPooling()(embeddings, return_attention_scores=True):
        MaskRecorder()(output)
    assert received_masks
    assert all(mask is None for mask in received_masks)


def test_seed_determines_the_dropout_of_the_weights():
    def pool_in_training(seed):
        layer = AttentionPooling(dropout=0.5, kernel_initializer="zeros", seed=seed)
        output, weights = layer(np.eye(64, dtype="float32")[None], return_attention_scores=True, training=True)
        np.testing.assert_allclose(keras.ops.convert_to_numpy(weights), 1 / 64)
        return keras.ops.convert_to_numpy(output)

    output = pool_in_training(seed=1)
    assert set(output.ravel()) == {0, 2 / 64}
    np.testing.assert_array_equal(output, pool_in_training(seed=1))
    assert not np.array_equal(output, pool_in_training(seed=2))


def test_weight_arguments_apply_after_a_config_round_trip():
    original = AttentionPooling(
        units=3,
        num_heads=2,
        kernel_initializer=keras.initializers.Constant(2),
        bias_initializer="ones",
        kernel_regularizer=keras.regularizers.L2(1),
        bias_regularizer=keras.regularizers.L1(10),
        kernel_constraint="non_neg",
        bias_constraint="unit_norm",
    )
    layer = AttentionPooling.from_config(original.get_config())
    layer(draw_normal(1, 5, 4))
    assert keras.ops.convert_to_numpy(sum(layer.losses)) == (4 * 3 + 3 * 2) * 2**2 + 3 * 10
    constraint_names = {weight.name: type(weight.constraint).__name__ for weight in layer.weights}
    assert constraint_names == {"query": "NonNeg", "kernel": "NonNeg", "bias": "UnitNorm"}


def test_unseeded_initializer_draws_independent_weights():
    layer = AttentionPooling(num_heads=4, kernel_initializer=keras.initializers.RandomNormal())
    layer(draw_normal(1, 2, 4))
    assert not np.allclose(layer.query.numpy(), layer.key.kernel.numpy())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"units": 0}, "units=0"),
        ({"num_heads": 0}, "num_heads=0"),
        ({"num_heads": 3}, r"divisible by `num_heads`. Received: x.shape=\(1, 2, 4\), num_heads=3"),
        ({"dropout": 1.0}, "dropout=1.0"),
        ({"use_bias": False, "bias_regularizer": "l2"}, "require `use_bias=True`"),
    ],
)
def test_invalid_arguments_raise(options, message):
    with pytest.raises(UserError, match=message):
        AttentionPooling(**options)(draw_normal(1, 2, 4))
