import random
import shutil

import pytest

from keras_align.metrics import tokenize_caption

EDGE_CASES = [
    "A man's dog and the dogs' toys.",
    "It CAN'T be; they won't, and we cannot... I'm gonna go!!",
    'A sign reads "Stop" (in red) [sic] near St. Mary’s Ave. at 5 p.m.',
    "A 3-year-old in a t-shirt -- black/white -- w/ 3 1/2 cookies, 1,000 sheep & $5.50",
    "Rock'n'roll at 10:30 o'clock in the '80s for AT&T and at&t",
    "Two dogs.Three cats,four birds , and a U.S. flag .",
    "A café with ½ a crêpe for €3 😀",
    "a dog 's toy is n't No. 5 &amp; #1",
    "A tab\tand a ||| and a\nnewline",
    "...",
]


def generate_captions(count):
    rng = random.Random(0)
    words = ["a", "Dog", "man's", "boys'", "isn't", "T-shirt", "2", "4x4", "3.5", "Mr.", "and/or", "&", "TV"]
    templates = ["{}"] * 6 + ["{},", "{}.", '"{}"', "({})", "{}!", "{} -", "{}:"]
    captions = []
    for _ in range(count):
        tokens = [rng.choice(templates).format(rng.choice(words)) for _ in range(8)]
        captions.append(" ".join([*tokens, "end"]))
    return captions


@pytest.mark.integration
@pytest.mark.skipif(not shutil.which("java"), reason="the reference tokenizer requires Java")
def test_tokens_match_the_stanford_tokenizer():
    ptb = pytest.importorskip(
        "pycocoevalcap.tokenizer.ptbtokenizer", reason='the reference tokenizer comes with ".[meteor]"'
    )
    captions = EDGE_CASES + generate_captions(400)
    expected = ptb.PTBTokenizer().tokenize({0: [{"caption": caption} for caption in captions]})[0]
    assert [tokenize_caption(caption) for caption in captions] == expected


def test_words_with_combining_marks_are_normalized_and_not_split():
    word = "विश्वविद्यालय" * 8
    assert tokenize_caption(f"{word}, Cafe\u0301.") == f"{word} caf\u00e9"


def test_output_is_one_line_and_preserves_alphanumeric_characters():
    rng = random.Random(1)
    for _ in range(500):
        text = "".join(rng.choices("xyZ中 .,'-/\n\r\u2028\x00@#<>1", k=rng.randint(0, 20)))
        tokens = tokenize_caption(text)
        assert len(tokens.splitlines()) <= 1
        assert [*filter(str.isalnum, tokens)] == [*filter(str.isalnum, text.lower())]
