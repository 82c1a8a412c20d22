"""ONNX files contain nothing that ONNX Runtime's CUDA provider takes and then fails on, according to its source.

An operator or a dtype for which the provider has no kernel is harmless: it runs on the CPU.
"""

import keras
import onnx_ir as ir
import pytest

import keras_align as ka
from support.target_models import IGNORE_MASK_WARNING, get_target_model

# An operator that is not listed needs a review of its CUDA kernel.
REVIEWED_OPERATORS = set(
    """Abs Add And Attention Cast Clip Concat ConstantOfShape Cos CumSum DequantizeLinear Div Equal Expand Flatten Floor
    GRU Gather Gemm Greater GreaterOrEqual Identity LSTM Less LessOrEqual Log LogSoftmax Loop MatMul MatMulInteger Max
    Min Mod Mul Neg NonZero Not Or Pad Pow QuantizeLinear Range ReduceMax ReduceMean ReduceMin ReduceSum Relu Reshape
    ScatterElements Shape Sigmoid Sin Slice Softmax Split Sqrt Squeeze Sub Tanh Tile TopK Transpose Unsqueeze
    Where""".split()  # noqa: SIM905
)


def find_rejection(node):
    """Returns why the provider would fail on `node` or compute it incorrectly, or `None`."""
    attributes = {name: attribute.value for name, attribute in node.attributes.items()}
    inputs = [*node.inputs, *[None] * 8]
    outputs = [*(value if value.name else None for value in node.outputs), *[None] * 4]
    if node.op_type not in REVIEWED_OPERATORS:
        return "not reviewed"
    if node.op_type == "Attention":
        if outputs[3] is not None and attributes.get("qk_matmul_output_mode", 0):
            return "returns scores after the mask or the softmax"
        if inputs[4] is not None and None in outputs[1:3]:
            return "has a past but no present"
        if inputs[4] is not None and inputs[4].shape[-1] % 4:
            return "appends to a cache whose head size is not a multiple of 4"
    if node.op_type in ("LSTM", "GRU"):
        if attributes.get("layout") or "activations" in attributes or attributes.get("direction") == "reverse":
            return "has a layout, an activation or a direction that cuDNN is not given"
        if node.op_type == "GRU" and not attributes.get("linear_before_reset"):
            return "applies the reset gate before the recurrent kernel"
    return None


def list_rejections(path):
    return [(node.op_type, reason) for node in ir.load(path).graph.all_nodes() if (reason := find_rejection(node))]


@pytest.mark.parametrize(
    ("op_type", "input_count", "attributes", "output_count", "reason"),
    [
        ("Attention", 3, {"qk_matmul_output_mode": 3}, 4, "after the mask"),
        ("Attention", 6, {}, 1, "no present"),
        ("Attention", 6, {}, 3, "multiple of 4"),
        ("LSTM", 3, {"layout": 1}, 1, "layout"),
        ("GRU", 3, {}, 1, "reset gate"),
        ("Unique", 1, {}, 1, "not reviewed"),
    ],
)
def test_each_known_rejection_is_found(op_type, input_count, attributes, output_count, reason):
    inputs = [ir.val(f"input_{index}", ir.DataType.FLOAT, [1, 2, 3, 6]) for index in range(input_count)]
    outputs = [ir.val(f"output_{index}") for index in range(output_count)]
    assert reason in find_rejection(ir.node(op_type, inputs, attributes, outputs=outputs))


@pytest.mark.integration
@pytest.mark.filterwarnings(IGNORE_MASK_WARNING)
@pytest.mark.parametrize(
    "model_name",
    ["translator", *(pytest.param(name, marks=pytest.mark.slow) for name in ("bilstm", "forecaster", "act", "gcn"))],
)
def test_default_file_has_no_rejected_construct(tmp_path, model_name):
    path = ka.export(get_target_model(model_name).model, tmp_path, ["onnx"])["onnx"]
    assert list_rejections(path) == []


@pytest.mark.slow
def test_int8_translator_with_a_head_size_of_18_has_no_rejected_construct(tmp_path):
    keras.utils.set_random_seed(0)
    model = ka.models.build("transformer", 2000, width=36, num_layers=1, num_heads=2)
    path = ka.export(model, tmp_path, ["onnx"], quantize="int8", max_length=4)["onnx"]
    assert "MatMulInteger" in {node.op_type for node in ir.load(path).graph.all_nodes()}
    assert list_rejections(path) == []
