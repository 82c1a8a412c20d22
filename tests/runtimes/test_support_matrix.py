"""The rows of docs/support.md that are marked as run. `make test-runtimes` installs the runtimes."""

import functools
import os
from pathlib import Path

import numpy as np
import pytest

import keras_align as ka
from support.external_runtimes import run_in_runtime
from support.runtimes import run_export
from support.target_models import BUILDERS, IGNORE_MASK_WARNING, get_target_model

RUNTIMES_DIRECTORY = os.environ.get("RUNTIMES_DIRECTORY")
# The shape of a forecast whose horizon is an input depends on that input's value.
STATIC_MODELS = [name for name in BUILDERS if name != "forecaster-any-horizon"]
OLDEST_FOR_OPSET_23 = "1.24"

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not RUNTIMES_DIRECTORY, reason="`make test-runtimes` installs the runtimes"),
    pytest.mark.filterwarnings(IGNORE_MASK_WARNING),
    pytest.mark.xdist_group("runtimes"),
]


@pytest.fixture(scope="module")
def export_model(tmp_path_factory):
    @functools.cache
    def export(model_name, format_name, opset=None, is_static=False):
        target = get_target_model(model_name)
        static_shape = target.static_shape if is_static else None
        directory = tmp_path_factory.mktemp(model_name)
        paths = ka.export(target.model, directory, [format_name], opset=opset, static_shape=static_shape, verbose=False)
        return paths[format_name]

    return export


def assert_matches_keras(model_name, runtime_name, model_path, version=None):
    target = get_target_model(model_name)
    package_directory = version and Path(RUNTIMES_DIRECTORY, f"{runtime_name}-{version}").resolve()
    outputs, report = run_in_runtime(runtime_name, model_path, target.inputs, package_directory)
    if version not in (None, "newest"):
        assert report["version"].startswith(f"{version}.")
    errors = []
    for name, expected in target.compute_expected_outputs().items():
        np.testing.assert_allclose(outputs[name], expected, atol=1e-4, rtol=0, err_msg=name)
        errors.append(np.abs(np.float64(outputs[name]) - expected).max())
    print(f"{model_name} in {runtime_name} {report['version']}: maximum error {max(errors):.1e}")


@pytest.mark.parametrize("model_name", BUILDERS)
def test_opset_18_in_onnx_runtime_1_20(export_model, model_name):
    assert_matches_keras(model_name, "onnxruntime", export_model(model_name, "onnx", opset=18), "1.20")


@pytest.mark.parametrize("model_name", [name for name in BUILDERS if name != "translator"])
def test_default_forward_pass_in_onnx_runtime_1_20(export_model, model_name):
    assert_matches_keras(model_name, "onnxruntime", export_model(model_name, "onnx"), "1.20")


@pytest.mark.parametrize("version", [OLDEST_FOR_OPSET_23, "newest"])
@pytest.mark.parametrize("model_name", BUILDERS)
def test_default_file_in_onnx_runtime(export_model, model_name, version):
    assert_matches_keras(model_name, "onnxruntime", export_model(model_name, "onnx"), version)


@pytest.mark.parametrize("format_name", ["litert", "saved_model"])
@pytest.mark.parametrize("model_name", BUILDERS)
def test_default_export_in_the_installed_runtime(model_name, format_name, tmp_path):
    target = get_target_model(model_name)
    ka.export(target.model, tmp_path, [format_name], verbose=False)
    outputs = run_export(tmp_path, format_name, target.inputs)
    for name, expected in target.compute_expected_outputs().items():
        np.testing.assert_allclose(outputs[name], expected, atol=1e-4, rtol=0, err_msg=name)


@pytest.mark.parametrize("model_name", STATIC_MODELS)
def test_static_file_in_openvino(export_model, model_name):
    assert_matches_keras(model_name, "openvino", export_model(model_name, "onnx", is_static=True), "newest")


@pytest.mark.parametrize("model_name", STATIC_MODELS)
def test_static_file_in_compiled_model(export_model, model_name):
    assert_matches_keras(model_name, "compiled-model", export_model(model_name, "litert", is_static=True))
