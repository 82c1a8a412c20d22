"""Exports contain no operation that requires an accelerator. The tests only report a GPU to Keras, and use none."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_align as ka
from support.conformance import build_all_layers_model
from support.cpp_loader import list_nodes, read_meta_graph
from support.served_models import SEARCH_OPTIONS

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("mock_gpu")]


@pytest.fixture
def mock_gpu(monkeypatch):
    list_real_devices = tf.config.list_logical_devices

    def list_devices(device_type=None):
        if device_type == "GPU":
            return [tf.config.LogicalDevice("/device:GPU:0", "GPU")]
        return list_real_devices(device_type)

    monkeypatch.setattr(tf.config, "list_logical_devices", list_devices)


def find_accelerator_operations(graph_def):
    def requires_accelerator(node):
        return node.op.startswith(("Cudnn", "Xla")) or "GPU" in node.device or node.attr["_XlaMustCompile"].b

    return {node.op for node in list_nodes(graph_def) if requires_accelerator(node)}


def trace_model(model):
    specs = [tf.TensorSpec(x.shape, x.dtype) for x in model.inputs]
    function = tf.function(lambda *inputs: model(keras.tree.pack_sequence_as(model.input, inputs)), autograph=False)
    return function.get_concrete_function(*specs).graph.as_graph_def()


def test_no_library_layer_selects_an_accelerator_operation():
    assert not find_accelerator_operations(trace_model(build_all_layers_model()))


def test_stock_lstm_that_trains_with_cudnn_exports_without_it(tmp_path):
    x = keras.Input((None, 3))
    model = keras.Model(x, keras.layers.Bidirectional(keras.layers.LSTM(4))(x))
    paths = ka.export(model, tmp_path, ["saved_model", "onnx"])
    assert not find_accelerator_operations(read_meta_graph(paths["saved_model"]).graph_def)
    assert any(name.startswith("CudnnRNN") for name in find_accelerator_operations(trace_model(model)))


def test_model_that_trained_and_generated_under_xla_exports_without_it(tmp_path):
    keras.utils.set_random_seed(0)
    embedding = ka.layers.TokenEmbedding(12, 8)
    source = keras.Input((None,), dtype="int32", name="source")
    decoder = ka.layers.TransformerDecoder(embedding, [ka.layers.TransformerDecoderBlock(2, 8, dropout=0.0)], None)
    model = ka.Seq2Seq(keras.Model(source, embedding(source)), decoder, search=SEARCH_OPTIONS)
    ids = np.int32([[5, 6, 2]])
    model.compile("sgd", jit_compile=True)
    model.train_on_batch([ids, ids], ids)
    assert model.jit_compile
    assert model.generate(ids, jit_compile=True)["lengths"] > 0
    paths = ka.export(model, tmp_path)
    assert list(paths) == ["saved_model", "onnx", "litert"]
    assert not find_accelerator_operations(read_meta_graph(paths["saved_model"]).graph_def)
