"""Reading UTF-8 text line by line, in bounded memory."""

import codecs
import gzip
import io
import itertools
import os
import select
import sys
import zlib
from collections.abc import Iterator

from .errors import UserError
from .unsupported_formats import reject_unsupported_format

MAX_LINE_BYTES = 1_000_000  # checked before tokenization, which takes many times a line's size in memory
_BLOCK_BYTES = 256 * 1024  # about 4,000 sentences
_BULK_READ_BYTES = 4096  # after a read of this size the writer probably has more, so it is worth a short wait
_BULK_WAIT_SECONDS = 0.005
_UTF16_BOMS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_SIGNATURE_BYTES = 512
_GZIP_ERRORS = (EOFError, gzip.BadGzipFile, zlib.error)

# A line's text, or the error from decoding it.
Line = str | UserError


def read_lines(path: str | os.PathLike[str], max_bytes: int = sys.maxsize) -> Iterator[str]:
    """Reads a text file lazily.

    Args:
        path: A UTF-8 file, plain or `.gz`.
        max_bytes: The limit on the size of a line.

    Yields:
        Each line, without its terminator or a byte order mark.

    Raises:
        UserError: On reaching a line that is not UTF-8 or exceeds `max_bytes`.
    """
    for chunk in read_line_chunks(path, max_bytes):
        for line in chunk:
            if isinstance(line, UserError):
                raise line
            yield line


def read_line_chunks(path: str | os.PathLike[str], max_bytes: int = MAX_LINE_BYTES) -> Iterator[list[Line]]:
    """Applies `decode_line_chunks` to a plain or `.gz` file."""
    name = os.fspath(path)
    with gzip.open(name, "rb") if name.lower().endswith(".gz") else open(name, "rb") as stream:
        try:
            yield from decode_line_chunks(stream, name, max_bytes)
        except _GZIP_ERRORS as error:
            raise UserError(f"{name} is not a complete gzip file: {error}") from None


def decode_line_chunks(stream: io.BufferedIOBase, name: str, max_bytes: int = MAX_LINE_BYTES) -> Iterator[list[Line]]:
    """Yields the lines of `stream` in chunks, without waiting for more input while it holds a complete line.

    A file or a fast pipe therefore gives large chunks, and an interactive client one line per chunk.

    Args:
        stream: UTF-8 bytes.
        name: The name of the stream, for error messages.
        max_bytes: The limit on the size of a line. The rest of a longer line is discarded as it is read.

    Yields:
        Lists with each line's text, or a `UserError` for a line that is not UTF-8 or exceeds `max_bytes`.
    """
    blocks = _read_blocks(stream)
    first_block = next(blocks)
    _require_utf8_text(first_block, name)
    line_count = 0
    for raw_lines in _split_lines(itertools.chain([first_block], blocks), max_bytes):
        numbered_lines = enumerate(raw_lines, start=line_count + 1)
        yield [_decode_line(raw_line, name, line_number, max_bytes) for line_number, raw_line in numbered_lines]
        line_count += len(raw_lines)


def require_valid_text(line: Line, description: str) -> str:
    """Returns `line` if it can be tokenized, and otherwise raises `UserError`. `description` names the line."""
    if isinstance(line, UserError):
        raise line
    if not isinstance(line, str):
        raise UserError(f"{description} must be a string. Received: {line!r:.60}")
    try:
        byte_count = len(line[: MAX_LINE_BYTES + 1].encode())
    except UnicodeEncodeError:
        raise UserError(f"{description} cannot be encoded as UTF-8: it contains a surrogate.") from None
    if byte_count > MAX_LINE_BYTES:
        raise UserError(f"{description} is over the limit of {MAX_LINE_BYTES:,} bytes; split it into lines.")
    return line


def _require_utf8_text(first_block: bytes, name: str) -> None:
    """Rejects the whole stream, since some of its lines would pass as UTF-8 and give meaningless results."""
    reject_unsupported_format(name, first_block[:_SIGNATURE_BYTES])
    if first_block.startswith(_UTF16_BOMS):
        raise UserError(f"{name}, line 1: the text is not UTF-8 but UTF-16; save it as UTF-8.")


def _decode_line(raw_line: bytes, name: str, line_number: int, max_bytes: int) -> Line:
    if len(raw_line) > max_bytes:
        return UserError(f"{name}, line {line_number} is over the limit of {max_bytes:,} bytes; split it into lines.")
    try:
        return raw_line.decode().removeprefix("\ufeff").rstrip("\r\n")
    except UnicodeDecodeError:
        return UserError(f"{name}, line {line_number}: the text is not UTF-8; save it as UTF-8.")


def _split_lines(blocks: Iterator[bytes], max_bytes: int) -> Iterator[list[bytes]]:
    """Yields the lines that each block completes. A line over `max_bytes` may be truncated, but stays over it.

    Only a line feed ends a line, so that a stray carriage return cannot shift parallel files. The exception is a
    stream with no line feed at all, or none within `max_bytes`: Excel for Mac ends lines with carriage returns.
    """
    separator = None
    pending = bytearray()
    for block in blocks:
        if separator is None and b"\n" in block:
            separator = b"\n"
        elif separator is None and len(pending) + len(block) > max_bytes:
            block = bytes(pending) + block
            separator = b"\r" if b"\r" in block[:max_bytes] else b"\n"
            pending.clear()
        *lines, remainder = [block] if separator is None else block.split(separator)
        if lines:
            lines[0] = bytes(pending) + lines[0]
            pending.clear()
            yield lines
        if len(pending) <= max_bytes:
            pending += remainder
    if pending:
        yield bytes(pending).splitlines() if separator is None else [bytes(pending)]


def _read_blocks(stream: io.BufferedIOBase) -> Iterator[bytes]:
    """Yields the bytes that are available at once, about `_BLOCK_BYTES` at most."""
    block = b""
    try:
        while data := stream.read1(_BLOCK_BYTES):
            block += data
            timeout = _BULK_WAIT_SECONDS if len(data) >= _BULK_READ_BYTES else 0
            if len(block) >= _BLOCK_BYTES or not _wait_until_readable(stream, timeout):
                yield block
                block = b""
    except _GZIP_ERRORS:
        yield block  # the lines before the corrupt data are intact
        raise
    yield block


def _wait_until_readable(stream: io.BufferedIOBase, timeout: float) -> bool:
    try:
        return bool(select.select([stream], [], [], timeout)[0])
    except (OSError, ValueError):  # an in-memory stream, a descriptor above FD_SETSIZE, or Windows
        return False
