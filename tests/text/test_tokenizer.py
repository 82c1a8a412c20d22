"""Text in any script survives a round trip, and every runtime tokenizes it identically."""

import io
import sys
import unicodedata

import pytest
import sentencepiece
import tensorflow_text

import keras_align as ka

UNCHANGED_TEXTS = [
    "你好，世界！真的吗？",
    "東京タワーは３３３ｍ、ｶﾀｶﾅ。",
    "5 m², ½ … № ™ ﬁ",
    "👩\u200d👩\u200d👧 🇯🇵 ❤\ufe0f",
    "می\u200cخواهم",
    "bell\x07 \ufffd",
]
NORMALIZED_TEXTS = {
    "Cafe\u0301": "Café",
    "Vie\u0323\u0302t Vie\u0302\u0323t Vi\u00ea\u0323t": "Việt Việt Việt",
    unicodedata.normalize("NFD", "한국어 がぎ"): "한국어 がぎ",
    "\ufeff a\tb\u2028c\u00a0d\u3000e \r": "a b c d e",
}


@pytest.fixture(scope="module", params=[UNCHANGED_TEXTS, ["a dog"]], ids=["in_vocabulary", "byte_fallback"])
def tokenizer(request):
    return ka.Tokenizer.learn(request.param)


def test_round_trip_normalizes_only_accents_and_whitespace(tokenizer):
    assert list(map(tokenizer.decode, tokenizer.encode(UNCHANGED_TEXTS))) == UNCHANGED_TEXTS
    assert list(map(tokenizer.decode, tokenizer.encode(NORMALIZED_TEXTS))) == list(NORMALIZED_TEXTS.values())


def test_decomposed_characters_encode_like_composed_ones(tokenizer):
    characters = [char for char in map(chr, range(sys.maxunicode)) if not unicodedata.is_normalized("NFD", char)]
    characters.remove("\u0344")
    decomposed, composed = tokenizer.encode(
        unicodedata.normalize(form, " ".join(characters)) for form in ("NFD", "NFC")
    )
    assert decomposed == composed


def test_tensorflow_text_gives_the_same_ids_and_text(tokenizer):
    texts = [*UNCHANGED_TEXTS, *NORMALIZED_TEXTS]
    graph_tokenizer = tensorflow_text.SentencepieceTokenizer(tokenizer.model, add_eos=True)
    ids = graph_tokenizer.tokenize(texts)
    assert ids.to_list() == tokenizer.encode(texts)
    graph_texts = [text.decode() for text in graph_tokenizer.detokenize(ids).numpy()]
    assert graph_texts == list(map(tokenizer.decode, ids.to_list()))


def test_external_sentencepiece_model_keeps_its_normalization():
    model = io.BytesIO()
    options = {"vocab_size": 300, "hard_vocab_limit": False, "byte_fallback": True, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(["a dog"]), model_writer=model, **options)
    nfkc_tokenizer = ka.Tokenizer(model.getvalue())
    assert nfkc_tokenizer.decode(nfkc_tokenizer.encode(["m²！"])[0]) == "m2!"


@pytest.mark.parametrize("sentences", [[], [" "], ["x" * 5000]])
def test_corpus_without_usable_lines_raises(sentences):
    with pytest.raises(ValueError, match="every line is blank or longer"):
        ka.Tokenizer.learn(sentences)
