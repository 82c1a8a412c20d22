"""Splitting a line into sentences, and joining sentences into a line."""

import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keras_align.runtime.sentences import join_sentences, split_sentences


@pytest.mark.parametrize(
    "sentences",
    [
        ["A dog runs on the beach.", "Two children play in the snow.", "A woman reads a book."],
        ["Dr. Smith lives in St. Louis.", "It is 3.5 km away, e.g. by bus."],
        ["Is it raining?", "Yes!", "The last one has no full stop"],
        ["a man runs .", "a dog sits ."],
        ["यह एक कुत्ता है।", "वह दौड़ता है।"],
        ["هل تمطر؟", "نعم."],
        ['A sign says "Stop. Go." in red.'],
        ['"A dog runs on the beach.', 'Two children play in the snow."', "Then he left."],
        ["(The first sentence is long.", "The second one is as long.)"],
        ["Hello there. !!!", "Goodbye. 😀"],
        ["4 July 1976"],
        ["Er kauft Äpfel bzw. Birnen, z. B. Boskop.", "Sie wohnt im 3. Stock.", "Heute ist Montag, 3. Mai."],
        ["Am 3. Mai feiert er seinen 50. Geburtstag.", "Alle kommen."],
        ["I am 20.", "She was born in 1990.", "John is 30.", "Mary is 31."],
        ["El Sr. García y la Sra. López llegan.", "Hace sol."],
        ["Он живёт на ул. Ленина в г. Москва.", "Это было в 1990 г.", "Мы там были."],
        ["Hän syntyi 3. toukokuuta Helsingissä.", "Det er f.eks. godt."],
        ['His shirt says "got rocks?" in red.', "It costs approx. five dollars."],
        ["i saw John.", "he ran."],
        ["It is Bob's.", "John sold it.", "iPhones are cheap."],
        ["A dog runs on the beach.", "two children play."],
        ["1. Open the door.", "2. Enter."],
        ["네.", "알겠습니다."],
    ],
)
def test_split_inverts_join(sentences):
    assert split_sentences(" ".join(sentences)) == sentences
    assert join_sentences(sentences) == " ".join(sentences)


@pytest.mark.parametrize("sentences", [["你好。", "下雨了吗？", "是的。"], ["犬が走る。", "猫が寝る。"]])
def test_chinese_and_japanese_have_no_space_between_sentences(sentences):
    assert split_sentences("".join(sentences)) == sentences
    assert join_sentences(sentences) == "".join(sentences)


def test_korean_has_a_space_between_sentences_and_an_empty_sentence_adds_none():
    assert join_sentences(["개가 달린다.", "", "고양이가 잔다."]) == "개가 달린다. 고양이가 잔다."


@settings(max_examples=200)
@given(st.lists(st.sampled_from([*".!?。\"'()“” \n\t😀é犬", ". ", "Dr", "A long enough sentence", "b", "3"])))
def test_no_character_is_lost_or_duplicated(parts):
    text = "".join(parts)
    sentences = split_sentences(text)
    assert "".join("".join(sentences).split()) == "".join(text.split())
    assert all(sentence and sentence == sentence.strip() for sentence in sentences)


def test_line_without_inner_punctuation_skips_the_segmenter(monkeypatch):
    monkeypatch.setitem(sys.modules, "sentencex", None)
    assert split_sentences(' A man\'s café, "closed." ') == ['A man\'s café, "closed."']
    assert split_sentences(" ") == []
    with pytest.raises(ImportError):
        split_sentences("One. Two.")
