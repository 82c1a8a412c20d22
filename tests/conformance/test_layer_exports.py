"""Every layer exports at dynamic batch size and length, through `ka.export` and through Keras's own `model.export`."""

import numpy as np
import onnxruntime

import keras_align as ka
from support.conformance import build_all_layers_model, make_padded_ids
from support.conformance.parametrize import parametrize_layer_groups
from support.runtimes import FORMATS, run_export

GROUP_COUNT = 4  # tf2onnx's time grows with the square of the number of loops in a graph.
BATCHES = [
    {"target": make_padded_ids([1], 1), "source": make_padded_ids([1], 1, seed=1)},
    {"target": make_padded_ids([13, 4, 9], 13), "source": make_padded_ids([2, 11, 0], 11, seed=1)},
]


def assert_outputs_equal(actual, expected, format_name):
    assert actual.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], atol=1e-4, rtol=1e-6, err_msg=f"{format_name} {name}")


@parametrize_layer_groups(GROUP_COUNT)
def test_export_equals_keras_on_padded_batches(cases, tmp_path):
    model = build_all_layers_model(cases)
    ka.export(model, tmp_path)
    for inputs in BATCHES:
        expected = model(list(inputs.values()))
        for format_name in FORMATS:
            assert_outputs_equal(run_export(tmp_path, format_name, inputs), expected, format_name)


@parametrize_layer_groups(GROUP_COUNT)
def test_keras_onnx_export_equals_keras_on_padded_batches(cases, tmp_path):
    # tf2onnx cannot convert the `Erfc` of Keras's own GELU, in a stock `Dense` either. `ka.export` converts it.
    model = build_all_layers_model([case for case in cases if getattr(case.layer, "activation", None) != "gelu"])
    expected_outputs = [model(list(inputs.values())) for inputs in BATCHES]
    model.export(tmp_path / "model.onnx", format="onnx", verbose=False)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    input_names = [spec.name for spec in session.get_inputs()]
    output_names = [spec.name for spec in session.get_outputs()]
    for inputs, expected in zip(BATCHES, expected_outputs, strict=True):
        outputs = session.run(None, dict(zip(input_names, inputs.values(), strict=True)))
        assert_outputs_equal(dict(zip(output_names, outputs, strict=True)), expected, "onnx")
