"""Tests the mechanisms that every layer inherits, on layers and subclasses such as a user would write."""

import re

import keras
import numpy as np
import pytest
from keras import ops

from keras_align import layers as L
from keras_align.errors import UserError
from keras_align.layers import call_inputs
from keras_align.layers.base import Layer, declare_inputs
from support.autodiff import compute_gradients, convert_to_numpy
from support.formulas import build_with_random_weights, draw_normal, make_length_mask

X = draw_normal(3, 5, 8)
MASK = make_length_mask(5, 3, 2)
PADDED_X = np.where(MASK[..., None], X, np.resize(np.float32([-1e10, np.inf, np.nan]), 8))


def save_and_load(model, directory):
    model.save(directory / "model.keras")
    return keras.saving.load_model(directory / "model.keras")


def assert_valid_positions_match_unpadded(output, function):
    output = convert_to_numpy(output)
    for row, length in enumerate(MASK.sum(axis=1)):
        expected = convert_to_numpy(function(X[row : row + 1, :length]))
        np.testing.assert_allclose(output[row, :length], expected[0], atol=1e-5)


@keras.saving.register_keras_serializable(package="test_base")
class SelfAttentionWithResidual(L.MultiHeadAttention):
    """Overrides `call` without Keras's `mask` argument."""

    def build(self, query_shape):
        super().build(query_shape)

    def call(self, query, query_mask=None):
        return super().call(query, query_mask=query_mask) + query


@keras.saving.register_keras_serializable(package="test_base")
class ForwardsCallArguments(L.MultiHeadAttention):
    def build(self, query_shape):
        super().build(query_shape)

    def call(self, query, **kwargs):
        return 2 * super().call(query, **kwargs)


@pytest.mark.parametrize("mask", [MASK, MASK.astype("int32"), MASK.astype("float32"), MASK.tolist()])
@pytest.mark.parametrize("mask_name", ["query_mask", "mask"])
def test_explicit_mask_propagates(mask_name, mask):
    first = L.MultiHeadAttention(2)
    second = L.MultiHeadAttention(2)
    output = second(first(PADDED_X, **{mask_name: mask}))
    assert_valid_positions_match_unpadded(output, lambda x: second(first(x)))


@pytest.mark.parametrize("first_class", [L.MultiHeadAttention, SelfAttentionWithResidual, ForwardsCallArguments])
def test_explicit_mask_reaches_keras_layers_in_saved_and_cloned_models(first_class, tmp_path):
    x = keras.Input((None, 8))
    mask = keras.Input((None,), dtype="bool")
    first = first_class(2)
    norm = L.LayerNorm()
    model = keras.Model([x, mask], keras.layers.GlobalAveragePooling1D()(norm(first(x, query_mask=mask))))
    clone = keras.models.clone_model(model)
    clone.set_weights(model.get_weights())
    expected = convert_to_numpy(norm(first(X[1:2, :3]))).mean(axis=1)
    for candidate in (model, clone, save_and_load(model, tmp_path)):
        np.testing.assert_allclose(convert_to_numpy(candidate([X, MASK]))[1:2], expected, atol=1e-5)


@pytest.mark.parametrize("mask_name", ["query_mask", "mask"])
def test_explicit_mask_replaces_implicit_mask(mask_name):
    first = L.MultiHeadAttention(2)
    second = L.MultiHeadAttention(2)
    x_with_full_mask = keras.layers.Masking()(X)
    output = second(first(x_with_full_mask, **{mask_name: MASK}))
    assert_valid_positions_match_unpadded(output, lambda x: second(first(x)))


@pytest.mark.parametrize("create_layer", [L.LayerNorm, lambda: L.FeedForward(4), lambda: L.MultiHeadAttention(2)])
def test_non_finite_padding_does_not_change_gradients(create_layer):
    layer = build_with_random_weights(create_layer(), X)

    def compute_loss(x, *weights):
        output, _ = layer.stateless_call(list(weights), [], x, mask=MASK, training=True)
        return ops.where(MASK[..., None], ops.square(output), 0.0)

    actual = convert_to_numpy(compute_gradients(compute_loss, PADDED_X, *layer.get_weights()))
    expected = convert_to_numpy(compute_gradients(compute_loss, X, *layer.get_weights()))
    for actual_gradient, expected_gradient in zip(actual, expected, strict=True):
        np.testing.assert_allclose(actual_gradient, expected_gradient, atol=1e-5, equal_nan=False)


def test_ordinary_padding_keeps_its_outputs():
    layer = L.SinusoidalEncoding()
    np.testing.assert_array_equal(convert_to_numpy(layer(X, mask=MASK)), convert_to_numpy(layer(X)))


def test_sublayers_and_decoding_steps_do_not_sanitize(monkeypatch):
    sanitized_tensors = []
    monkeypatch.setattr(call_inputs, "sanitize_padding", lambda x, mask: sanitized_tensors.append(x) or x + 0)
    L.TransformerEncoderBlock(2, 4)(X, x_mask=MASK)
    assert len(sanitized_tensors) == 1

    blocks = [L.TransformerDecoderBlock(2, 4)]
    decoder = L.TransformerDecoder(L.TokenEmbedding(10, 8), blocks, L.SinusoidalEncoding())
    decoder.build((3, 1), X.shape)
    context, state = decoder.start(ops.convert_to_tensor(X), ops.convert_to_tensor(MASK))
    decoder.step(ops.ones((3,), "int32"), 0, context, state)
    assert len(sanitized_tensors) == 1


class BoxScale(Layer):
    @declare_inputs(x="B N D | B D", boxes="B N 4", scale="B? N")
    def call(self, x, boxes=None, scale=None, x_mask=None):
        return x if boxes is None else boxes


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("x", (3, 5, 8, 1), "`x` must have shape (B, N, D) or (B, D)."),
        ("boxes", (3, 5, 2), "`boxes` must have shape (B, N, 4)."),
        ("boxes", (2, 5, 4), "`boxes` must have shape (B, N, 4) with B=3, as in `x`."),
        ("scale", (2, 5), "`scale` must have shape (B or 1, N) with B=3, as in `x`."),
        ("x_mask", (5,), "`x_mask` must have shape (B, N)."),
        ("x_mask", (3, 1), "`x_mask` must have shape (B, N) with N=5, as in `x`."),
    ],
)
@pytest.mark.parametrize("is_built", [False, True])
def test_shape_mismatch_names_the_argument(name, shape, message, is_built):
    layer = BoxScale()
    if is_built:
        layer(X, scale=np.ones((1, 5), "float32"))
    arguments = {"x": X, name: np.ones(shape, "float32")}
    with pytest.raises(UserError, match=re.escape(f"{message} Received: {name}.shape={shape}")):
        layer(**arguments)


def test_mask_applies_to_inputs_with_the_same_leading_axes():
    boxes = BoxScale()(X, PADDED_X[..., :4], x_mask=MASK)
    np.testing.assert_array_equal(convert_to_numpy(boxes), X[..., :4] * MASK[..., None])


def test_compute_output_shape_builds_and_keeps_dynamic_axes():
    assert L.FeedForward(4).compute_output_shape((None, None, 8)) == (None, None, 8)
    assert L.TokenEmbedding(10, 8).compute_output_shape(input_shape=(2, None)) == (2, None, 8)
    assert L.BahdanauAttention(3).compute_output_shape((2, 4), memory_shape=(2, None, 6)) == (2, 6)
    assert L.SoftDTW().compute_output_shape((2, 4, 3), (2, 5, 3)) == (2,)


@pytest.mark.filterwarnings("ignore:Layer 'time_distributed")  # Keras 3.16 drops the mask after applying it
def test_time_distributed_applies_the_mask():
    layer = L.MultiHeadAttention(2)
    wrapper = keras.layers.TimeDistributed(layer)
    assert wrapper(keras.Input((3, None, 8))).shape == (None, 3, None, 8)
    assert_valid_positions_match_unpadded(wrapper(PADDED_X[None], mask=MASK[None])[0], layer)
    sequence_mask = np.array([[True, False, True]])
    output = convert_to_numpy(wrapper(X[None], mask=sequence_mask))
    np.testing.assert_allclose(output[sequence_mask], convert_to_numpy(layer(X[::2])), atol=1e-5)


@keras.saving.register_keras_serializable(package="test_base")
class ForwardsKeywords(L.TransformerEncoderBlock):
    def __init__(self, width, **kwargs):
        super().__init__(num_heads=2, intermediate_dim=width, **kwargs)


@keras.saving.register_keras_serializable(package="test_base")
class ForwardsEverything(L.TransformerEncoderBlock):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, norm_first=False, **kwargs)


@keras.saving.register_keras_serializable(package="test_base")
class TransformsArgument(L.MultiHeadAttention):
    def __init__(self, num_heads):
        super().__init__(2 * num_heads)


@pytest.mark.parametrize(
    "create_layer",
    [lambda: ForwardsKeywords(4, norm_first=False), lambda: ForwardsEverything(2, 4), lambda: TransformsArgument(1)],
)
def test_subclass_reloads_with_the_same_outputs(create_layer, tmp_path):
    model = keras.Sequential([keras.Input((None, 8)), create_layer()])
    reloaded = save_and_load(model, tmp_path)
    np.testing.assert_array_equal(convert_to_numpy(reloaded(X)), convert_to_numpy(model(X)))


def test_config_without_mask_arguments_loads_in_a_new_process():
    keras.utils.clear_session(free_memory=False)
    tokens = keras.Input((None,), dtype="int32")
    embeddings = keras.layers.Embedding(9, 8, mask_zero=True)(tokens)
    model = keras.Model(
        tokens, [L.LayerNorm(name="norm")(embeddings), keras.layers.GlobalAveragePooling1D()(embeddings)]
    )
    config = model.get_config()
    (norm_config,) = (layer for layer in config["layers"] if layer["name"] == "norm")
    norm_config["inbound_nodes"][0]["kwargs"] = {}  # as version 0.1 stored it
    keras.utils.clear_session(free_memory=False)  # resets the generated names
    assert keras.Model.from_config(config).output_shape == [(None, None, 8), (None, 8)]


def test_config_has_the_current_attribute_values():
    layer = L.MonotonicAttention(L.LuongAttention())
    layer.mode = "hard"
    assert L.MonotonicAttention.from_config(layer.get_config()).mode == "hard"


@pytest.mark.filterwarnings("ignore:.*quantize")
@pytest.mark.parametrize(("mode", "tolerance"), [("int8", 0.02), ("int4", 0.3)])
@pytest.mark.slow
def test_quantized_model_is_accurate_and_reloads(mode, tolerance, tmp_path):
    keras.utils.set_random_seed(0)
    x = keras.Input((None, 8))
    hidden = L.FeedForward(16)(L.MultiHeadAttention(2)(x) + x)
    model = keras.Model(x, L.BahdanauAttention(4)(hidden, hidden))
    expected = convert_to_numpy(model(X))
    model.quantize(mode)
    actual = convert_to_numpy(model(X))
    assert 0 < np.linalg.norm(actual - expected) < tolerance * np.linalg.norm(expected)
    np.testing.assert_array_equal(convert_to_numpy(save_and_load(model, tmp_path)(X)), actual)
