"""A translator's signatures, called alone and in a batch with other requests."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import keras_align as ka
from keras_align.exporting.saved_model.grouped_search import GroupedSearch
from keras_align.exporting.saved_model.status import (
    EMPTY,
    OK,
    SEVERAL_SENTENCES,
    STOPPED_AT_LIMIT,
    TOO_LARGE,
    UNREADABLE,
)
from keras_align.loading import load_translator
from support.served_models import (
    SEARCH_OPTIONS,
    ExportedVersion,
    assert_outputs_close,
    get_tokenizer,
    get_translator,
    make_ids_request,
    make_text_request,
)
from support.simulated_server import SimulatedServer

pytestmark = [pytest.mark.integration, pytest.mark.xdist_group("saved_model")]
SENTENCES = ["a dog runs", "two cats"]
PARAGRAPH_SENTENCES = ["Dr. Cat runs.", "Two dogs sleep on a mat!", "A cat?"]
PARAGRAPH = " ".join(PARAGRAPH_SENTENCES)


def predict_in_one_batch(version, signature_name, requests):
    server = SimulatedServer(version)
    assert server.is_batching
    responses = server.assert_responses_unchanged(signature_name, requests)
    return {name: np.concatenate([response[name] for response in responses]) for name in responses[0]}


@pytest.mark.parametrize("fixture_name", ["text_export", pytest.param("static_export", marks=pytest.mark.slow)])
@settings(max_examples=5)
@given(rows=st.lists(st.lists(st.integers(3, 200), min_size=1, max_size=12), min_size=2, max_size=6))
def test_ids_match_keras_under_first_element_padding(fixture_name, rows, request):
    version = request.getfixturevalue(fixture_name)
    outputs = predict_in_one_batch(version, "ids", [make_ids_request(row) for row in rows])
    expected = version.model.generate(get_tokenizer().pad(rows))
    assert_outputs_close(outputs, {name: expected[name] for name in ("scores", "lengths")})


def test_invalid_ids_get_a_row_status(text_export):
    invalid_requests = [
        make_ids_request([7], length=0),
        make_ids_request([7] * 1025),
        make_ids_request([7, 300]),
        make_ids_request([-1]),
        make_ids_request([7], length=-1),
    ]
    outputs = predict_in_one_batch(text_export, "ids", [make_ids_request([7, 8, 2]), *invalid_requests])
    assert outputs["status"][1:].tolist() == [EMPTY, TOO_LARGE, UNREADABLE, UNREADABLE, UNREADABLE]
    assert outputs["lengths"][0] > 0
    assert not outputs["lengths"][1:].any()
    assert not outputs["ids"][1:].any()
    assert text_export("ids", **make_ids_request([7], length=2))["status"] == UNREADABLE
    assert text_export("ids", **make_ids_request([]))["status"] == EMPTY


@pytest.mark.parametrize("signature_name", ["serving_default", "alignment"])
def test_invalid_text_gets_a_row_status(text_export, signature_name):
    texts = [b"a dog runs", b"", b"x " * 2000, b"\xff\xfe", b"A dog. " + b"X " * 2000, b"two cats"]
    outputs = predict_in_one_batch(text_export, signature_name, [make_text_request(text) for text in texts])
    assert outputs["status"][1:5].tolist() == [EMPTY, TOO_LARGE, UNREADABLE, TOO_LARGE]
    first, last = text_export.model.translate(SENTENCES)
    assert [text.decode() for text in outputs["translation"]] == [first, "", "", "", "", last]


def test_alignment_has_the_pieces_of_both_axes(text_export):
    outputs = text_export("alignment", text=SENTENCES)
    tokenizer = get_tokenizer()
    for row, expected in enumerate(text_export.model.translator().stream(SENTENCES)):
        length = outputs["length"][row]
        source_pieces = [piece.decode() for piece in outputs["source_pieces"][row] if piece]
        target_pieces = [piece.decode() for piece in outputs["pieces"][row] if piece]
        assert source_pieces == tokenizer.pieces(expected.source_ids)
        assert target_pieces == tokenizer.pieces(expected.outputs["ids"][:length])
        assert length == expected.outputs["lengths"]
        assert outputs["source_length"][row] == len(expected.source_ids)
        assert (outputs["status"][row] == STOPPED_AT_LIMIT) == (not expected.finished)
        np.testing.assert_allclose(outputs["alignment"][row], expected.outputs["alignment"], atol=1e-5)


def test_each_sentence_of_a_paragraph_is_translated(text_export):
    sentence_results = list(text_export.model.translator().stream(PARAGRAPH_SENTENCES))
    outputs = predict_in_one_batch(
        text_export, "serving_default", [make_text_request("a"), make_text_request(PARAGRAPH)]
    )
    translation = outputs["translation"][1].decode()
    assert translation == " ".join(result.text for result in sentence_results)
    assert [translation] == load_translator(text_export.path).translate([PARAGRAPH])
    assert outputs["score"][1] == pytest.approx(sum(result.outputs["scores"] for result in sentence_results), abs=1e-4)
    assert outputs["status"][1] == (OK if all(result.finished for result in sentence_results) else STOPPED_AT_LIMIT)


def test_alignment_of_a_paragraph_is_block_diagonal(text_export):
    outputs = text_export("alignment", text=["two cats", PARAGRAPH])
    sentence_outputs = [text_export("alignment", text=[sentence]) for sentence in PARAGRAPH_SENTENCES]
    blocks = [tf.linalg.LinearOperatorFullMatrix(output["alignment"][0]) for output in sentence_outputs]
    np.testing.assert_allclose(outputs["alignment"][1], tf.linalg.LinearOperatorBlockDiag(blocks).to_dense(), atol=1e-5)
    for name in ("pieces", "source_pieces"):
        assert outputs[name][1].tolist() == [piece for output in sentence_outputs for piece in output[name][0]]


def test_token_limit_applies_per_sentence_except_to_the_alignment(text_export):
    long_paragraph = " ".join(["A dog runs."] * 300)
    (sentence_translation,) = text_export.model.translate(["A dog runs."])
    assert text_export(text=[long_paragraph])["translation"][0].decode() == " ".join([sentence_translation] * 300)
    assert text_export("alignment", text=[long_paragraph])["status"] == TOO_LARGE


def test_rows_of_very_different_lengths_keep_their_order_and_results(text_export):
    random = np.random.default_rng(0)
    rows = [random.integers(3, 200, length).tolist() for length in (200, 3, 70, 5)]
    outputs = predict_in_one_batch(text_export, "ids", [make_ids_request(row) for row in rows])
    assert_outputs_close(outputs, text_export.model.generate(get_tokenizer().pad(rows)))


def test_short_rows_are_not_padded_to_the_length_of_a_long_row():
    class ShapeReporter:
        """Replaces the search: it returns the shape of the batch in which each row ran."""

        model = get_translator()
        options = model.search
        input_specs = {"source": tf.TensorSpec([None, None], tf.int32)}

        def __call__(self, inputs):
            shape = tf.shape(inputs["source"])
            return {"shape": tf.tile(tf.reshape(shape, [1, 1, 2]), [shape[0], 1, 1])}

    lengths = [1000] + [5] * 300 + [100]
    sources = tf.RaggedTensor.from_row_lengths(np.ones(sum(lengths), np.int32), lengths)
    outputs = GroupedSearch(ShapeReporter(), None).search_tokens(sources, np.ones(len(lengths), bool), width=1000)
    assert outputs["shape"][:, 0].numpy().tolist() == [[1, 1000]] + [[256, 5]] * 256 + [[44, 5]] * 44 + [[1, 100]]


@pytest.mark.slow
def test_model_that_does_not_split_sentences_translates_the_whole_row(static_export):
    text = "a. a. a"
    assert [static_export(text=[text])["translation"][0].decode()] == static_export.model.translate([text])
    assert static_export("alignment", text=[text])["source_length"] == len(get_tokenizer().encode([text])[0])


@pytest.mark.slow
def test_paragraph_is_rejected_if_the_model_does_not_record_split_sentences(tmp_path):
    version = ExportedVersion(get_translator(split_sentences=None), tmp_path)
    outputs = version(text=[PARAGRAPH, SENTENCES[0]])
    assert outputs["status"][0] == SEVERAL_SENTENCES
    assert [text.decode() for text in outputs["translation"]] == ["", *version.model.translate(SENTENCES[:1])]


@pytest.mark.slow
def test_static_shape_is_compiled_and_limits_the_length_but_not_the_row_count(static_export, text_export):
    assert b"_XlaMustCompile" in (static_export.path / "saved_model.pb").read_bytes()
    outputs = static_export(text=[*SENTENCES * 3, "a " * 12])
    assert_outputs_close({name: x[:6] for name, x in outputs.items()}, text_export(text=SENTENCES * 3))
    assert outputs["status"][6] == TOO_LARGE
    translator = load_translator(static_export.path)
    assert translator.translate(SENTENCES * 3) == static_export.model.translate(SENTENCES * 3)
    with pytest.raises(ValueError, match="13 tokens.*limit is 12"):
        translator.translate(["a " * 12])


@pytest.mark.slow
def test_encoder_with_a_fixed_batch_size_serves_any_row_count(tmp_path):
    decoder = get_translator().decoder
    source = keras.Input((6,), batch_size=2, dtype="int32", name="source")
    encoder = keras.Model(source, decoder.embedding(source))
    model = ka.Seq2Seq(encoder, decoder, tokenizer=get_tokenizer(), search=SEARCH_OPTIONS)
    ids = np.random.default_rng(0).integers(3, 200, (3, 6), np.int32)
    outputs = ExportedVersion(model, tmp_path)("ids", source=ids, source_length=np.int32([6, 6, 6]))
    expected = [model.generate(ids[[row, row]])["scores"][0] for row in range(3)]
    np.testing.assert_allclose(outputs["scores"], expected, atol=1e-4)


@pytest.mark.parametrize("static_shape", [(0, 8), (4,), 8, (4, 2.5)])
def test_invalid_static_shape_raises(static_shape, tmp_path):
    with pytest.raises(ka.ExportError, match="positive"):
        ka.export(get_translator(), tmp_path, static_shape=static_shape)
