"""A checkpoint's tokenizer in a model: separate vocabularies, a source prefix and language codes, in every caller."""

import dataclasses
import json
import subprocess
import sys

import keras
import numpy as np
import pytest

import keras_align as ka
from keras_align.aligning import align_words
from keras_align.data.text.lexicon import learn_lexicon
from keras_align.loading import load_translator
from keras_align.plots.alignment import plot_translation
from keras_align.runtime.source_spec import SourceKind, SourceSpec
from keras_align.runtime.translator import Translator
from support.served_models import EXPORTS_DIRECTORY, ExportedVersion
from support.tokenizer_checkpoints import load_checkpoint_tokenizer, write_checkpoint

pytestmark = pytest.mark.xdist_group("imported_tokenizer")
PREFIX = ">>fra<< translate: "
SENTENCES = ["A dog runs.", "A man."]
PARAGRAPH = " ".join(SENTENCES)


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return load_checkpoint_tokenizer(write_checkpoint("marian_separate", tmp_path_factory.mktemp("marian")), PREFIX)


@pytest.fixture(scope="module")
def model(tokenizer):
    keras.utils.set_random_seed(0)
    source = keras.Input((None,), dtype="int32", name="source")
    source_embedding = ka.layers.TokenEmbedding(tokenizer.source_vocabulary_size, 8, pad_id=tokenizer.pad_id)
    target_embedding = ka.layers.TokenEmbedding(tokenizer.vocabulary_size, 8, pad_id=tokenizer.pad_id)
    # This decoder masks the padding id, so it must start from another one.
    archive = dataclasses.replace(tokenizer.archive, start_id=1)
    return ka.Seq2Seq(
        keras.Model(source, source_embedding(source)),
        ka.layers.TransformerDecoder(target_embedding, [ka.layers.TransformerDecoderBlock(1, 8)], None),
        tokenizer=ka.Tokenizer(archive.to_bytes()),
        search=ka.SearchOptions(beam_size=1, max_length=4),
        source_spec=SourceSpec(SourceKind.TOKENS, split_sentences=True),
    )


def remove_prefix(model):
    return model.with_changes(tokenizer=model.tokenizer.with_source_prefix(""))


def record_sources(tokenizer, line):
    """Returns the translation of `line`, and the rows that were searched."""
    sources = []

    def search(source):
        sources.extend(source.tolist())
        ids = np.full((len(source), 1, 1), 5)
        alignment = np.broadcast_to(np.arange(source.shape[1]) / 100, (*ids.shape, source.shape[1]))
        return {"ids": ids, "lengths": np.ones((len(source), 1), int), "alignment": alignment}

    (translation,) = Translator(search, tokenizer, batch_size=1, split_sentences=True).stream([line])
    return translation, sources


def test_each_sentence_gets_the_prefix_once_and_results_omit_it(tokenizer, tmp_path):
    plain_tokenizer = tokenizer.with_source_prefix("")
    translation, sources = record_sources(tokenizer, PARAGRAPH)
    assert sorted(sources) == sorted(plain_tokenizer.encode(PREFIX + sentence for sentence in SENTENCES))
    assert translation.source_ids == sum(plain_tokenizer.encode(SENTENCES), [])
    assert translation.outputs["alignment"].shape == (2, len(translation.source_ids))
    assert translation.outputs["alignment"][0, 0] == tokenizer.prefix_length / 100
    axes = plot_translation(translation.sentences[0], tokenizer, tmp_path / "plot.png").axes[0]
    assert [label.get_text() for label in axes.get_xticklabels()] == ["A", "dog", "runs", ".", "</s>"]
    assert record_sources(tokenizer, " ")[1] == []


def test_typed_language_code_applies_to_each_sentence(tokenizer):
    plain_tokenizer = tokenizer.with_source_prefix("")
    _, sources = record_sources(plain_tokenizer, f">>deu<< {PARAGRAPH}")
    assert sorted(sources) == sorted(plain_tokenizer.encode(f">>deu<< {sentence}" for sentence in SENTENCES))


def test_corpus_and_lexicon_use_the_vocabulary_of_each_side(tokenizer):
    pairs = [("dog", "Hund"), ("man", "Mann"), (" ", "der"), ("dog runs", "Hund rennt")]
    corpus = ka.data.EncodedCorpus(pairs, tokenizer)
    source_ids = tokenizer.archive.source.ids
    target_ids = tokenizer.archive.target.ids
    source, target = corpus.pair(0)
    assert list(source) == tokenizer.with_source_prefix("").encode([PREFIX + "dog"])[0]
    assert list(target) == [target_ids["▁Hund"], 0]
    assert corpus.blank_lines == [3]
    translations = learn_lexicon(corpus, common=1).translations
    assert len(translations) == len(source_ids)
    assert translations[source_ids["▁dog"], :2].tolist() == [-1, target_ids["▁Hund"]]
    assert translations[source_ids["7"], 0] == target_ids["7"] != source_ids["7"]


@pytest.mark.integration
def test_prefix_and_language_code_are_not_source_words(model):
    (alignment,) = align_words(model, [("a dog", "ein Hund")])
    (typed,) = align_words(remove_prefix(model), [(PREFIX + "a dog", "ein Hund")])
    assert alignment.source == ["a", "dog"]
    assert typed.source == ["translate:", "a", "dog"]
    np.testing.assert_allclose(alignment.weights, typed.weights[:, 1:], atol=1e-6)


@pytest.mark.integration
def test_tokenizer_is_saved_with_the_model(model, tmp_path):
    model.save(tmp_path / "model.keras")
    tokenizer = keras.saving.load_model(tmp_path / "model.keras").tokenizer
    assert tokenizer.source_prefix == PREFIX
    assert tokenizer.encode(SENTENCES) == model.tokenizer.encode(SENTENCES)


@pytest.mark.integration
@pytest.mark.parametrize("has_prefix", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_text_signatures_equal_the_translator(model, has_prefix, tmp_path):
    model = model if has_prefix else remove_prefix(model)
    version = ExportedVersion(model, tmp_path)
    texts = [f">>deu<< {PARAGRAPH}", "a</s> 🙂", " "]
    outputs = version("alignment", text=texts)
    *results, _ = model.translator().stream(texts)
    assert [text.decode() for text in outputs["translation"]] == [*(result.text for result in results), ""]
    for row, result in enumerate(results):
        source_pieces = outputs["source_pieces"][row, : outputs["source_length"][row]]
        assert [piece.decode() for piece in source_pieces] == model.tokenizer.source.get_pieces(result.source_ids)
        window = np.s_[: result.outputs["lengths"], : len(source_pieces)]
        np.testing.assert_allclose(outputs["alignment"][row][window], result.outputs["alignment"][window], atol=1e-5)
    assert version("alignment", text=[""])["source_length"] == 0


@pytest.mark.slow
def test_file_exports_and_the_litert_client_use_the_tokenizer(model, tmp_path):
    paths = ka.export(model, tmp_path, ["onnx", "litert"])
    expected = list(model.translator().stream(SENTENCES))
    for path in paths.values():
        results = list(load_translator(path).stream(SENTENCES))
        assert [result.text for result in results] == [result.text for result in expected]
        scores = [[result.outputs["scores"] for result in rows] for rows in (results, expected)]
        np.testing.assert_allclose(*scores, atol=1e-4)
    assert json.loads((tmp_path / "model.onnx.json").read_bytes())["pad_id"] == 2
    command = [sys.executable, EXPORTS_DIRECTORY / "litert/client.py", paths["litert"], *SENTENCES]
    assert subprocess.check_output(command, text=True).splitlines() == [result.text for result in expected]
