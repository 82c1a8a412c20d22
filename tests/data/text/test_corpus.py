import warnings

import numpy as np
import pytest

from keras_align.data import EncodedCorpus
from keras_align.data.dates import date_pairs
from keras_align.text import Tokenizer

PAIRS = date_pairs(50)


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer.learn([text for pair in PAIRS for text in pair], 400)


def test_dataset_reports_skipped_pairs(tokenizer):
    corpus = EncodedCorpus([PAIRS[0], ("", "1985"), ("1985", " "), ("1985 " * 2000, "1985")], tokenizer)
    with pytest.warns(UserWarning) as records:
        corpus.dataset()
    assert [str(record.message) for record in records] == [
        "Skipped 2 pairs with a blank side; the first is pair 2.",
        "Skipped 1 pairs with more than 1024 tokens; the first is pair 4.",
    ]


def test_dataset_without_skipped_pairs_does_not_warn(tokenizer):
    with warnings.catch_warnings(action="error", category=UserWarning):
        EncodedCorpus(PAIRS, tokenizer).dataset()


def test_static_shapes_add_only_padding(tokenizer):
    corpus = EncodedCorpus(PAIRS, tokenizer)
    datasets = [corpus.dataset(100, static_shapes=is_static).as_numpy_iterator() for is_static in (False, True)]
    for (inputs, labels), (padded_inputs, padded_labels) in zip(*datasets, strict=True):
        for ids, padded_ids in zip((*inputs, labels), (*padded_inputs, padded_labels), strict=True):
            assert set(padded_ids.shape) <= {1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48}
            np.testing.assert_array_equal(padded_ids[: ids.shape[0], : ids.shape[1]], ids)
            assert np.count_nonzero(padded_ids) == np.count_nonzero(ids)
