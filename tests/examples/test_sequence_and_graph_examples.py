"""The forecasting and node classification examples train, beat their baselines and export."""

import json
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

from support.runtimes import run_export

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "examples"

pytestmark = pytest.mark.slow


@pytest.fixture
def run_example(monkeypatch, capsys, tmp_path):
    def run_and_parse_scores(script, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [script, *arguments])
        runpy.run_path(str(EXAMPLES_DIRECTORY / script), run_name="__main__")
        return {name: float(score) for name, score in re.findall(r", (.+): ([\d.]+)", capsys.readouterr().out)}

    return run_and_parse_scores


def test_forecaster_beats_the_last_value_and_exports_any_horizon(run_example, tmp_path):
    errors = run_example("forecast_series.py", "--epochs", "5")
    assert errors["AttentionRNN"] < 0.5 * errors["last value"]
    assert (tmp_path / "forecast-attention.png").exists()
    inputs = {"history": np.ones((1, 9, 4), "float32"), "steps": np.array([30], "int32")}
    (forecast,) = run_export(tmp_path / "runs/forecaster", "onnx", inputs).values()
    assert forecast.shape == (1, 30, 4)


def test_node_classifier_learns_classes_that_only_the_edges_reveal(run_example, tmp_path):
    images = {}
    for index in range(256):
        predicate, category = [("wear", "hat"), ("ride", "horse")][index % 2]
        subject = {"category": "person", "bbox": [0, 9, 0, 9]}
        relation = {"subject": subject, "predicate": predicate, "object": {"category": category, "bbox": [1, 4, 1, 4]}}
        images[f"{index}.jpg"] = [relation]
    for split in ("train", "test"):
        (tmp_path / f"annotations_{split}.json").write_text(json.dumps(images))
    assert run_example("classify_nodes.py", ".") == {"no edges": 0.75, "with edges": 1.0}
    assert (tmp_path / "runs/node-classifier/model.tflite").exists()
