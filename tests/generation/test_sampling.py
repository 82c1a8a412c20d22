"""Compares the frequencies of sampled tokens with a NumPy formula, and checks that a seed determines its sample."""

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import ops
from scipy import stats

import keras_align as ka
from keras_align.generation import sampling
from keras_align.generation.random_numbers import generate_uniforms
from support.search_reference import (
    EOS,
    assert_frequencies_match,
    compute_sampling_distribution,
    get_shared_model,
    get_shortlist_model,
    is_allowed,
    predict_next_token,
)

pytestmark = pytest.mark.xdist_group("sampling")

SOURCE = [3, 7, 4]
ALL_OPTIONS = {"temperature": 0.7, "top_p": 0.8, "min_length": 3, "no_repeat_ngram_size": 2, "max_length": 8}


def draw_uniforms(seeds, step_count, draw_count):
    uniforms = generate_uniforms(ops.convert_to_tensor(seeds, "int32"), step_count, draw_count)
    return ops.convert_to_numpy(uniforms)


@pytest.mark.parametrize("seed_stride", [1, 2**11, 2**18])
def test_neighboring_seeds_steps_and_draws_are_independent_and_uniform(seed_stride):
    cells = (draw_uniforms(np.arange(4096) * seed_stride, 8, 4) * 16).astype(int)
    neighbors = [
        (cells[::2], cells[1::2]),
        (cells[:, ::2], cells[:, 1::2]),
        (cells[..., ::2], cells[..., 1::2]),
        (cells[::2, 1::2], cells[1::2, ::2]),
    ]
    for first, second in neighbors:
        assert 1e-4 < stats.chisquare(np.bincount((16 * first + second).ravel(), minlength=256)).pvalue < 1 - 1e-4


def test_generator_ignores_the_sign_bit_and_does_not_overflow():
    uniforms = draw_uniforms([-1, 2**31 - 1, -(2**31), 0], 2000, 2)
    np.testing.assert_array_equal(uniforms[::2], uniforms[1::2])
    assert 0 <= uniforms.min() < 0.01 < 0.99 < uniforms.max() <= 1


@pytest.mark.parametrize("options", [{"temperature": 1.0}, {"temperature": 2.0, "top_p": 0.9}, {"top_p": 0.3}])
def test_blockwise_sampling_has_the_expected_frequencies(options):
    log_probs = 1.5 * np.random.default_rng(0).standard_normal(300)
    search = ka.SearchOptions(beam_size=1, **options)
    uniforms = ops.convert_to_tensor(draw_uniforms(np.arange(20_000), 1, sampling.count_draws(search))[:, 0])
    rows = ops.convert_to_tensor(np.tile(log_probs, (20_000, 1)), "float32")
    columns = ops.convert_to_numpy(sampling.sample_columns(rows, uniforms, search)).ravel()
    assert_frequencies_match(columns, compute_sampling_distribution(log_probs, np.ones(300, bool), **options))


@pytest.mark.parametrize("uniform", [0.0, 1.0])
def test_extreme_random_numbers_select_no_forbidden_column(uniform):
    log_probs = ops.convert_to_tensor([[-1e9, -1.0, -2.0, -1e9]])
    column = sampling.sample_columns(log_probs, ops.full((1, 2), uniform), ka.SearchOptions(beam_size=1, temperature=1))
    assert int(column[0, 0]) == 1 + uniform


@pytest.mark.parametrize(
    "options", [{"temperature": 0.5}, {"top_k": 100}, {"temperature": 0.3, "top_k": 5, "top_p": 0.8}, {"top_p": 0.6}]
)
def test_pairs_of_tokens_have_the_model_distribution(options):
    constraints = {"min_length": 2, "no_repeat_ngram_size": 1}

    def compute_distribution(prefix):
        log_probs, _ = predict_next_token(SOURCE, prefix)
        allowed = np.array([is_allowed(prefix, token, **constraints) for token in range(len(log_probs))])
        return compute_sampling_distribution(log_probs, allowed, **options)

    first = compute_distribution([])
    joint = np.array([probability * compute_distribution([token]) for token, probability in enumerate(first)])
    source = np.tile(SOURCE, (4096, 1))
    ids = get_shared_model().generate(source, seed=np.arange(4096), max_length=2, **options, **constraints)["ids"][:, 0]
    assert_frequencies_match(ids[:, 0] * len(first) + ids[:, 1], joint.ravel())


@pytest.mark.parametrize("options", [{"temperature": 0.2, "top_p": 0.9}, {"top_k": 200}])
def test_shortlist_samples_have_the_model_distribution_on_the_shortlist(options):
    model = get_shortlist_model()
    log_probs, _ = predict_next_token(SOURCE, [], model)
    allowed = np.isin(np.arange(300), np.setdiff1d(model.head.allowed(SOURCE), EOS))
    ids = model.generate(np.tile(SOURCE, (4096, 1)), seed=0, min_length=2, max_length=2, **options)["ids"]
    assert_frequencies_match(ids[:, 0, 0], compute_sampling_distribution(log_probs, allowed, **options))


@pytest.mark.parametrize("get_model", [get_shared_model, get_shortlist_model])
@settings(max_examples=5)
@given(
    rows=st.lists(
        st.tuples(st.lists(st.integers(3, 8), min_size=1, max_size=5), st.integers(0, 2**32)), min_size=2, max_size=5
    )
)
def test_sample_depends_on_its_seed_and_not_on_its_batch(get_model, rows):
    sources, seeds = zip(*rows, strict=True)
    batch = get_model().generate(keras.utils.pad_sequences(sources, padding="post"), seed=seeds, **ALL_OPTIONS)
    for row, (source, seed) in enumerate(rows):
        ids = get_model().generate(np.array([source]), seed=seed, **ALL_OPTIONS)["ids"].ravel().tolist()
        assert np.trim_zeros(batch["ids"][row, 0], "b").tolist() == ids
        assert all(is_allowed(ids[:index], token, 3, 2) for index, token in enumerate(ids))


def test_log_probs_are_those_of_the_unmodified_model():
    outputs = get_shared_model().generate(np.array([SOURCE]), seed=1, **ALL_OPTIONS)
    ids = outputs["ids"].ravel().tolist()
    expected = sum(predict_next_token(SOURCE, ids[:index])[0][token] for index, token in enumerate(ids))
    assert outputs["log_probs"].item() == pytest.approx(expected, abs=1e-4)


def test_calls_without_a_seed_and_calls_with_consecutive_seeds_share_no_samples():
    source = np.tile(SOURCE, (8, 1))
    calls = [get_shortlist_model().generate(source, seed=seed, **ALL_OPTIONS)["ids"] for seed in (None, None, 0, 1)]
    assert len({tuple(np.trim_zeros(row[0], "b")) for ids in calls for row in ids}) == 32


@pytest.mark.parametrize("options", [{"temperature": 1e-300}, {"top_p": 1e-300}])
def test_sampling_tends_to_greedy_search(options):
    source = np.tile(SOURCE, (8, 1))
    expected = get_shared_model().generate(source, beam_size=1)["ids"]
    np.testing.assert_array_equal(get_shared_model().generate(source, **options)["ids"], expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"seed": 1}, "applies only to sampling"),
        ({"seed": [1, 2], **ALL_OPTIONS}, "one per row"),
        ({"seed": 0.5, **ALL_OPTIONS}, "must be an integer"),
    ],
)
def test_invalid_seed_raises(arguments, message):
    with pytest.raises(ka.errors.UserError, match=message):
        get_shared_model().generate(np.array([SOURCE]), **arguments)
