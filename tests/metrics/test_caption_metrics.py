"""COCO BLEU, CIDEr-D and ROUGE-L against pycocoevalcap, and the behavior that all text metrics share."""

import random

import numpy as np
import pytest

from keras_align import metrics
from keras_align.errors import UserError
from keras_align.metrics import ngrams

HYPOTHESES = [
    "A dog runs on the grass.",
    "Two men ride bikes",
    "a cat on a mat on a mat",
    "A girl's red kite!",
    "a plate of food",
]
REFERENCES = [
    ["A brown dog runs on the grass.", "The dog is running through a field"],
    ["Two men are riding bikes down a street.", "Cyclists on a road", "two men ride"],
    ["A cat sleeps on a mat."],
    ["A girl flies her red kite.", "The girl's red kite is in the sky."],
    ["A plate of rice and beans.", "Some food on a plate"],
]
TEXT_METRICS = {
    "bleu": metrics.bleu,
    "coco_bleu": lambda *corpus: metrics.coco_bleu(*corpus)[4],
    "cider": metrics.cider,
    "rouge_l": metrics.rouge_l,
}


def generate_corpus(seed):
    """Uses a small vocabulary, so that n-grams repeat. Some sentences are empty or shorter than the maximum order."""
    rng = random.Random(seed)
    words = ["a", "dog", "Dog", "on", "3\u00a01/2", "é"][: rng.randint(2, 6)]

    def generate_sentence(min_length):
        return " ".join(rng.choices(words, k=rng.randint(min_length, rng.choice([3, 9, 70]))))

    image_count = rng.randint(3, 12)
    hypotheses = [generate_sentence(0) for _ in range(image_count)]
    references = [[generate_sentence(1) for _ in range(rng.randint(1, 5))] for _ in range(image_count)]
    return hypotheses, references


def assert_scores_match(actual, expected_corpus_score, expected_sentence_scores):
    expected = 100 * np.array([expected_corpus_score, *expected_sentence_scores])
    np.testing.assert_allclose([actual.score, *actual.sentences], expected, atol=1e-9)


@pytest.mark.parametrize("images_per_block", [1, 4, 1024])
@pytest.mark.parametrize("seed", range(15))
def test_tokenized_scores_match_pycocoevalcap(seed, images_per_block, monkeypatch):
    pytest.importorskip("pycocoevalcap", reason='the reference scorer comes with ".[meteor]"')
    from pycocoevalcap.bleu.bleu import Bleu
    from pycocoevalcap.cider.cider import Cider
    from pycocoevalcap.rouge.rouge import Rouge

    monkeypatch.setattr(ngrams, "IMAGES_PER_BLOCK", images_per_block)
    corpus = generate_corpus(seed)
    hypotheses, references = corpus
    coco_inputs = (dict(enumerate(references)), {index: [text] for index, text in enumerate(hypotheses)})

    assert_scores_match(metrics.cider(*corpus, tokenized=True), *Cider().compute_score(*coco_inputs))
    assert_scores_match(metrics.rouge_l(*corpus, tokenized=True), *Rouge().compute_score(*coco_inputs))
    expected_by_order = zip(*Bleu().compute_score(*coco_inputs, verbose=0), strict=True)
    for actual, expected in zip(metrics.coco_bleu(*corpus, tokenized=True).values(), expected_by_order, strict=True):
        assert_scores_match(actual, *expected)


def test_cider_of_an_exact_unique_caption_is_1000():
    captions = ["one two three four", "five six seven eight"]
    assert metrics.cider(captions, [[caption] for caption in captions]).score == pytest.approx(1000)


def test_rouge_takes_precision_and_recall_from_different_references():
    assert metrics.rouge_l(["a b c"], [["a b c d e f", "b"]]).score == pytest.approx(100)


@pytest.mark.parametrize("batch_size", [1, 2, 5])
def test_fixed_frequencies_make_cider_independent_of_batching(batch_size, tmp_path, monkeypatch):
    corpus_scores = metrics.cider(HYPOTHESES, REFERENCES).sentences
    monkeypatch.setattr(ngrams, "IMAGES_PER_BLOCK", 2)
    metrics.DocumentFrequencies.from_references(REFERENCES).save(tmp_path / "counts.json")
    frequencies = metrics.DocumentFrequencies.load(tmp_path / "counts.json")
    assert (frequencies.images, frequencies.counts["on a"], frequencies.counts["dog"]) == (5, 3, 1)

    batched_scores = []
    for start in range(0, 5, batch_size):
        batch = slice(start, start + batch_size)
        result = metrics.cider(HYPOTHESES[batch], REFERENCES[batch], document_frequencies=frequencies)
        batched_scores += result.sentences
    assert min(corpus_scores) > 0
    assert batched_scores == pytest.approx(corpus_scores)


@pytest.mark.parametrize("sample_count", [1, 3])
def test_cider_of_a_single_image_raises(sample_count):
    with pytest.raises(UserError, match="one image.*document_frequencies"):
        metrics.cider(HYPOTHESES[:sample_count], REFERENCES[:1] * sample_count)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[]", "no document frequencies"),
        ('{"images": 1, "counts": {}}', "at least 2"),
        ('{"images": 2, "counts": {"a dog": 3}}', r"counts\['a dog'\]=3"),
    ],
)
def test_invalid_frequency_file_raises(text, message, tmp_path):
    (tmp_path / "counts.json").write_text(text)
    with pytest.raises(UserError, match=message):
        metrics.DocumentFrequencies.load(tmp_path / "counts.json")


@pytest.mark.parametrize("name", TEXT_METRICS)
def test_empty_hypotheses_score_zero(name):
    result = TEXT_METRICS[name](["", *HYPOTHESES[1:]], REFERENCES)
    assert result.sentences[0] == 0 < result.sentences[1]
    assert TEXT_METRICS[name](["", ""], [["a"], [""]]).score == 0


@pytest.mark.parametrize("name", TEXT_METRICS)
@pytest.mark.parametrize("seed", range(3))
def test_scores_are_invariant_to_image_and_reference_order(name, seed):
    hypotheses, references = generate_corpus(seed)
    original = TEXT_METRICS[name](hypotheses, references)
    permuted = TEXT_METRICS[name](hypotheses[::-1], [texts[::-1] for texts in references[::-1]])
    assert permuted.score == pytest.approx(original.score)
    assert permuted.sentences[::-1] == pytest.approx(original.sentences)


@pytest.mark.parametrize("metric", [*TEXT_METRICS.values(), metrics.meteor])
@pytest.mark.parametrize(
    ("hypotheses", "references", "message"),
    [
        (["a", "b"], [["a"]], "index 1 has no references"),
        (["a"], [["a"], ["b"]], "index 1 has no hypothesis"),
        (["a", "b"], [["a"], "b"], r"`references\[1\]` must be a list"),
        (["a", "b"], [["a"], []], r"`references\[1\]` is empty"),
        (["a", ["b", "c"]], [["a"], ["b"]], r"`hypotheses\[1\]` .* must be a string"),
        ("ab", [["a"], ["b"]], "`hypotheses` must be a list"),
        ([], [], "nothing to score"),
    ],
)
def test_invalid_corpus_error_names_the_first_invalid_item(metric, hypotheses, references, message):
    with pytest.raises(UserError, match=message):
        metric(hypotheses, references)


def test_unsegmented_captions_warn():
    with pytest.warns(UserWarning, match="no spaces"):
        metrics.rouge_l(["一只狗在跑"], [["一只狗在草地上跑"]])
