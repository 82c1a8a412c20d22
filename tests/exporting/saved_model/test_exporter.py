"""The files of a SavedModel version: signature keys, weights, warm-up requests and atomic publication."""

import os
import threading

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_align as ka
from keras_align.exporting.saved_model.status import STOPPED_AT_LIMIT
from support.cpp_loader import read_meta_graph
from support.served_models import ExportedVersion

pytestmark = [pytest.mark.integration, pytest.mark.xdist_group("saved_model")]


def build_dense_model(input_width=4, units=2):
    x = keras.Input((input_width,), name="x")
    return keras.Model(x, keras.layers.Dense(units, name="y")(x))


def run_in_session(version_directory, inputs):
    """Feeds and fetches by the keys of the `SignatureDef`, as TF Serving does."""
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        meta_graph = tf.compat.v1.saved_model.load(session, ["serve"], str(version_directory))
        signature = meta_graph.signature_def["serving_default"]
        feeds = {signature.inputs[name].name: array for name, array in inputs.items()}
        return session.run({name: info.name for name, info in signature.outputs.items()}, feeds)


@pytest.mark.parametrize(
    ("names", "has_python_keywords"),
    [
        (["audio-frames", "2nd input", "größe", "class", "_hidden", "a.b:0", "X", "x"], True),
        (["a-b", "a_b", "self"], False),
    ],
)
def test_inputs_and_outputs_keep_any_name(names, has_python_keywords, tmp_path):
    inputs = {name: keras.Input((2,), name=name) for name in names}
    version = ExportedVersion(keras.Model(inputs, {f"{name} out": 2 * x for name, x in inputs.items()}), tmp_path)
    arrays = {name: np.full((1, 2), index, "float32") for index, name in enumerate(names)}
    expected = {f"{name} out": 2 * array for name, array in arrays.items()}
    assert set(read_meta_graph(version.path).signature_def["serving_default"].inputs) == set(names)
    assert set(version.read_warmup_requests()["serving_default"]) == set(names)
    np.testing.assert_equal(run_in_session(version.path, arrays), expected)
    if has_python_keywords:
        np.testing.assert_equal(version(**arrays), expected)


def test_weights_are_stored_once(tmp_path):
    model = build_dense_model(500, 500)
    version = ExportedVersion(model, tmp_path)
    file_bytes = sum(path.stat().st_size for path in version.path.rglob("*") if path.is_file())
    assert file_bytes <= 1.15 * 4 * model.count_params()
    assert len(version.saved_model.variables) == len(model.weights)


def test_lookup_table_is_exported(tmp_path):
    words = keras.Input((2,), dtype="string", name="words")
    model = keras.Model(words, {"ids": keras.layers.StringLookup(vocabulary=["a", "b"])(words)})
    assert ExportedVersion(model, tmp_path)(words=[["b", "c"]])["ids"].tolist() == [[2, 0]]


def test_only_warmup_sample_is_stored(tmp_path):
    sample = np.random.default_rng(1234).random((3, 4), "float32")
    version = ExportedVersion(build_dense_model(), tmp_path, sample=sample)
    content = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert not any(row.tobytes() in content for row in sample)
    assert version.read_warmup_requests().keys() == {"serving_default"}

    version = ExportedVersion(version.model, tmp_path, warmup_sample=sample)
    np.testing.assert_array_equal(version.read_warmup_requests()["serving_default"]["x"], sample)
    with pytest.raises(ka.ExportError, match="warmup_sample"):
        ka.export(version.model, tmp_path, ["onnx"], warmup_sample=sample)
    with pytest.raises(ka.ExportError, match=r"`warmup_sample`.*shape=\(3, 2\)"):
        ka.export(version.model, tmp_path, warmup_sample=sample[:, :2])


@pytest.mark.parametrize(
    "fixture_name",
    [
        "text_export",
        "image_export",
        "forward_export",
        pytest.param("static_export", marks=pytest.mark.slow),
        pytest.param("ids_only_export", marks=pytest.mark.slow),
    ],
)
def test_each_signature_has_a_valid_warmup_request(fixture_name, request):
    version = request.getfixturevalue(fixture_name)
    warmup_requests = version.read_warmup_requests()
    assert warmup_requests.keys() == version.saved_model.signatures.keys()
    for signature_name, inputs in warmup_requests.items():
        outputs = version(signature_name, **inputs)
        assert all(len(output) == 1 for output in outputs.values())
        assert outputs.get("status", 0) <= STOPPED_AT_LIMIT


def test_polling_server_never_sees_a_partial_version(tmp_path):
    versions_directory = tmp_path / "saved_model"
    versions_directory.mkdir()
    snapshots = set()
    is_done = threading.Event()

    def take_snapshot(version_name):
        paths = (versions_directory / version_name).rglob("*")
        return version_name, frozenset((path, path.stat().st_size) for path in paths)

    def poll_versions():
        while not is_done.wait(0.005):
            snapshots.update(map(take_snapshot, os.listdir(versions_directory)))

    poller = threading.Thread(target=poll_versions)
    poller.start()
    try:
        for _ in range(2):
            ka.export(build_dense_model(), tmp_path, ["saved_model"])
    finally:
        is_done.set()
        poller.join()
    assert take_snapshot("1") in snapshots
    assert snapshots <= {take_snapshot("1"), take_snapshot("2")}
