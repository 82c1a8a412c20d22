"""Tests Keras's own `model.export(format="onnx")` with dynamic batch size and lengths."""

import keras
import numpy as np
import onnxruntime
import pytest

from keras_align import layers as L
from support.formulas import draw_normal


def apply_multi_head_attention(query, memory, grid):
    return [L.MultiHeadAttention(2)(memory, use_causal_mask=True), L.MultiHeadAttention(1)(query, memory)]


def apply_other_layers(query, memory, grid):
    single_query = query[:, 0]
    return [
        L.LayerNorm()(L.FeedForward(4)(L.LearnedPositions(16)(L.SinusoidalEncoding()(memory)))),
        L.ScaledDotProductAttention()(query, memory),
        L.BahdanauAttention(3)(query, memory),
        L.LuongAttention()(single_query, memory),
        L.MonotonicAttention(L.LuongAttention())(query, memory),
        L.SoftAttention(3)(single_query, memory),
        *L.SoftAttention(3, "scaled_dot")(query, grid, return_attention_scores=True),
        *L.SoftDTW()(query, memory, return_alignment=True),
    ]


def build_model(apply_layers):
    query_input = keras.Input((None, 4))
    memory_input = keras.Input((None, 4))
    grid_input = keras.Input((None, None, 4))
    # A `Dense` ends in a reshape, which tf2onnx merges with a following one.
    query = keras.layers.Dense(4)(query_input)
    memory = keras.layers.Dense(4)(keras.layers.Masking()(memory_input))
    grid = keras.layers.Dense(4)(grid_input)
    return keras.Model([query_input, memory_input, grid_input], [grid, *apply_layers(query, memory, grid)])


@pytest.mark.integration
@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="The other backends use other converters.")
@pytest.mark.parametrize(
    "apply_layers", [apply_multi_head_attention, pytest.param(apply_other_layers, marks=pytest.mark.slow)]
)
def test_onnx_export_matches_keras(apply_layers, tmp_path):
    keras.utils.set_random_seed(0)
    model = build_model(apply_layers)
    model([draw_normal(1, 2, 4), draw_normal(1, 3, 4), draw_normal(1, 2, 2, 4)])  # Keras exports only a called model
    model.export(tmp_path / "model.onnx", format="onnx", verbose=False)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    for batch_size, query_length, memory_length in [(3, 5, 11), (1, 2, 4)]:
        memory = draw_normal(batch_size, memory_length, 4)
        memory[0, -2:] = 0
        inputs = [draw_normal(batch_size, query_length, 4), memory, draw_normal(batch_size, 2, query_length, 4)]
        outputs = session.run(None, {spec.name: x for spec, x in zip(session.get_inputs(), inputs, strict=True)})
        for index, (actual, expected) in enumerate(zip(outputs, model(inputs), strict=True)):
            np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5, err_msg=f"output {index}")
