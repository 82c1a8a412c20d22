"""Compares `MultiHeadAttention` with `keras.layers.MultiHeadAttention`, and tests its masks."""

import keras
import numpy as np
import pytest

from keras_align import layers as L
from keras_align.errors import UserError
from support.autodiff import convert_to_numpy
from support.formulas import build_with_random_weights, draw_normal, make_length_mask

HEAD_COUNT = 3
MEMORY_MASK = make_length_mask(7, 4)
QUERY_MASK = make_length_mask(1, 3)


def split_fused_weights(dense, split_indices):
    """Returns the kernel and bias of each projection in `dense`, in the layout of Keras's layer."""
    kernel, bias = (weight.reshape(*weight.shape[:-1], HEAD_COUNT, -1) for weight in dense.get_weights())
    pairs = zip(np.split(kernel, split_indices, axis=-1), np.split(bias, split_indices, axis=-1), strict=True)
    return [weight for pair in pairs for weight in pair]


@pytest.mark.parametrize("is_cross_attention", [False, True])
def test_matches_keras_with_unequal_key_and_value_widths(is_cross_attention):
    query = draw_normal(2, 3, 8)
    memory = draw_normal(2, 7, 6) if is_cross_attention else query
    memory_mask = MEMORY_MASK if is_cross_attention else QUERY_MASK
    inputs = (query, memory) if is_cross_attention else (query,)
    memory_length = memory.shape[1]
    options = {
        "query_mask": QUERY_MASK,
        "attention_mask": np.tile(np.arange(memory_length) != 1, (2, 3, 1)),
        "use_causal_mask": not is_cross_attention,
        "return_attention_scores": True,
    }
    layer = build_with_random_weights(L.MultiHeadAttention(HEAD_COUNT, key_dim=4, value_dim=5), *inputs)
    if is_cross_attention:
        projection_weights = split_fused_weights(layer.query, []) + split_fused_weights(layer.key_value, [4])
    else:
        projection_weights = split_fused_weights(layer.query_key_value, [4, 8])
    output_kernel, output_bias = layer.combine.get_weights()
    reference = keras.layers.MultiHeadAttention(HEAD_COUNT, key_dim=4, value_dim=5)
    reference.build(query.shape, memory.shape)
    reference.set_weights([*projection_weights, output_kernel.reshape(HEAD_COUNT, 5, 8), output_bias])

    output, weights = convert_to_numpy(layer(*inputs, memory_mask=memory_mask, **options))
    expected_output, expected_weights = convert_to_numpy(reference(query, memory, value_mask=memory_mask, **options))
    np.testing.assert_allclose(output[QUERY_MASK], expected_output[QUERY_MASK], atol=1e-4)
    np.testing.assert_allclose(
        weights.swapaxes(1, 2)[QUERY_MASK], expected_weights.swapaxes(1, 2)[QUERY_MASK], atol=1e-5
    )


def test_attention_mask_can_differ_between_heads():
    attention_mask = np.tile(np.arange(7) < np.array([2, 6])[:, None, None], (2, 1, 3, 1))
    _, weights = L.MultiHeadAttention(2)(
        draw_normal(2, 3, 8),
        draw_normal(2, 7, 6),
        attention_mask=attention_mask,
        memory_mask=MEMORY_MASK,
        return_attention_scores=True,
    )
    np.testing.assert_array_equal(convert_to_numpy(weights) > 0, attention_mask & MEMORY_MASK[:, None, None])


@pytest.mark.parametrize(
    "masks",
    [
        {"query_mask": MEMORY_MASK},
        {"memory_mask": MEMORY_MASK},
        {"attention_mask": MEMORY_MASK[:, None]},
        {"attention_mask": MEMORY_MASK[:, None, None]},
    ],
)
def test_every_mask_hides_non_finite_padding_in_self_attention(masks):
    x = draw_normal(2, 7, 8)
    layer = build_with_random_weights(L.MultiHeadAttention(2), x)
    expected = convert_to_numpy(layer(x[1:, :4]))
    x[1, 4:] = [[-1e10], [np.inf], [np.nan]]
    np.testing.assert_allclose(convert_to_numpy(layer(x, **masks))[1:, :4], expected, atol=1e-5)


def test_decoding_step_ignores_non_finite_padding():
    query = draw_normal(2, 1, 8)
    memory = draw_normal(2, 7, 6)
    layer = build_with_random_weights(L.MultiHeadAttention(2), query, memory)
    expected = convert_to_numpy(layer(query[1:], memory[1:, :4]))
    memory[1, 4:] = [[-1e10], [np.inf], [np.nan]]
    projected_memory = layer.project_memory(keras.ops.convert_to_tensor(memory), MEMORY_MASK)
    output, _ = layer.step_cross_attention(query[:, 0], projected_memory)
    np.testing.assert_allclose(convert_to_numpy(output)[1], expected[0, 0], atol=1e-5)


@pytest.mark.parametrize(
    ("name", "shape"),
    [("memory_mask", (3, 7)), ("memory_mask", (2, 1)), ("attention_mask", (2, 7)), ("attention_mask", (2, 3, 7, 7))],
)
def test_mask_of_wrong_shape_raises(name, shape):
    with pytest.raises(UserError, match=rf"{name}.shape=\({shape[0]}, {shape[1]}"):
        L.MultiHeadAttention(2)(draw_normal(2, 7, 8), **{name: np.ones(shape, bool)})


def test_invalid_arguments_raise():
    with pytest.raises(UserError, match=r"query.shape\[-1\]=8, num_heads=3"):
        L.MultiHeadAttention(3)(draw_normal(1, 2, 8))
    with pytest.raises(UserError, match="num_heads=0"):
        L.MultiHeadAttention(0)
