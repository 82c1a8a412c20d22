"""Runs each kind of SavedModel in a process without Python.

If `SERVING_PYTHON` names an interpreter that has requirements.txt installed, the loader links its TensorFlow.
"""

import os
import shutil
import sys

import numpy as np
import pytest

from support.cpp_loader import CppLoader, list_nodes, read_meta_graph
from support.served_models import (
    ExportedVersion,
    assert_outputs_close,
    build_gcn_captioner,
    decode_with_pillow,
    get_tokenizer,
    make_image_file,
    make_regions,
    make_text_request,
)

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("saved_model"),
    pytest.mark.skipif(not shutil.which("g++") or sys.platform != "linux", reason="requires g++ and Linux"),
]
SENTENCES = ["a dog runs", "two cats"]
PYTHON_OPERATIONS = {"PyFunc", "PyFuncStateless", "EagerPyFunc"}


@pytest.fixture(scope="module")
def loader(tmp_path_factory):
    return CppLoader(os.environ.get("SERVING_PYTHON", sys.executable), tmp_path_factory.mktemp("loader"))


def assert_loader_response(loader, version, inputs, expected, **options):
    """Replays the warm-up requests and runs `inputs` twice. The stock server links every operation of the loader."""
    requests = [*version.read_warmup_requests().items(), *[("serving_default", inputs)] * 2]
    linked_operations, responses = loader.run_requests(version.path, requests, **options)
    for response in responses[-2:]:
        assert_outputs_close(response, expected)
    graph_def = read_meta_graph(version.path).graph_def
    function_names = {function.signature.name for function in graph_def.library.function}
    used_operations = {node.op for node in list_nodes(graph_def)} - function_names
    assert used_operations <= linked_operations - PYTHON_OPERATIONS


@pytest.mark.parametrize("fixture_name", ["text_export", "static_export"])
def test_text_matches_keras(loader, fixture_name, request):
    version = request.getfixturevalue(fixture_name)
    results = list(version.model.translator().stream(SENTENCES))
    expected = {
        "translation": [result.text.encode() for result in results] + [b""],
        "score": [result.outputs["scores"] for result in results] + [0.0],
    }
    assert_loader_response(loader, version, make_text_request(*SENTENCES, b"\xff"), expected)


def test_paragraph_matches_keras(loader, text_export):
    translation = " ".join(text_export.model.translate(["Dr. Cat runs.", "Two dogs sleep."]))
    inputs = make_text_request("Dr. Cat runs. Two dogs sleep.")
    assert_loader_response(loader, text_export, inputs, {"translation": [translation.encode()]})


def test_only_an_ids_only_export_loads_without_sentencepiece(loader, ids_only_export, text_export):
    rows = get_tokenizer().encode(SENTENCES)
    inputs = {"source": get_tokenizer().pad(rows), "source_length": np.int32([len(row) for row in rows])}
    expected = ids_only_export.model.generate(inputs["source"])
    assert_loader_response(loader, ids_only_export, inputs, expected, with_sentencepiece=False)
    with pytest.raises(RuntimeError, match="Sentencepiece"):
        loader.run_requests(text_export.path, [], with_sentencepiece=False)


def test_image_bytes_match_keras(loader, image_export, tmp_path):
    encodings = [("JPEG", "RGB"), ("PNG", "RGBA"), ("WEBP", "RGB"), ("WEBP", "RGBA")]
    files = [make_image_file(image_format, mode) for image_format, mode in encodings]
    pixels = [decode_with_pillow(file, tmp_path) for file in files]
    regions = make_regions([2, 1, 3, 3, 1])
    results = image_export.model.generate({"image": np.stack([*pixels, pixels[0]]), **regions})
    expected = {
        "caption": [get_tokenizer().decode(ids.tolist()).encode() for ids in results["ids"][:4, 0]] + [b""],
        "score": [*results["scores"][:4, 0], 0.0],
    }
    truncated_file = files[1][:100]
    inputs = {"image_bytes": np.array([*files, truncated_file], object), **regions}
    assert_loader_response(loader, image_export, inputs, expected)


def test_gcn_captioner_matches_keras(loader, tmp_path):
    version = ExportedVersion(build_gcn_captioner(), tmp_path)
    file = make_image_file("JPEG")
    regions = make_regions([3])
    regions["boxes"].sort()
    regions["image_size"] = np.float32([[100, 100]])
    regions["classes"] = np.int32([[0, 1, 1]])
    regions["confidences"] = np.float32([[0.9, 0.5, 0.7]])
    results = version.model.generate({"image": decode_with_pillow(file, tmp_path)[None], **regions})
    caption = get_tokenizer().decode(results["ids"][0, 0].tolist())
    expected = {"caption": [caption.encode()], "score": results["scores"][0]}
    assert_loader_response(loader, version, {"image_bytes": np.array([file], object), **regions}, expected)


def test_forward_pass_matches_keras(loader, forward_export):
    x = np.random.default_rng(0).random((2, 5, 4), "float32")
    assert_loader_response(loader, forward_export, {"x": x}, forward_export.model(x), with_sentencepiece=False)
