import json
import subprocess
import sys

import keras
import numpy as np
import pytest

import keras_align as ka

LOAD_SCRIPT = """
import json, sys

sys.modules.update(dict.fromkeys(["onnx", "onnxruntime", "tf2onnx", "ai_edge_litert", "tensorflow_text", "keras_hub"]))
import keras, keras_align, numpy as np

registered_names = list(keras.saving.get_custom_objects())
model = keras.saving.load_model("model.keras")
outputs = model.generate(np.array([[4, 5, 2]]), max_length=5)
is_tied = model.head.embedding.table is model.decoder.embedding.table
print(json.dumps([registered_names, is_tied, outputs["ids"].tolist(), outputs["scores"].tolist()]))
"""


@pytest.mark.integration
def test_new_process_loads_and_generates_after_importing_the_package_without_converters(tmp_path):
    model = ka.models.build("transformer", 20, width=8, num_layers=1, num_heads=2)
    source = np.array([[4, 5, 2]])
    model.compile("adam", run_eagerly=True)
    model.train_on_batch([source, np.array([[1, 6]])], np.array([[6, 2]]))
    model.save(tmp_path / "model.keras")
    process = subprocess.run([sys.executable, "-c", LOAD_SCRIPT], cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr[-4000:]

    registered_names, is_tied, ids, scores = json.loads(process.stdout)
    expected = model.generate(source, max_length=5)
    assert is_tied
    assert ids == expected["ids"].tolist()
    np.testing.assert_allclose(scores, expected["scores"], atol=1e-5)
    custom_objects = keras.saving.get_custom_objects()
    package_names = {name for name, value in custom_objects.items() if value.__module__.startswith("keras_align.")}
    assert package_names - set(registered_names) <= {"keras_align>FusedAdam"}  # only training checkpoints contain it
