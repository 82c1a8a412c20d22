"""Which threads and which execution provider an ONNX session uses."""

import numpy as np
import onnx
import onnxruntime
import pytest

from keras_align.errors import UserError
from keras_align.loading import load_translator
from keras_align.runtime import sessions
from keras_align.runtime.sessions import OnnxSession, single_thread_scope

INPUTS = {"x": np.float32([1])}


def write_model(path, offset):
    text = f'<ir_version: 8, opset_import: ["": 18]> g (float[1] x) => (float[1] y) <float c = {{{offset}}}> '
    onnx.save(onnx.parser.parse_model(text + "{ y = Add(x, c) }"), path.with_suffix(".new"), "protobuf")
    path.with_suffix(".new").replace(path)
    return path


@pytest.fixture
def used_thread_counts(monkeypatch):
    """Treats every model as large, and records the thread count of each call."""
    thread_counts = []
    run = onnxruntime.InferenceSession.run

    def run_and_record(session, *args):
        thread_counts.append(session.get_session_options().intra_op_num_threads)
        return run(session, *args)

    monkeypatch.setattr(sessions, "_MIN_LARGE_MODEL_BYTES", 0)
    monkeypatch.setattr(onnxruntime.InferenceSession, "run", run_and_record)
    return thread_counts


def test_call_uses_every_thread_except_in_the_single_thread_scope(tmp_path, used_thread_counts):
    session = OnnxSession(write_model(tmp_path / "model.onnx", 1), thread_count=3)
    session(INPUTS)
    with single_thread_scope():
        session(INPUTS)
    session(INPUTS)
    assert used_thread_counts == [3, 1, 3]


def test_session_keeps_its_model_after_the_file_is_replaced(tmp_path, used_thread_counts):
    session = OnnxSession(write_model(tmp_path / "model.onnx", 1), thread_count=2)
    write_model(tmp_path / "model.onnx", 5)
    with single_thread_scope():
        assert session(INPUTS)["y"] == 2


def test_provider_is_passed_to_the_runtime_or_rejected(tmp_path):
    path = write_model(tmp_path / "model.onnx", 1)
    assert OnnxSession(path, provider="CPUExecutionProvider")(INPUTS)["y"] == 2
    with pytest.raises(UserError, match="CPUExecutionProvider.*provider='MissingExecutionProvider'"):
        OnnxSession(path, provider="MissingExecutionProvider")
    with pytest.raises(UserError, match="applies only to an .onnx file"):
        load_translator(tmp_path / "model.tflite", provider="CPUExecutionProvider")
