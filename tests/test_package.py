"""The names that `import keras_align` provides."""

import keras
import pytest

import keras_align as ka


@pytest.mark.parametrize("name", ["data", "export", "exporting", "metrics", "plots", "training", "vision"])
def test_lazy_names_are_listed_and_importable(name):
    assert name in dir(ka)
    assert getattr(ka, name).__name__.endswith(name)


def test_every_public_name_is_also_available_when_the_launcher_defers_imports():
    for name in set(ka.__all__) - {"ExportError", "InvalidItemsError", "UserError"}:
        assert ka.__getattr__(name) is vars(ka)[name]


def test_an_unknown_name_raises():
    with pytest.raises(AttributeError, match="exprot"):
        _ = ka.exprot


def test_the_import_registers_the_classes():
    registered_classes = keras.saving.get_custom_objects().values()
    assert ka.Seq2Seq in registered_classes
    assert ka.layers.MultiHeadAttention in registered_classes


def test_user_errors_are_value_errors():
    assert issubclass(ka.UserError, ValueError)
    assert issubclass(ka.ExportError, ka.UserError)
    assert issubclass(ka.InvalidItemsError, ka.UserError)
