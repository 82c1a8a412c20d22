import collections
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import onnx
import onnx_ir
import pytest

import keras_align as ka
from keras_align.runtime.sessions import OnnxSession
from support.export_models import build_classifier
from support.runtimes import run_export

pytestmark = pytest.mark.integration


class DecoderWithoutCache(ka.layers.Decoder):
    def build(self, tokens_shape, memory_shape):
        self.attention = ka.layers.MultiHeadAttention(2, key_dim=3, value_dim=5)
        self.attention.build((None, None, 8), memory_shape)

    def call(self, tokens, memory, memory_mask=None, training=None):
        return self.attention(self.embedding(tokens), memory, memory_mask=memory_mask)

    def start(self, memory, mask, max_length=None):
        return self.attention.project_memory(memory, mask), ()

    def step(self, token, index, context, state):
        features, alignment = self.attention.step_cross_attention(self.embedding(token), context)
        return features, state, alignment


@pytest.mark.parametrize(("beam_size", "norm_first"), [pytest.param(1, True, marks=pytest.mark.slow), (3, False)])
def test_each_attention_but_the_alignment_is_one_operator(tmp_path, beam_size, norm_first):
    keras.utils.set_random_seed(0)
    model = ka.models.build("transformer", 20, width=8, num_layers=2, num_heads=2, norm_first=norm_first)
    path = ka.export(model, tmp_path, ["onnx"], beam_size=beam_size)["onnx"]
    op_counts = collections.Counter(node.op_type for node in onnx_ir.load(path).graph.all_nodes())
    assert (op_counts["Attention"], op_counts["Softmax"]) == (5, 1)


@pytest.mark.parametrize(
    ("variant", "projection_count"),
    [
        pytest.param("static length", 2, marks=pytest.mark.slow),
        pytest.param("shared block", 2, marks=pytest.mark.slow),
        pytest.param("scores only", 3, marks=pytest.mark.slow),
        ("custom decoder", 1),
    ],
)
def test_composed_attention_stores_each_projection_once(tmp_path, variant, projection_count):
    keras.utils.set_random_seed(0)
    embedding = ka.layers.TokenEmbedding(20, 8)
    source = keras.Input((6 if variant == "static length" else None,), dtype="int32", name="source")
    x = ka.layers.TransformerEncoderBlock(2, 8)(embedding(source))
    reports = {}
    if variant == "scores only":
        reports["encoder_scores"] = ka.layers.MultiHeadAttention(2)(x, return_attention_scores=True)[1]
    blocks = [ka.layers.TransformerDecoderBlock(2, 8)] * (3 if variant == "shared block" else 1)
    decoder = ka.layers.TransformerDecoder(embedding, blocks, ka.layers.SinusoidalEncoding())
    encoder = keras.Model(source, (x, ka.models.MaskOf()(x), reports))
    model = ka.Seq2Seq(encoder, DecoderWithoutCache(embedding) if variant == "custom decoder" else decoder)
    onnx_model = onnx_ir.load(ka.export(model, tmp_path, ["onnx"], beam_size=2, max_length=4)["onnx"])
    shapes = [value.const_value.shape for graph in onnx_model.graphs() for value in graph.initializers.values()]
    assert shapes.count((8, 24)) == projection_count


def test_forward_pass_conforms_to_opset_18_and_ir_version_8(tmp_path):
    x = keras.Input((None, 8))
    attended = ka.layers.MultiHeadAttention(2)(x, use_causal_mask=True)
    encoded = ka.layers.RecurrentEncoder(4, bidirectional=False)(attended)
    model = keras.Model(x, keras.layers.SimpleRNN(4, return_sequences=True)(encoded))
    path = ka.export(model, tmp_path, ["onnx"])["onnx"]
    proto = onnx.load(path)
    assert [(opset.domain, opset.version) for opset in proto.opset_import] == [("", 18)]
    assert proto.ir_version == onnx.helper.find_min_ir_version_for(proto.opset_import) == 8
    onnx.checker.check_model(proto, full_check=True)
    nodes = list(onnx_ir.load(path).graph.all_nodes())
    assert "Loop" in {node.op_type for node in nodes}  # so the nodes of a subgraph are included
    for node in nodes:
        schema = onnx.defs.get_schema(node.op_type, max_inclusive_version=18, domain=node.domain)
        assert not schema.deprecated
        assert set(node.attributes) <= set(schema.attributes), node
        assert schema.min_input <= len(node.inputs) <= schema.max_input, node


def test_threads_that_share_a_session_get_their_own_results(tmp_path):
    model = build_classifier()
    session = OnnxSession(ka.export(model, tmp_path, ["onnx"])["onnx"])
    (tmp_path / "model.onnx").unlink()  # the sessions that are added to the pool later must not read the file again
    batches = [np.random.default_rng(seed).integers(1, 50, (64, 40), dtype=np.int32) for seed in range(12)]
    with ThreadPoolExecutor(4) as pool:
        for words, outputs in zip(batches, pool.map(lambda x: session({"Words": x}), batches), strict=True):
            np.testing.assert_allclose(outputs["topic"], model(words)[0], atol=1e-4)


def test_nan_in_the_unselected_branch_of_where_does_not_propagate(tmp_path):
    x = keras.Input((4,), name="x")
    model = keras.Model(x, {"y": keras.ops.where(x > 0, keras.ops.log(x), 0.0)})
    ka.export(model, tmp_path, ["onnx"])
    assert run_export(tmp_path, "onnx", {"x": np.float32([[-1, 0, 1, 1]])})["y"].tolist() == [[0, 0, 0, 0]]
