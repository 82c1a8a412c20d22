"""Static shapes and quantized LiteRT files, for every architecture."""

import numpy as np
import pytest

import keras_align as ka
from keras_align.exporting.saved_model.session import SavedModelSession
from keras_align.exporting.saved_model.status import TOO_LARGE
from support.conformance import VOCABULARY_SIZE, ModelCase, collect_model_cases
from support.runtimes import run_export
from support.served_models import ExportedVersion, assert_outputs_close, get_captioner, make_regions

pytestmark = pytest.mark.slow

CASES = [*collect_model_cases(), ModelCase("universal", {"adaptive": True, "max_steps": 3})]


def build_model_and_source(case, vocabulary_size=VOCABULARY_SIZE, **options):
    model = case.build_model(vocabulary_size, num_layers=1, **options)
    return model, case.make_source(model, [7, 2, 4], 7)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_xla_search_matches_the_dynamic_search(case):
    model, source = build_model_and_source(case)
    expected = model.generate(source, jit_compile=False, beam_size=3, n_best=2)
    padded = model.generate(source, jit_compile=True, beam_size=3, n_best=2)
    assert_outputs_close({name: padded[name][tuple(map(slice, x.shape))] for name, x in expected.items()}, expected)


@pytest.mark.parametrize("case", [case for case in CASES if case.exported], ids=str)
def test_quantized_files_run_in_the_default_litert_interpreter(case, tmp_path):
    model, source = build_model_and_source(case, 100, width=32, intermediate_dim=64)
    model.search = ka.SearchOptions(beam_size=3, max_length=2)
    expected = model.generate(source)["log_probs"]
    for quantize, tolerance in {"int8": 0.1, "float16": 0.01}.items():
        ka.export(model, tmp_path, ["litert"], quantize=quantize)
        np.testing.assert_allclose(run_export(tmp_path, "litert", source)["log_probs"], expected, atol=tolerance)


def test_static_captioner_limits_the_region_count_but_not_the_row_count(tmp_path):
    version = ExportedVersion(get_captioner(with_image=False), tmp_path, static_shape=(2, 4))
    session = SavedModelSession(version.path)
    inputs = make_regions([3, 1, 2])
    expected = version.model.generate(inputs)
    assert_outputs_close(session(inputs), {name: expected[name] for name in ("ids", "scores")})
    expected_captions = [session.tokenizer.decode(ids.tolist()) for ids in expected["ids"][:, 0]]
    assert [caption.decode() for caption in version(**inputs)["caption"]] == expected_captions
    assert (version(**make_regions([5, 2]))["status"] == TOO_LARGE).tolist() == [True, False]
    with pytest.raises(ValueError, match=r"`boxes` of shape at most \(2, 4, 4\)"):
        session(make_regions([5]))
