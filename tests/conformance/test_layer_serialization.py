"""Keras's own tools work on every layer: subclassing, cloning, saving and quantization."""

import gc

import keras
import numpy as np
import pytest

from support.conformance.layer_case import to_arrays
from support.conformance.parametrize import parametrize_layers

MAX_INT8_RELATIVE_ERROR = 0.02


def create_subclass_layer(case):
    """Returns the case's layer as an instance of a subclass that passes its parent's arguments through `**kwargs`."""

    class UserLayer(case.layer_class):
        def __init__(self, label="default", **kwargs):
            super().__init__(**kwargs)
            self.label = label

    return UserLayer.from_config({**case.layer.get_config(), "label": "custom"})


def save_and_load(model, directory, custom_objects=None):
    path = directory / "model.keras"
    model.save(path)
    return keras.saving.load_model(path, custom_objects)


@parametrize_layers()
def test_subclass_config_keeps_the_parent_arguments(case):
    layer = create_subclass_layer(case)
    restored_layer = type(layer).from_config(layer.get_config())
    assert restored_layer.label == "custom"
    for name, value in case.layer.get_config().items():
        if isinstance(value, int | float | str):
            assert getattr(restored_layer, name) == value, name


@parametrize_layers(expensive=True)
def test_clone_of_a_subclass_keeps_the_parent_arguments(case):
    layer = create_subclass_layer(case)
    clone = keras.models.clone_model(case.build_model(layer))
    cloned_layer = clone.get_layer(layer.name)
    assert cloned_layer is not layer
    assert cloned_layer.label == "custom"
    cloned_layer.set_weights(case.layer.get_weights())
    case.assert_expected_outputs(clone(case.make_model_inputs()))


@parametrize_layers(expensive=True)
def test_loaded_subclass_keeps_the_parent_arguments(case, tmp_path):
    layer = create_subclass_layer(case)
    model = case.build_model(layer, explicit=True)
    layer.set_weights(case.layer.get_weights())
    loaded_model = save_and_load(model, tmp_path, {"UserLayer": type(layer)})
    case.assert_expected_outputs(loaded_model(case.make_model_inputs()))


@parametrize_layers(expensive=True)
def test_loaded_and_compiled_model_equals_eager_call(case, tmp_path):
    loaded_model = save_and_load(case.build_model(case.layer), tmp_path)
    outputs = to_arrays(loaded_model.predict_on_batch(case.make_model_inputs()))
    for actual, expected in zip(outputs, case.expected_outputs, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5, rtol=1e-6)


@pytest.mark.filterwarnings("ignore:.*(does not have a `quantize` method|do not support quantization)")
@parametrize_layers(expensive=True)
def test_int8_model_is_close_to_float32_and_reloads(case, tmp_path, monkeypatch):
    monkeypatch.setattr(gc, "collect", lambda: 0)  # Keras runs a full collection for each kernel that it replaces.
    model = case.build_model(case.build_layer())
    model.quantize("int8")
    quantized = case.select_valid(model(case.make_model_inputs()))
    expected = case.select_valid(case.expected_outputs)
    assert np.linalg.norm(quantized - expected) <= MAX_INT8_RELATIVE_ERROR * np.linalg.norm(expected)

    loaded_model = save_and_load(model, tmp_path)
    np.testing.assert_allclose(case.select_valid(loaded_model(case.make_model_inputs())), quantized, atol=1e-5)
