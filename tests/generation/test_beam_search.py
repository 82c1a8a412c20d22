"""Compares the search, driven by a decoder defined outside the package, with a beam search in plain Python."""

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import keras_align as ka
from keras_align.backend.inference import has_xla
from support.search_reference import (
    BOS,
    EOS,
    MAX_LENGTH,
    PAD,
    VOCABULARY_SIZE,
    RunningSumDecoder,
    build_model,
    get_shared_model,
    predict_next_token,
    run_reference_search,
)

pytestmark = pytest.mark.xdist_group("beam_search")
requires_xla = pytest.mark.skipif(not has_xla(), reason="This backend has no XLA.")
requires_tensorflow = pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="It tests a TensorFlow graph.")


def draw_sources(max_length, min_count, max_count):
    source = st.lists(st.integers(3, VOCABULARY_SIZE - 1), min_size=1, max_size=max_length)
    return st.lists(source, min_size=min_count, max_size=max_count)


@pytest.mark.parametrize(
    ("beam_size", "n_best", "alpha", "beta"), [(1, 1, 1.0, 0.0), (3, 3, 0.0, 0.0), (4, 1, 1.0, 0.0), (5, 2, 0.6, 0.3)]
)
@settings(max_examples=6)
@given(sources=draw_sources(max_length=5, min_count=1, max_count=4))
def test_search_equals_the_reference(beam_size, n_best, alpha, beta, sources):
    options = {"length_penalty": alpha, "coverage_penalty": beta, "max_length": MAX_LENGTH}
    batch = keras.utils.pad_sequences(sources, padding="post")
    outputs = get_shared_model().generate(batch, beam_size=beam_size, n_best=n_best, **options)
    for row, source in enumerate(sources):
        for rank, (ids, score) in enumerate(run_reference_search(source, beam_size, n_best, alpha, beta)[:n_best]):
            assert tuple(np.trim_zeros(outputs["ids"][row, rank], "b")) == ids
            assert outputs["scores"][row, rank] == pytest.approx(score, abs=1e-4)
            assert outputs["finished"][row, rank] == (EOS in ids)


@pytest.mark.parametrize(
    ("beam_size", "min_length", "ngram_size"), [(1, 5, 1), (3, 4, 0), (4, 6, 2), (2, 6, 3), (1, 0, 2)]
)
@settings(max_examples=6)
@given(sources=draw_sources(max_length=5, min_count=2, max_count=4))
def test_constrained_search_equals_the_reference(beam_size, min_length, ngram_size, sources):
    constraints = {"min_length": min_length, "no_repeat_ngram_size": ngram_size}
    options = {"beam_size": beam_size, "n_best": beam_size, "length_penalty": 1.0, "max_length": MAX_LENGTH}
    outputs = get_shared_model().generate(keras.utils.pad_sequences(sources, padding="post"), **options, **constraints)
    for row, source in enumerate(sources):
        expected_ids, expected_scores = zip(
            *run_reference_search(source, beam_size, beam_size, 1.0, 0.0, **constraints), strict=True
        )
        assert tuple(tuple(np.trim_zeros(ids, "b")) for ids in outputs["ids"][row]) == expected_ids
        np.testing.assert_allclose(outputs["scores"][row], expected_scores, atol=1e-4)


def test_min_length_raises_the_limit_that_depends_on_the_source():
    outputs = get_shared_model().generate(np.array([[3]]), beam_size=1, min_length=50)
    assert 50 <= outputs["lengths"].item() <= 60


def test_result_is_empty_if_the_constraints_forbid_every_token():
    outputs = get_shared_model().generate(np.array([[3]]), beam_size=1, min_length=9, no_repeat_ngram_size=1)
    assert outputs["lengths"].item() == 0
    assert np.isneginf(outputs["scores"]).all()


def test_eos_is_generated_if_it_is_also_the_bos_token():
    model = build_model(vocabulary_size=3, special_ids=ka.SpecialIds(pad=PAD, start=EOS, end=EOS))
    assert model.generate(np.array([[1]]), beam_size=2)["finished"].all()


def test_search_uses_the_current_weights():
    model = build_model()
    source = [3, 4, 5]
    log_probs = []
    for scale in (1, -2):
        model.set_weights([scale * weight for weight in model.get_weights()])
        log_probs.append(model.generate(np.array([source]), beam_size=1, max_length=1)["log_probs"].item())
        assert log_probs[-1] == pytest.approx(predict_next_token(source, [], model)[0][EOS:].max(), abs=1e-5)
    assert abs(log_probs[0] - log_probs[1]) > 0.01


@requires_xla
@pytest.mark.integration
@pytest.mark.parametrize("options", [{"beam_size": 1}, {"beam_size": 5, "n_best": 2, "coverage_penalty": 0.3}])
@settings(max_examples=6)
@given(sources=draw_sources(max_length=9, min_count=2, max_count=8))
def test_static_search_equals_dynamic_search(options, sources):
    batch = keras.utils.pad_sequences(sources, padding="post")
    expected = get_shared_model().generate(batch, max_length_ratio=1.0, **options)
    actual = get_shared_model().generate(batch, jit_compile=True, max_length_ratio=1.0, **options)
    for name, values in expected.items():
        padding = [(0, padded - size) for padded, size in zip(actual[name].shape, values.shape, strict=True)]
        np.testing.assert_allclose(actual[name], np.pad(values, padding), atol=1e-4, err_msg=name)


@pytest.mark.parametrize("jit_compile", [False, pytest.param(True, marks=[pytest.mark.integration, requires_xla])])
def test_shorter_results_are_padded_with_the_padding_id(jit_compile):
    model_without_eos = build_model(special_ids=ka.SpecialIds(pad=5, start=BOS, end=VOCABULARY_SIZE))
    outputs = model_without_eos.generate(np.array([[3, 5, 5], [3, 4, 6]]), jit_compile, beam_size=1)
    assert (outputs["ids"] != 5).sum(axis=2).ravel().tolist() == [12, 16]


@requires_xla
@pytest.mark.integration
@pytest.mark.parametrize("name", ["transformer", pytest.param("universal", marks=pytest.mark.slow)])
def test_static_search_equals_dynamic_search_with_a_shared_cache(name):
    keras.utils.set_random_seed(0)
    model = ka.models.build(name, 12, width=8, num_heads=2, num_layers=2, intermediate_dim=8)
    source = np.array([[3, 4, 5, 2], [6, 2, 0, 0]])
    options = {"beam_size": 3, "n_best": 3, "max_length": 7}
    expected = model.generate(source, **options)
    actual = model.generate(source, jit_compile=True, **options)
    np.testing.assert_array_equal(actual["ids"][..., : expected["ids"].shape[2]], expected["ids"])
    np.testing.assert_allclose(actual["log_probs"], expected["log_probs"], atol=1e-4)


def test_each_item_stops_at_its_length_limit_and_is_unfinished():
    model_without_eos = build_model(special_ids=ka.SpecialIds(PAD, BOS, end=VOCABULARY_SIZE))
    outputs = model_without_eos.generate(np.array([[3, 0, 0], [3, 4, 5]]), beam_size=2, max_length_ratio=2.0)
    assert outputs["lengths"].ravel().tolist() == [12, 16]
    assert not outputs["finished"].any()


def assert_rows_after_the_third_are_empty(outputs):
    """With one ordinary token and `max_length=2`, only three outputs exist."""
    assert sorted(outputs["ids"][0, :3].tolist()) == [[EOS, PAD], [3, EOS], [3, 3]]
    assert np.isfinite(outputs["scores"][0, :3]).all()
    assert (outputs["ids"][0, 3:] == PAD).all()
    assert not outputs["lengths"][0, 3:].any()
    assert not outputs["finished"][0, 3:].any()
    assert not outputs["alignment"][0, 3:].any()
    assert np.isneginf([outputs["scores"][0, 3:], outputs["log_probs"][0, 3:]]).all()


def test_n_best_above_the_number_of_possible_outputs_gives_empty_rows():
    outputs = build_model(vocabulary_size=4).generate(np.array([[3, 2]]), beam_size=6, n_best=6, max_length=2)
    assert_rows_after_the_third_are_empty(outputs)


@pytest.mark.slow
@requires_tensorflow
def test_empty_rows_are_the_same_in_every_export(tmp_path):
    from support.runtimes import run_export  # imports TensorFlow

    ka.export(build_model(vocabulary_size=4), tmp_path, beam_size=6, n_best=6, max_length=2)
    for format_name in ka.exporting.FORMATS:
        assert_rows_after_the_third_are_empty(run_export(tmp_path, format_name, {"source": np.int32([[3, 2]])}))


@pytest.mark.slow
@requires_tensorflow
def test_custom_decoder_exports(tmp_path):
    paths = ka.export(get_shared_model(), tmp_path, max_length=MAX_LENGTH, n_best=2, coverage_penalty=0.2)
    assert set(paths) == set(ka.exporting.FORMATS)


@pytest.mark.integration
def test_custom_decoder_trains():
    model = ka.Seq2Seq(build_model().encoder, RunningSumDecoder(ka.layers.TokenEmbedding(VOCABULARY_SIZE, 4)))
    model.encoder.trainable = False
    model.compile(keras.optimizers.Adam(0.05))
    history = model.fit([np.array([[3, 4]]), np.array([[BOS, 5]])], np.array([[5, EOS]]), epochs=20, verbose=0)
    assert history.history["loss"][-1] < history.history["loss"][0] / 1.5


@requires_tensorflow
def test_search_is_traced_once_for_all_shapes(monkeypatch):
    model = build_model()
    start = RunningSumDecoder.start
    traces = []
    monkeypatch.setattr(RunningSumDecoder, "start", lambda *arguments: traces.append(1) or start(*arguments))
    for shape in ((1, 1), (3, 7), (2, 40)):
        model.generate(np.full(shape, 4), max_length=MAX_LENGTH)
    assert len(traces) == 1


@requires_tensorflow
def test_transformer_step_has_no_operation_that_dispatches_to_onednn():
    model = ka.models.build("transformer", VOCABULARY_SIZE, width=8, num_layers=1)
    graph = model._get_search_function(model.search, False).get_concrete_function().graph.as_graph_def()
    operations_by_function = [{node.op for node in function.node_def} for function in graph.library.function]
    (step_operations,) = (operations for operations in operations_by_function if "LogSoftmax" in operations)
    assert "BatchMatMulV3" in step_operations
    assert not step_operations & {"Softmax", "Transpose", "BatchMatMulV2"}
