"""A user's script on JAX or torch. Its arguments are an output directory and the names of the cases to run."""

import sys
from pathlib import Path

import keras
import numpy as np
import onnxruntime
import pytest
from keras import ops

import keras_align as ka

OFFSET = 0.25


class Gate(keras.layers.Layer):
    def build(self, input_shape):
        self.gain = self.add_weight((input_shape[-1],), "random_normal")

    def call(self, x):
        return x * ops.sigmoid(self.gain) + OFFSET


@keras.saving.register_keras_serializable("script")
class Scale(keras.layers.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.factor = 2.0

    def call(self, x):
        return x * self.factor


class Tagger(keras.Model):
    def __init__(self, width, **kwargs):
        super().__init__(**kwargs)
        self.embedding = keras.layers.Embedding(20, width)
        self.blocks = [Gate(), keras.layers.Dense(width, shifted_relu), keras.layers.BatchNormalization()]
        self.gain = self.add_weight((width,), "random_normal")
        self._scale = ops.sqrt(float(width))

    def call(self, inputs):
        x = self.embedding(inputs["ids"]) * self._scale
        for block in self.blocks:
            x = block(x)
        return x * self.gain + inputs["bias"][:, None]


class BackendSpecific(keras.layers.Layer):
    def call(self, x):
        return x.tanh() if keras.backend.backend() == "torch" else x.at[:, 0].set(0)


def shifted_relu(x):
    return ops.relu(x) - OFFSET


def assert_matches(path, inputs, expected):
    (actual,) = onnxruntime.InferenceSession(path).run(None, inputs)
    np.testing.assert_allclose(actual, ops.convert_to_numpy(expected), atol=1e-5)


def check_functional(directory):
    ids = keras.Input((None,), dtype="int32", name="ids")
    x = keras.layers.Embedding(20, 8, mask_zero=True)(ids)
    x = keras.layers.Bidirectional(keras.layers.GRU(3))(ka.layers.TransformerEncoderBlock(2, 8)(x))
    x = keras.layers.Dense(4, shifted_relu)(Scale()(Gate()(x)))
    for factor in (2.0, -3.0):
        x = keras.layers.Lambda(lambda x, factor=factor: factor * ops.tanh(x) + OFFSET)(x)
    model = keras.Model(ids, keras.layers.Dense(3, lambda x: ops.sin(x))(x))
    paths = ka.export(model, directory)
    assert list(paths) == ["saved_model", "onnx", "litert"]
    inputs = np.int32([[3, 4, 19, 0], [1, 2, 0, 0]])
    assert_matches(paths["onnx"], {"ids": inputs}, model(inputs))


def check_subclassed(directory):
    model = Tagger(4)
    sample = {"ids": ops.ones((2, 3), "int32"), "bias": ops.ones((2, 4))}
    model.compile("adam", "mse", jit_compile=False)
    model.train_on_batch(sample, ops.ones((2, 3, 4)))
    paths = ka.export(model, directory, ["onnx"], sample=sample)
    inputs = {"ids": np.int32([[3, 4, 19, 1, 7]]), "bias": np.ones((1, 4), "float32")}
    assert_matches(paths["onnx"], inputs, model(inputs))


def check_translator(directory):
    embedding = ka.layers.TokenEmbedding(20, 8)
    source = keras.Input((None,), dtype="int32", name="source")
    block = ka.layers.TransformerDecoderBlock(2, 8)
    decoder = ka.layers.TransformerDecoder(embedding, [block], ka.layers.LearnedPositions(6))
    model = ka.Seq2Seq(keras.Model(source, embedding(source)), decoder)
    inputs = np.int32([[5, 9, 7, 2]])
    session = onnxruntime.InferenceSession(ka.export(model, directory, ["onnx"])["onnx"])
    np.testing.assert_array_equal(session.run(["ids"], {"source": inputs})[0], model.generate(inputs)["ids"])


def check_unsaved_attribute(directory):
    scale = Scale()
    scale.factor = 3.0
    with pytest.raises(ka.ExportError, match=f"different results on TensorFlow than on {keras.backend.backend()}"):
        ka.export(keras.Sequential([keras.Input((3,)), scale]), directory, ["onnx"])
    assert not (directory / "model.onnx").exists()


def check_native_operation(directory):
    with pytest.raises(ka.ExportError, match=r"(?s)must compute with `keras.ops` only.*BackendSpecific"):
        ka.export(keras.Sequential([keras.Input((3,)), BackendSpecific()]), directory, ["onnx"])


def check_os_error(directory):
    directory.touch()
    with pytest.raises(FileExistsError):
        ka.export(keras.Sequential([keras.Input((3,)), Gate()]), directory, ["onnx"])


if __name__ == "__main__":
    keras.utils.set_random_seed(0)
    for case_name in sys.argv[2:]:
        globals()[f"check_{case_name}"](Path(sys.argv[1], case_name))
