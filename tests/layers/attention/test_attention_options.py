"""`MultiHeadAttention`'s position encodings, grouped queries and window, and its Keras arguments."""

import math

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keras_align import layers as L
from keras_align.errors import UserError
from keras_align.ops.positions import compute_alibi_slopes, compute_relative_buckets
from support.autodiff import convert_to_numpy
from support.formulas import apply_dense, build_with_random_weights, draw_normal, make_length_mask, softmax

HEAD_COUNT = 6
KEY_DIM = 4
VALUE_DIM = 3
ALIBI_SLOPES = 2.0 ** -np.array([2, 4, 6, 8, 1, 3])


def find_bucket(distance, bidirectional, bucket_count=32, max_distance=128):
    """T5's bucket, found in exact integer arithmetic."""
    side_count = bucket_count // 2 if bidirectional else bucket_count
    offset = side_count if bidirectional and distance > 0 else 0
    magnitude = abs(distance) if bidirectional else max(-distance, 0)
    exact_count = side_count // 2
    if magnitude < exact_count:
        return offset + magnitude
    log_count = side_count - exact_count
    reached_steps = [
        step
        for step in range(log_count)
        if magnitude**log_count * exact_count**step >= max_distance**step * exact_count**log_count
    ]
    return offset + exact_count + max(reached_steps)


def rotate(x, max_wavelength=10000):
    """Multiplies each channel pair of `x` (T, d), as a complex number, by its unit phasor."""
    real, imaginary = np.split(x, 2, -1)
    angles = np.arange(len(x))[:, None] / max_wavelength ** (np.arange(real.shape[-1]) / real.shape[-1])
    rotated = (real + 1j * imaginary) * np.exp(1j * angles)
    return np.concatenate([rotated.real, rotated.imag], -1)


def project_heads(layer, x):
    """Returns the queries, keys and values of each query head."""
    group_size = HEAD_COUNT // (layer.num_key_value_heads or HEAD_COUNT)
    if group_size == 1:
        heads = np.split(apply_dense(layer.query_key_value, x), HEAD_COUNT, -1)
        return [np.split(head, [KEY_DIM, 2 * KEY_DIM], -1) for head in heads]
    queries = np.split(apply_dense(layer.query, x), HEAD_COUNT, -1)
    groups = np.split(apply_dense(layer.key_value, x), layer.num_key_value_heads, -1)
    return [(queries[head], *np.split(groups[head // group_size], [KEY_DIM], -1)) for head in range(HEAD_COUNT)]


def compute_expected_output(layer, x, causal):
    """Returns the output for one unpadded sequence (T, D)."""
    distances = np.arange(len(x)) - np.arange(len(x))[:, None]
    is_visible = (abs(distances) < (layer.sliding_window or math.inf)) & ((distances <= 0) | (not causal))
    heads = []
    for head, (queries, keys, values) in enumerate(project_heads(layer, x.astype(np.float64))):
        if layer.position_encoding == "rotary":
            queries = rotate(queries, layer.rotary_max_wavelength)
            keys = rotate(keys, layer.rotary_max_wavelength)
        scores = queries @ keys.T * (layer.attention_scale or KEY_DIM**-0.5)
        if layer.position_encoding == "alibi":
            scores -= ALIBI_SLOPES[head] * abs(distances)
        if layer.position_encoding == "relative":
            buckets = [[find_bucket(distance, not causal) for distance in row] for row in distances.tolist()]
            scores += layer.relative_bias.get_weights()[0][buckets, head]
        heads.append(softmax(np.where(is_visible, scores, -np.inf)) @ values)
    return apply_dense(layer.combine, np.concatenate(heads, -1))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    "position_options",
    [
        {},
        {"position_encoding": "rotary"},
        {"position_encoding": "rotary", "rotary_max_wavelength": 50},
        {"position_encoding": "relative"},
        {"position_encoding": "alibi"},
    ],
    ids=str,
)
@settings(max_examples=4)
@given(
    num_key_value_heads=st.sampled_from([None, 1, 2, 3, 6]),
    sliding_window=st.sampled_from([None, 1, 3, 50]),
    attention_scale=st.sampled_from([None, 1.0]),
    use_bias=st.booleans(),
)
def test_padded_batch_matches_numpy(position_options, causal, **options):
    lengths = (20, 5)
    mask = make_length_mask(*lengths)
    x = 0.5 * draw_normal(2, 20, 5)
    layer = L.MultiHeadAttention(HEAD_COUNT, KEY_DIM, VALUE_DIM, **position_options, **options)
    build_with_random_weights(layer, x)
    x[~mask] = np.nan
    output = convert_to_numpy(layer(x, query_mask=mask, use_causal_mask=causal))
    for row, length in enumerate(lengths):
        expected = compute_expected_output(layer, x[row, :length], causal)
        np.testing.assert_allclose(output[row, :length], expected, atol=1e-5)


@pytest.mark.parametrize("bidirectional", [False, True])
@pytest.mark.parametrize(("bucket_count", "max_distance"), [(32, 128), (4, 3), (11, 40)])
def test_relative_buckets_match_exact_arithmetic(bidirectional, bucket_count, max_distance):
    distances = np.arange(-150, 151, dtype=np.int32)
    buckets = compute_relative_buckets(distances, bucket_count, max_distance, bidirectional)
    expected = [find_bucket(distance, bidirectional, bucket_count, max_distance) for distance in distances.tolist()]
    assert convert_to_numpy(buckets).tolist() == expected


@pytest.mark.parametrize(("head_count", "exponents"), [(1, [8]), (3, [4, 8, 2]), (8, range(1, 9))])
def test_alibi_slopes_match_the_paper(head_count, exponents):
    np.testing.assert_allclose(compute_alibi_slopes(head_count), 2.0 ** -np.array(exponents))


@pytest.mark.parametrize("is_cross_attention", [False, True])
@pytest.mark.parametrize("group_count", [1, 2])
def test_grouped_queries_match_keras(is_cross_attention, group_count):
    query = 0.5 * draw_normal(2, 3, 8)
    memory = 0.5 * draw_normal(2, 7, 6) if is_cross_attention else query
    inputs = (query, memory) if is_cross_attention else (query,)
    layer = build_with_random_weights(L.MultiHeadAttention(4, 5, num_key_value_heads=group_count), *inputs)
    query_weights = [weight.reshape(*weight.shape[:-1], 4, 5) for weight in layer.query.get_weights()]
    key_value_weights = [
        weight.reshape(*weight.shape[:-1], group_count, 10) for weight in layer.key_value.get_weights()
    ]
    key_weights = [weight[..., :5] for weight in key_value_weights]
    value_weights = [weight[..., 5:] for weight in key_value_weights]
    kernel, bias = layer.combine.get_weights()
    reference = keras.layers.GroupQueryAttention(5, 4, group_count)
    reference(query, memory)
    reference.set_weights([*query_weights, *key_weights, *value_weights, kernel.reshape(4, 5, 8), bias])

    options = {"use_causal_mask": not is_cross_attention, "return_attention_scores": True}
    expected_outputs = convert_to_numpy(reference(query, memory, **options))
    for actual, expected in zip(convert_to_numpy(layer(*inputs, **options)), expected_outputs, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_grouped_queries_shrink_the_cache():
    layer = L.MultiHeadAttention(4, num_key_value_heads=2)
    layer.build((None, None, 12))
    assert tuple(layer.create_cache(5, max_length=7).keys.shape) == (5, 2, 7, 3)


def test_grouped_cross_attention_step_infers_the_beam_count():
    query = draw_normal(2, 3, 8)
    memory = keras.ops.convert_to_tensor(draw_normal(2, 7, 6))
    mask = make_length_mask(7, 4)
    layer = build_with_random_weights(L.MultiHeadAttention(4, num_key_value_heads=2), query, memory)
    output, _ = layer.step_cross_attention(query.reshape(6, 8), layer.project_memory(memory, mask))
    expected = convert_to_numpy(layer(query, memory, memory_mask=mask))
    np.testing.assert_allclose(convert_to_numpy(output), expected.reshape(6, 8), atol=1e-5)


@pytest.mark.parametrize(
    "options", [{"position_encoding": "rotary"}, {"position_encoding": "relative"}, {"sliding_window": 2}], ids=str
)
def test_position_options_on_cross_attention_raise(options):
    with pytest.raises(UserError, match=f"`{next(iter(options))}` applies only to self-attention"):
        L.MultiHeadAttention(2, **options)(draw_normal(1, 2, 8), draw_normal(1, 3, 8))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"position_encoding": "rope"}, "position_encoding='rope'"),
        ({"position_encoding": "rotary", "key_dim": 3}, "key_dim=3"),
        ({"rotary_max_wavelength": 500}, "rotary_max_wavelength=500"),
        ({"num_key_value_heads": 3}, "num_heads=4, num_key_value_heads=3"),
        ({"num_key_value_heads": 0}, "num_key_value_heads=0"),
        ({"sliding_window": 0}, "sliding_window=0"),
        ({"sliding_window": True}, "sliding_window=True"),
        ({"attention_scale": 0.0}, "attention_scale=0.0"),
        ({"use_bias": False, "bias_regularizer": "l2"}, "`bias_regularizer` needs `use_bias=True`"),
        ({"kernel_initializer": "glorot"}, "kernel_initializer='glorot'"),
        ({"kernel_regularizer": 0.1}, "kernel_regularizer=0.1"),
    ],
    ids=str,
)
def test_invalid_options_raise(options, message):
    with pytest.raises(UserError, match=message):
        L.MultiHeadAttention(4, **options)(draw_normal(1, 2, 8))


def test_relative_bias_for_another_head_count_raises():
    with pytest.raises(UserError, match="position_encoding.num_heads=2, num_heads=4"):
        L.MultiHeadAttention(4, position_encoding=L.RelativePositionBias(2))
