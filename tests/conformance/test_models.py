"""Every model builder satisfies the decoding contract, reloads, learns and exports."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import keras_align as ka
from support.conformance import collect_model_cases, make_padded_ids
from support.conformance.parametrize import parametrize_cases
from support.runtimes import run_export

CASES = {str(case): case for case in collect_model_cases()}
BOS_ID = 1
EOS_ID = 2
TARGET_IDS = np.insert(make_padded_ids([5, 5, 5], 5, seed=1), 0, BOS_ID, axis=1)
SEARCH_OPTIONS = {"beam_size": 5, "n_best": 3, "max_length": 8}

parametrize_models = functools.partial(parametrize_cases, CASES.values())


@functools.cache
def get_untrained_model(case_name):
    return CASES[case_name].build_model()


@pytest.fixture
def model(case):
    return get_untrained_model(str(case))


@pytest.fixture
def source(case, model):
    return case.make_source(model, [7, 2, 4], 7)


def encode_source(model, source):
    memory, memory_mask, _ = model.encode([tf.constant(values) for values in source.values()])
    return memory, memory_mask


def make_decoder_inputs(labels):
    """Shifts `labels` right behind a BOS token, and keeps their padding."""
    shifted_ids = np.insert(labels[:, :-1], 0, BOS_ID, axis=1)
    return np.where(labels > 0, shifted_ids, 0).astype(np.int32)


def test_every_builder_has_an_exported_case():
    exported_builders = {case.builder for case in CASES.values() if case.exported}
    assert exported_builders == {*ka.models.TRANSLATORS, *ka.models.CAPTIONERS}


@pytest.mark.integration
@parametrize_models()
def test_later_tokens_do_not_change_earlier_logits(model, source):
    changed_ids = np.concatenate([TARGET_IDS[:, :3], make_padded_ids([3, 3, 3], 3, seed=2)], axis=1)
    original_logits = model([*source.values(), TARGET_IDS]).numpy()
    changed_logits = model([*source.values(), changed_ids]).numpy()
    np.testing.assert_allclose(changed_logits[:, :3], original_logits[:, :3], atol=1e-5)
    assert not np.allclose(changed_logits[:, 3:], original_logits[:, 3:], atol=1e-5)


@pytest.mark.integration
@parametrize_models()
@pytest.mark.parametrize("max_length", [None, 9])
def test_cached_steps_equal_teacher_forcing(model, source, max_length):
    memory, memory_mask = encode_source(model, source)
    expected_features, expected_alignment = model.decoder(
        TARGET_IDS, memory, memory_mask=memory_mask, return_attention_scores=True
    )
    context, state = model.decoder.start(memory, memory_mask, max_length)
    initial_shapes = [tensor.shape for tensor in tf.nest.flatten(state)]
    for index in range(TARGET_IDS.shape[1]):
        token = tf.constant(TARGET_IDS[:, index])
        features, state, alignment = model.decoder.step(token, tf.constant(index), context, state)
        np.testing.assert_allclose(features, expected_features[:, index], atol=1e-5)
        np.testing.assert_allclose(alignment, expected_alignment[:, index], atol=1e-5)
        if max_length is not None:
            assert [tensor.shape for tensor in tf.nest.flatten(state)] == initial_shapes


@parametrize_models(expensive=True)
def test_teacher_forcing_reproduces_search_log_probs_and_alignments(model, source):
    results = model.generate(source, **SEARCH_OPTIONS)
    ids = results["ids"].reshape(-1, results["ids"].shape[-1])
    is_token = ids != 0
    repeated_source = {name: np.repeat(values, SEARCH_OPTIONS["n_best"], axis=0) for name, values in source.items()}
    target_ids = make_decoder_inputs(ids)

    logits = model([*repeated_source.values(), target_ids])
    token_log_probs = np.take_along_axis(tf.nn.log_softmax(logits).numpy(), ids[..., None], -1)[..., 0]
    np.testing.assert_allclose(results["log_probs"].ravel(), (token_log_probs * is_token).sum(1), atol=1e-4)
    np.testing.assert_array_equal(results["lengths"].ravel(), is_token.sum(1))

    memory, memory_mask = encode_source(model, repeated_source)
    _, alignment = model.decoder(target_ids, memory, memory_mask=memory_mask, return_attention_scores=True)
    expected_alignment = alignment.numpy() * is_token[..., None]
    np.testing.assert_allclose(results["alignment"].reshape(expected_alignment.shape), expected_alignment, atol=1e-5)


@parametrize_models(expensive=True)
@settings(max_examples=5)
@given(lengths=st.lists(st.integers(1, 6), min_size=2, max_size=4), seed=st.integers(0, 99))
def test_search_result_is_independent_of_batch_and_padding(case, model, lengths, seed):
    source = case.make_source(model, lengths, 8, seed)
    batch_results = model.generate(source, **SEARCH_OPTIONS)
    for row, length in enumerate(lengths):
        row_results = model.generate(case.select_unpadded_row(source, row, length), **SEARCH_OPTIONS)
        output_length = row_results["ids"].shape[-1]
        np.testing.assert_array_equal(batch_results["ids"][row, :, :output_length], row_results["ids"][0])
        np.testing.assert_allclose(batch_results["scores"][row], row_results["scores"][0], atol=1e-4)


@parametrize_models(expensive=True)
def test_loaded_model_keeps_outputs_and_tied_weights(model, source, tmp_path):
    model.save(tmp_path / "model.keras")
    loaded_model = keras.saving.load_model(tmp_path / "model.keras")
    inputs = [*source.values(), TARGET_IDS]
    np.testing.assert_allclose(loaded_model(inputs), model(inputs), atol=1e-6)
    assert loaded_model.count_params() == model.count_params()
    assert any(weight is loaded_model.decoder.embedding.table for weight in loaded_model.head.weights)


@pytest.mark.slow
@parametrize_cases([case for case in CASES.values() if case.exported])
def test_every_runtime_reproduces_eight_learned_pairs(case, tmp_path):
    source_lengths = np.array([1, 2, 3, 4, 5, 6, 3, 2])
    target_lengths = source_lengths[::-1]
    labels = make_padded_ids(target_lengths, 7, seed=4)
    labels[np.arange(8), target_lengths] = EOS_ID
    model = case.build_model(dropout=0.0, width=32, num_layers=1)
    source = case.make_source(model, source_lengths, 6, seed=3)
    model.compile(keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.02, 300), global_clipnorm=1.0))
    dataset = tf.data.Dataset.from_tensors(((*source.values(), make_decoder_inputs(labels)), labels))
    model.fit(dataset.repeat(300), shuffle=False, verbose=0)
    np.testing.assert_array_equal(model.generate(source, beam_size=1)["ids"][:, 0], labels)

    ka.export(model, tmp_path, beam_size=3)
    saved_model_inputs = source
    signature = "serving_default"
    if "source" in source:
        saved_model_inputs = {**source, "source_length": source_lengths.astype(np.int32)}
        signature = "ids"
    for results in (
        run_export(tmp_path, "saved_model", saved_model_inputs, signature),
        run_export(tmp_path, "onnx", source),
        run_export(tmp_path, "litert", source),
    ):
        np.testing.assert_array_equal(results["ids"][:, 0], labels)
        assert results["finished"].all()
