import itertools

import pytest

import keras_align as ka
from keras_align.data.dates import date_pairs
from keras_align.training.tasks.sentence_level import infer_split_sentences

SENTENCES = [
    ("A dog runs through the park.", "Ein Hund läuft durch den Park."),
    ("Dr. Smith bought 2 apples on Monday.", "Dr. Smith kaufte am Montag 2 Äpfel."),
    ("two children are playing outside", "zwei kinder spielen draußen"),
]
PARAGRAPH = ("A dog runs. A cat sleeps.", "Ein Hund läuft. Eine Katze schläft.")
CORPORA = {
    "sentences": (SENTENCES, True),
    "few_lines_of_two_sentences": (SENTENCES * 10 + [PARAGRAPH], True),
    "english_to_chinese": ([("The children are playing in the garden.", "孩子们在花园里玩。")], True),
    "japanese_to_english": ([("子供たちは庭で遊んでいる。", "The children are playing in the garden.")], True),
    "many_lines_of_two_sentences": (SENTENCES + [PARAGRAPH], None),
    "paragraphs": ([PARAGRAPH], False),
    "headlines": (
        [("The city council voted on Monday to close the old bridge for repairs.", "City to close it")],
        False,
    ),
    "dates": (date_pairs(50), False),
    "abbreviated_dates": ([("Sat. 5 Jan. 2020", "2020-01-05"), ("Sun 6 Jan 2020", "2020-01-06")], False),
    "dates_in_words": ([("the fifth of May", "2020-05-05")], False),
    "glossary": ([("dog", "Hund"), ("red car", "rotes Auto")], None),
    "transliteration": ([("a n n a", "а н н а"), ("b o r i s", "б о р и с")], None),
}


@pytest.mark.parametrize(("pairs", "expected"), CORPORA.values(), ids=CORPORA)
def test_split_sentences_is_inferred_or_left_to_the_default(pairs, expected):
    corpus = ka.data.EncodedCorpus(pairs, ka.Tokenizer.learn(itertools.chain.from_iterable(pairs), 400))
    for default in (False, True, None):
        assert infer_split_sentences(corpus, default) is (default if expected is None else expected)
