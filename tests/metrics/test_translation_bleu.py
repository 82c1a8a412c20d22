import math

import pytest

from keras_align.errors import UserError
from keras_align.metrics import bleu


def test_bleu_matches_the_formula_with_unequal_reference_counts():
    result = bleu(["a b c d x", "e f g h"], [["a b c d y z"], ["e f g h i", "q r s t u v w"]])
    precision = (8 / 9 * 6 / 7 * 4 / 5 * 2 / 3) ** 0.25
    assert result.score == pytest.approx(100 * precision * math.exp(1 - 11 / 9))
    assert result.sentences[1] == pytest.approx(100 * math.exp(1 - 5 / 4))
    assert result.signature.startswith("nrefs:var|case:mixed|eff:no|tok:13a|smooth:exp|version:")


def test_lowercase_and_tokenizer_options():
    hypotheses = ["The cat sat down."]
    references = [["the cat sat down ."]]
    assert bleu(hypotheses, references).score < 99
    assert bleu(hypotheses, references, lowercase=True).score == pytest.approx(100)
    assert bleu(hypotheses, references, lowercase=True, tokenizer="none").score < 99
    with pytest.raises(UserError, match="must be one of .*13a.*tokenizer='moses'"):
        bleu(hypotheses, references, tokenizer="moses")


def test_bleu_applies_nfc():
    assert bleu(["un café très serré"], [["un cafe\u0301 très serré"]]).score == pytest.approx(100)


def test_missing_tokenizer_error_names_the_sacrebleu_extra(monkeypatch):
    monkeypatch.setattr("sacrebleu.tokenizers.tokenizer_ja_mecab.MeCab", None)
    with pytest.raises(ImportError, match=r"pip install sacrebleu\[ja\]"):
        bleu(["a"], [["a"]], tokenizer="ja-mecab")
