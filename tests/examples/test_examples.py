import contextlib
import gzip
import re
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import keras
import numpy as np
import pytest
from PIL import Image

import keras_align as ka

REPOSITORY = Path(__file__).parents[2]


@pytest.mark.slow
@pytest.mark.integration
def test_compose_layers_learns_its_task(run_example):
    assert float(re.search(r"accuracy: (\S+)", run_example("compose_layers.py"))[1]) > 0.95


@pytest.mark.slow
@pytest.mark.integration
def test_export_for_serving_translates_a_date(run_example):
    assert "saved_model/1 [b'1989-07-14']" in run_example("export_for_serving.py")


@pytest.mark.integration
def test_convert_to_onnx_matches_keras(run_example):
    assert float(run_example("convert_to_onnx.py").split()[-1]) < 1e-4


@pytest.mark.slow
@pytest.mark.integration
def test_multi30k_runs_on_synthetic_files(run_example, tmp_path, monkeypatch):
    monkeypatch.setitem(ka.models.PRESETS, "tiny", ka.models.Size(8, 1, 8, 2))
    sources, targets = zip(*ka.data.date_pairs(20), strict=True)
    for split in ("train", "val", "test_2016_flickr"):
        for language, lines in (("en", sources), ("de", targets)):
            (tmp_path / f"{split}.{language}.gz").write_bytes(gzip.compress("\n".join(lines).encode()))
    assert re.fullmatch(r"BLEU \d+\.\d\d\n", run_example("multi30k.py", ".", "--minutes", "0.01"))


@pytest.mark.slow
@pytest.mark.integration
def test_custom_decoder_memorizes_eight_pairs_in_every_export_format(run_example):
    keras.utils.set_random_seed(0)
    lines = run_example("own_decoder.py", "--pairs", "8", "--epochs", "200", "--beam", "1").splitlines()
    expected = [target for _, target in ka.data.date_pairs(8)]
    assert [line.split()[1:] for line in lines] == [expected] * 3

    del keras.saving.get_custom_objects()["example>AverageDecoder"]
    with pytest.raises(ValueError, match="needs the class AverageDecoder"):
        ka.training.load_run("runs/average")


@pytest.mark.parametrize("option_name", ["--min-boxes", "--fewest"])
def test_detect_regions_writes_a_regions_file_with_a_mock_detector(option_name, run_example, tmp_path, monkeypatch):
    transformers = MagicMock()
    transformers.AutoModelForObjectDetection.from_pretrained().config.id2label = {0: "cat", 1: "dog"}
    processor = transformers.AutoImageProcessor.from_pretrained()
    processor.return_value = {}
    detections = {"scores": [0.1, 0.9], "labels": [0, 1], "boxes": [[0, 0, 5, 5], [2, 3, 12, 8]]}
    processor.post_process_object_detection.return_value = [{key: np.array(detections[key]) for key in detections}]
    monkeypatch.setitem(sys.modules, "transformers", transformers)
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(inference_mode=contextlib.nullcontext))
    Image.new("RGB", (20, 10)).save(tmp_path / "my dog é.JPG")

    run_example("detect_regions.py", ".", "--out", "regions.json", option_name, "1")
    regions = ka.data.read_regions("regions.json").of("my dog é.JPG")
    assert regions.names == ["dog"]
    assert regions.boxes.tolist() == [[2, 3, 12, 8]]


def test_every_example_is_run_by_a_test():
    test_sources = "".join(path.read_text("utf-8") for path in REPOSITORY.glob("tests/**/test_*.py"))
    tested_names = set(re.findall(r'run_example\(\s*"(\w+\.py)"', test_sources))
    assert {path.name for path in REPOSITORY.glob("examples/*.py")} == tested_names
