"""The Node and LiteRT example clients. The first requires `npm install` in exports/onnx."""

import json
import subprocess
import sys

import keras
import pytest

import keras_align as ka
from keras_align.runtime.translator import Translator
from support.served_models import EXPORTS_DIRECTORY, SEARCH_OPTIONS, get_tokenizer, get_translator

pytestmark = pytest.mark.slow

SENTENCES = ["a dog runs", "two cats sleep on a mat", "naïve"]


def build_universal_transformer():
    keras.utils.set_random_seed(0)
    sizes = {"width": 32, "num_layers": 2, "num_heads": 2, "intermediate_dim": 32}
    model = ka.models.build("universal", get_tokenizer(), adaptive=True, **sizes)
    return model.with_changes(search=SEARCH_OPTIONS)


@pytest.mark.skipif(not (EXPORTS_DIRECTORY / "onnx/node_modules").exists(), reason="requires `npm install`")
@pytest.mark.parametrize(
    ("build_model", "quantize"),
    [(get_translator, None), (build_universal_transformer, None), (get_translator, "int8")],
)
def test_node_client_matches_the_python_runner(build_model, quantize, tmp_path):
    model_path = ka.export(build_model(), tmp_path, ["onnx"], quantize=quantize)["onnx"]
    expected_results = list(Translator.load(model_path).stream(SENTENCES))
    rows = json.dumps([result.source_ids for result in expected_results])
    stdout = subprocess.check_output(["node", EXPORTS_DIRECTORY / "onnx/client.mjs", model_path], input=rows, text=True)
    for line, expected in zip(stdout.splitlines(), expected_results, strict=True):
        actual = json.loads(line)
        length = expected.outputs["lengths"]
        assert actual["ids"] == expected.outputs["ids"][:length].tolist()
        assert actual["score"] == pytest.approx(expected.outputs["scores"], abs=0.05 if quantize else 1e-4)
        if build_model is build_universal_transformer:
            assert actual["steps"] == expected.outputs["steps"][:length].tolist()


def test_litert_client_matches_keras(tmp_path):
    model_path = ka.export(get_translator(), tmp_path, ["litert"])["litert"]
    command = [sys.executable, EXPORTS_DIRECTORY / "litert/client.py", model_path, *SENTENCES]
    stdout = subprocess.check_output(command, text=True)
    assert stdout.split("\n")[:-1] == get_translator().translate(SENTENCES)
