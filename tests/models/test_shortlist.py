"""The vocabulary shortlist."""

import functools

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import ops

import keras_align as ka
from support.conformance import TOY_MODEL_OPTIONS, VOCABULARY_SIZE, make_padded_ids
from support.runtimes import run_export

pytestmark = [pytest.mark.integration, pytest.mark.xdist_group("shortlist")]

EOS = 2
COMMON_IDS = [3, 4, 5]
TRANSLATIONS = np.random.default_rng(0).integers(-1, VOCABULARY_SIZE, (VOCABULARY_SIZE, 2))
SEARCH_OPTIONS = {"beam_size": 3, "n_best": 2, "max_length": 6}


@functools.cache
def get_full_model():
    keras.utils.set_random_seed(0)
    return ka.models.build("transformer", VOCABULARY_SIZE, **{**TOY_MODEL_OPTIONS, "num_layers": 1})


@functools.cache
def get_shortlist_model():
    return ka.models.with_shortlist(get_full_model(), COMMON_IDS, TRANSLATIONS)


def compute_expected_log_prob(source, ids, candidate_ids):
    """Scores `ids` over `candidate_ids` plus one log-normal estimate for the tokens that are not common."""
    model = get_full_model()
    features = model.features([ops.array(source[None]), ops.array([[1, *ids[:-1]]], "int32")]).numpy()[0]
    logits = features @ model.head.embedding.table.numpy().T
    tail_logits = np.delete(logits, [EOS, *COMMON_IDS], axis=1)
    tail_embeddings = np.delete(model.head.embedding.table.numpy(), [EOS, *COMMON_IDS], axis=0)
    calibration = np.trace(get_shortlist_model().head.tail_half_covariance.numpy()) / tail_embeddings.var(0).sum()
    tail_mass = tail_logits.shape[1] * np.exp(tail_logits.mean(1) + calibration * tail_logits.var(1))
    normalizer = np.exp(logits[:, candidate_ids]).sum(1) + tail_mass
    return (logits[np.arange(len(ids)), ids] - np.log(normalizer)).sum()


@settings(max_examples=6)
@given(lengths=st.lists(st.integers(1, 6), min_size=1, max_size=4), seed=st.integers(0, 99))
def test_each_result_is_scored_over_its_sentences_candidates(lengths, seed):
    source = make_padded_ids(lengths, 7, seed)
    outputs = get_shortlist_model().generate(source, **SEARCH_OPTIONS)
    for row, length in enumerate(lengths):
        candidate_ids = sorted({EOS, *COMMON_IDS, *TRANSLATIONS[source[row, :length]].ravel()} - {-1, 0, 1})
        unbatched_outputs = get_shortlist_model().generate(source[row : row + 1, :length], **SEARCH_OPTIONS)
        ids = np.trim_zeros(outputs["ids"][row, 0], "b")
        assert ids.tolist() == np.trim_zeros(unbatched_outputs["ids"][0, 0], "b").tolist()
        assert set(ids) <= set(candidate_ids)
        expected = compute_expected_log_prob(source[row], ids, candidate_ids)
        assert outputs["log_probs"][row, 0] == pytest.approx(expected, abs=1e-4)


def test_tail_is_calibrated_for_embeddings_that_are_not_gaussian():
    keras.utils.set_random_seed(0)
    model = ka.models.build("transformer", 2000, **{**TOY_MODEL_OPTIONS, "num_layers": 1})
    table = model.head.embedding.table
    table.assign(np.random.default_rng(0).choice([-3.0, 3.0], table.shape))  # bounded, unlike a Gaussian
    head = ka.models.with_shortlist(model, range(100), np.full((2000, 1), -1)).head
    source, target = np.random.default_rng(1).integers(100, 2000, (2, 8, 6), dtype=np.int32)
    features = model.features([ops.array(source), ops.array(target)]).numpy().reshape(48, -1)
    expected = np.logaddexp.reduce(np.delete(features @ table.numpy().T, head.common, axis=1), axis=1)
    calibrated_error = np.median(np.abs(head.compute_tail_logit(features).numpy()[:, 0] - expected))
    head.fill(np.full((2000, 1), -1))
    assert calibrated_error < 0.3 * np.median(np.abs(head.compute_tail_logit(features).numpy()[:, 0] - expected))


def test_shortlist_of_every_token_equals_the_full_model():
    source = make_padded_ids([5, 2], 5)
    model = ka.models.with_shortlist(get_full_model(), range(VOCABULARY_SIZE), TRANSLATIONS)
    expected = get_full_model().generate(source, beam_size=1, max_length=6)["ids"]
    np.testing.assert_array_equal(model.generate(source, beam_size=1, max_length=6)["ids"], expected)


@pytest.mark.parametrize(
    "target", ["onnx", *(pytest.param(name, marks=pytest.mark.slow) for name in ("xla", "saved_model", "litert"))]
)
def test_reloaded_shortlist_gives_the_same_ids(tmp_path, target):
    source = make_padded_ids([6, 1, 3], 6)
    expected = get_shortlist_model().generate(source, **SEARCH_OPTIONS)["ids"]
    get_shortlist_model().save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    if target == "xla":
        actual = model.generate(source, jit_compile=True, **SEARCH_OPTIONS)["ids"][..., : expected.shape[2]]
    else:
        ka.export(model, tmp_path, [target], **SEARCH_OPTIONS)
        actual = run_export(tmp_path, target, {"source": source})["ids"]
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.slow
def test_fine_tuned_run_extends_its_parents_lexicon(tmp_path, monkeypatch):
    learn_small_lexicon = functools.partial(ka.data.learn_lexicon, common=4)
    monkeypatch.setattr("keras_align.training.tasks.translator.learn_lexicon", learn_small_lexicon)
    train = functools.partial(
        ka.training.train_translator, options=ka.training.TrainingOptions(epochs=1), verbose=False
    )
    train("rnn", [("cat", "mieze"), ("dog", "hund")], tmp_path / "parent", width=4, units=4)
    train(None, [("dog", "x y z")], tmp_path / "tuned", init_from=tmp_path / "parent")
    parent = ka.training.load_lexicon(tmp_path / "parent")
    tuned = ka.training.load_lexicon(tmp_path / "tuned")
    assert {*parent.common} < {*tuned.common}
    assert all({*old} <= {*new} for old, new in zip(parent.translations, tuned.translations, strict=True))


def test_token_ids_outside_the_vocabulary_raise():
    with pytest.raises(ValueError, match="from 0 to 22"):
        ka.models.with_shortlist(get_full_model(), COMMON_IDS, TRANSLATIONS + 5)


def test_eos_stays_a_candidate_if_it_is_also_bos():
    model = get_full_model().with_changes(special_ids=ka.SpecialIds(pad=0, start=EOS, end=EOS))
    assert EOS in ka.models.with_shortlist(model, COMMON_IDS, TRANSLATIONS).head.common
