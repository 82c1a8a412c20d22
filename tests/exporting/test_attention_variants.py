"""Searches with each attention variant give Keras's results in every format, whether or not ONNX fuses the variant."""

import keras
import numpy as np
import onnx_ir
import pytest

import keras_align as ka
from support.block_formulas import perturb_weights
from support.conformance.inputs import VOCABULARY_SIZE, make_padded_ids
from support.runtimes import run_export

SOURCE_LENGTHS = np.array([9, 2, 5], np.int32)
SOURCE = make_padded_ids(SOURCE_LENGTHS, 9)
MAX_LENGTH = 7
T5_STYLE = {
    "position_encoding": "relative",
    "attention_scale": 1.0,
    "use_bias": False,
    "key_dim": 8,
    "normalization": "rms",
    "gated_feed_forward": True,
    "activation": "gelu_tanh",
}
# The builder's options, and how many of its three attention layers ONNX fuses. The alignment's is never fused.
VARIANTS = {
    "t5-style": (T5_STYLE, 2),
    "window": ({"sliding_window": 2}, 2),
    "alibi-window": ({"position_encoding": "alibi", "sliding_window": 3, "value_dim": 8}, 2),
    "odd-width": ({"value_dim": 3}, 0),
    "rotary": ({"position_encoding": "rotary"}, 0),
    "grouped-relative": ({"num_key_value_heads": 2, "position_encoding": "relative"}, 0),
    "multi-query-rotary": ({"num_key_value_heads": 1, "position_encoding": "rotary", "sliding_window": 2}, 0),
}


def build_model(options):
    keras.utils.set_random_seed(0)
    size = ka.models.Size(width=16, num_layers=1, intermediate_dim=12, num_heads=4)
    model = ka.models.build("transformer", VOCABULARY_SIZE, size, **options)
    perturb_weights(model)
    return model


def assert_equal_results(actual, expected):
    length = expected["ids"].shape[-1]
    np.testing.assert_array_equal(actual["ids"][..., :length], expected["ids"])
    np.testing.assert_allclose(actual["log_probs"], expected["log_probs"], atol=1e-4)


def assert_onnx_search_equals_keras(variant, beam_size, directory, formats):
    options, fused_count = VARIANTS[variant]
    model = build_model(options)
    expected = model.generate(SOURCE, beam_size=beam_size, max_length=MAX_LENGTH)
    assert expected["lengths"].max() > 3  # beyond every window
    paths = ka.export(model, directory, formats, beam_size=beam_size, max_length=MAX_LENGTH)
    assert_equal_results(run_export(directory, "onnx", {"source": SOURCE}), expected)
    onnx_model = onnx_ir.load(paths["onnx"])
    assert sum(node.op_type == "Attention" for node in onnx_model.graph.all_nodes()) == fused_count
    if fused_count:  # the encoder's and the decoder's projection are each stored once
        shapes = [value.const_value.shape for graph in onnx_model.graphs() for value in graph.initializers.values()]
        assert shapes.count(tuple(model.decoder.blocks[0].self_attention.query_key_value.kernel.shape)) == 2
    return expected


@pytest.mark.integration
def test_onnx_fuses_t5_style_attention(tmp_path):
    assert_onnx_search_equals_keras("t5-style", 3, tmp_path, ["onnx"])


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
def test_greedy_onnx_search_equals_keras(variant, tmp_path):
    assert_onnx_search_equals_keras(variant, 1, tmp_path, ["onnx"])


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["alibi-window", "grouped-relative", "multi-query-rotary"])
def test_xla_search_equals_the_dynamic_search(variant):
    model = build_model(VARIANTS[variant][0])
    options = {"beam_size": 3, "max_length": MAX_LENGTH}
    assert_equal_results(model.generate(SOURCE, jit_compile=True, **options), model.generate(SOURCE, **options))


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
def test_beam_search_equals_keras_in_every_format(variant, tmp_path):
    expected = assert_onnx_search_equals_keras(variant, 3, tmp_path, ["onnx", "litert", "saved_model"])
    assert_equal_results(run_export(tmp_path, "litert", {"source": SOURCE}), expected)
    inputs = {"source": SOURCE, "source_length": SOURCE_LENGTHS}
    assert_equal_results(run_export(tmp_path, "saved_model", inputs, "ids"), expected)
