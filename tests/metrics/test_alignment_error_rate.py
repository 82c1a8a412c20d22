import numpy as np
import pytest

from keras_align.errors import UserError
from keras_align.metrics import aer, read_alignments


def write_and_read_alignments(directory, hypotheses, references, *bases):
    (directory / "predicted").write_text(hypotheses)
    (directory / "gold").write_text(references)
    return read_alignments(directory / "predicted", directory / "gold", *bases)


@pytest.mark.parametrize("seed", range(5))
def test_aer_matches_the_formula_on_link_matrices(seed):
    predicted, sure, possible = np.random.default_rng(seed).random((3, 6, 5, 7)) < 0.3
    match_counts = (predicted & sure).sum((1, 2)) + (predicted & (sure | possible)).sum((1, 2))
    link_counts = predicted.sum((1, 2)) + sure.sum((1, 2))
    result = aer(*([np.argwhere(matrix) for matrix in matrices] for matrices in (predicted, sure, possible)))
    assert result.score == pytest.approx(100 * (1 - match_counts.sum() / link_counts.sum()))
    assert result.sentences == pytest.approx(100 * (1 - match_counts / link_counts))


def test_empty_prediction_scores_100():
    assert aer([[]], [[(0, 0)]]).score == 100


def test_base_is_inferred_per_file(tmp_path):
    predicted, gold = write_and_read_alignments(tmp_path, "0-0 1-2\n" * 10, "1-1 2p3 3?3 4P1\n" * 10)
    assert predicted.base == 0
    assert gold.base == 1
    assert predicted.sure[0] == {(0, 0), (1, 2)}
    assert gold.sure[0] == {(0, 0)}
    assert gold.possible[0] == {(0, 0), (1, 2), (2, 2), (3, 0)}


@pytest.mark.parametrize(("gold_line", "line_count"), [("1-1 2-2\n", 2), ("1-1 0-2\n", 10)], ids=["short", "null-word"])
def test_ambiguous_base_raises(gold_line, line_count, tmp_path):
    with pytest.raises(UserError, match="gold is 0-based or 1-based; pass --references-base"):
        write_and_read_alignments(tmp_path, "0-0\n" * line_count, gold_line * line_count)


def test_explicit_base_is_applied_and_validated(tmp_path):
    predicted, gold = write_and_read_alignments(tmp_path, "1-1\n", "1-1\n", 0, 1)
    assert predicted.sure == [{(1, 1)}]
    assert gold.sure == [{(0, 0)}]
    with pytest.raises(UserError, match="predicted, line 2: 0-1 contains index 0"):
        write_and_read_alignments(tmp_path, "1-1\n0-1\n", "1-1\n1-1\n", 1, 1)
    with pytest.raises(UserError, match="references_base=2"):
        write_and_read_alignments(tmp_path, "2-2\n", "2-2\n", 1, 2)


def test_malformed_link_raises(tmp_path):
    with pytest.raises(UserError, match="gold, line 2: '1:1' is not a link"):
        write_and_read_alignments(tmp_path, "0-0\n0-0\n", "0-0\n1:1\n")
