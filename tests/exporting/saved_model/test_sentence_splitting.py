import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from keras_align.exporting.saved_model.sentence_splitting import join_sentences, split_sentences


def split_text(text):
    return [sentence.decode() for sentence in split_sentences(tf.constant([text])).values.numpy()]


@pytest.mark.parametrize(
    "sentences",
    [
        ["A dog runs on the beach.", "Two children play in the snow!", "Does a woman read?", "Yes."],
        ["Dr. Smith met Mrs. Jones at 3.30 p.m. on Mt. Hood.", "It rained."],
        ["The U.S. Army hired J. K. Rowling, e.g. for No. 5."],
        ["They moved to the U.S.", "They like apples, pears, etc.", "The end."],
        ['He said, "Stop."', '"Why?" she asked.', "(Nobody knew.)", "3 people left."],
        ["He is 25.", "Dogs don't.", "It costs 3.50.", "Meet at the café.", "No.", "Never."],
        ["Am 3. Oktober kam z. B. Prof. Müller.", "Über 20 Gäste feierten den 50. Geburtstag."],
        ["I am 20.", "She is 30."],
        ["1. Open the door.", "2. Enter."],
        ["a dog runs .", "dr. smith sleeps .", "two cats play ."],
        ["« Il pleut. »", "Où vas-tu ?", "¿Qué pasa?", "Собака бежит.", "कुत्ता दौड़ता है।", "बिल्ली सोती है।"],
        ["See example.com/a.B for v1.2... or not."],
        [""],
    ],
    ids=lambda sentences: sentences[0][:20],
)
def test_text_is_split_at_sentence_boundaries(sentences):
    assert split_text(" ".join(sentences)) == sentences


def test_unspaced_scripts_and_blank_lines_are_split():
    assert split_text("犬が走る。「猫は？」鳥だ。") == ["犬が走る。", "「猫は？」", "鳥だ。"]
    assert split_text("Title\n\nA wrapped\nsentence") == ["Title", "A wrapped\nsentence"]


@given(
    st.lists(st.sampled_from(["Dr", "A", "the", "The", "3", ".", ". ", "? ", '"', "。", " ", "\n", "é"]), max_size=30)
)
def test_only_whitespace_is_removed(parts):
    text = "".join(parts)
    assert "".join("".join(split_text(text)).split()) == "".join(text.split())


def test_sentences_are_joined_with_a_space_except_in_unspaced_scripts():
    joined = join_sentences(tf.ragged.constant([["A.", "", "B."], ["犬。", "猫。"], [""]]))
    assert [text.decode() for text in joined.numpy()] == ["A. B.", "犬。猫。", ""]
