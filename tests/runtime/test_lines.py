"""Reading lines: terminators, invalid lines, chunking and memory."""

import gzip
import io
import os
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keras_align.errors import UserError
from keras_align.runtime.lines import decode_line_chunks, read_line_chunks, read_lines


class BlockStream(io.BufferedIOBase):
    """Returns one of `blocks` per read, as a pipe does."""

    def __init__(self, blocks):
        self.blocks = iter(blocks)

    def read1(self, size=-1):
        return next(self.blocks, b"")


def decode_blocks(blocks, max_bytes=1_000_000):
    """Returns the lines, with `None` for an invalid one."""
    chunks = decode_line_chunks(BlockStream(blocks), "input", max_bytes)
    return [line if isinstance(line, str) else None for chunk in chunks for line in chunk]


@settings(max_examples=100)
@given(st.lists(st.text("aé犬 \u2028", max_size=8), min_size=1), st.integers(1, 20))
def test_lines_do_not_depend_on_the_block_size(lines, block_size):
    data = "".join(f"{line}\n" for line in lines).encode()
    blocks = [data[start : start + block_size] for start in range(0, len(data), block_size)]
    assert decode_blocks(blocks, max_bytes=10) == [line if len(line.encode()) <= 10 else None for line in lines]


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (b"", []),
        (b"\xef\xbb\xbfa\r\n\r\nb", ["a", "", "b"]),
        (b"a\rb\nc\n", ["a\rb", "c"]),
        (b"a\rb\r", ["a", "b"]),
        (b"a\ncaf\xe9\nb\n", ["a", None, "b"]),
    ],
)
def test_terminators_and_invalid_bytes(data, expected):
    assert decode_blocks([data]) == expected


@pytest.mark.parametrize("lines_per_block", [1, 9])
def test_file_with_only_carriage_returns_may_exceed_the_line_limit(lines_per_block):
    blocks = [b"abc\r" * lines_per_block] * (9 // lines_per_block)
    assert decode_blocks(blocks, max_bytes=10) == ["abc"] * 9


@pytest.mark.parametrize(
    ("data", "message"), [("a\nb\n".encode("utf-16"), "UTF-16"), (gzip.compress(b"a\n"), "gzip archive")]
)
def test_utf16_or_gzip_stream_is_rejected(data, message):
    with pytest.raises(UserError, match=message):
        decode_blocks([data])


@pytest.mark.parametrize("prefix", [[], [b"first\n"]])
def test_line_of_800_megabytes_is_skipped_in_bounded_memory(prefix):
    blocks = [*prefix, *[b"x" * 250_000] * 3200, b"\nlast\n"]
    tracemalloc.start()
    try:
        lines = decode_blocks(blocks)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert lines[len(prefix) :] == [None, "last"]
    assert peak_bytes < 10_000_000


def test_long_line_in_a_gzip_file_is_skipped_in_bounded_memory(tmp_path):
    path = tmp_path / "text.gz"
    path.write_bytes(gzip.compress(b"x" * 1_000_000) * 40 + gzip.compress(b"\nlast\n"))
    tracemalloc.start()
    try:
        error, last_line = (line for chunk in read_line_chunks(path) for line in chunk)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert "line 1 is over the limit of 1,000,000 bytes" in str(error)
    assert last_line == "last"
    assert peak_bytes < 10_000_000


def test_pipe_yields_its_complete_lines_without_waiting_for_more():
    read_descriptor, write_descriptor = os.pipe()
    os.set_blocking(read_descriptor, False)  # a premature read then ends the stream, instead of hanging the test
    with open(read_descriptor, "rb") as reader, open(write_descriptor, "wb", buffering=0) as writer:
        chunks = decode_line_chunks(reader, "pipe")
        writer.write(b"a\nb\nc")
        assert next(chunks) == ["a", "b"]
        writer.write(b"d\n")
        assert next(chunks) == ["cd"]


@pytest.mark.parametrize("name", ["text", "text.gz"])
def test_file_yields_large_chunks(name, tmp_path):
    data = b"".join(b"%60d\n" % number for number in range(20_000))
    (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
    chunks = list(read_line_chunks(tmp_path / name))
    assert all(len(chunk) > 4000 for chunk in chunks[:-1])
    assert [int(line) for chunk in chunks for line in chunk] == list(range(20_000))


def test_read_lines_raises_at_the_first_invalid_line(tmp_path):
    (tmp_path / "text").write_bytes(b"a\ncaf\xe9\n")
    lines = read_lines(tmp_path / "text")
    assert next(lines) == "a"
    with pytest.raises(UserError, match="text, line 2: the text is not UTF-8"):
        next(lines)
