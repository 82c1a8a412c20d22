import warnings

import pytest

from keras_align.data import ParallelText
from keras_align.errors import UserError


@pytest.fixture
def read_pairs(tmp_path):
    def write_and_read(source, target):
        (tmp_path / "source").write_text(source)
        (tmp_path / "target").write_text(target)
        return list(ParallelText(tmp_path / "source", tmp_path / "target"))

    return write_and_read


@pytest.mark.parametrize("target", ["x\ny\nz\n\n", "x\ny\n\nz\n"])
def test_misaligned_blank_line_raises_when_line_counts_match(read_pairs, target):
    with pytest.raises(UserError, match="line 2 is blank in only one"):
        read_pairs("a\n\nb\nc\n", target)


@pytest.mark.parametrize("target", ["x\n \ny\n\n", "x\nuntranslated\ny\n"])
def test_aligned_blank_lines_do_not_warn(read_pairs, target):
    with warnings.catch_warnings(action="error"):
        assert read_pairs("a\n\nb\n", target)[2] == ("b", "y")


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        pytest.param("a\n" + "b" * 2**20, "x\ny\n", "source, line 2 is over the limit", id="oversized line"),
        ("a\nb\n", "x\n", "source has 2 lines but .*target has 1"),
        ("a\n", "\n", "target holds no text"),
        ('{"translation": {"en": "a", "de": "b"}}\n', "x\n", "source is JSON.*--pairs"),
        ("a\nb\nc\n", '[\n{"de": "b"}\n]\n', "target is JSON.*--pairs"),
    ],
)
def test_invalid_files_raise(read_pairs, source, target, message):
    with pytest.raises(UserError, match=message):
        read_pairs(source, target)
