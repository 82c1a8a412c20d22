"""Identifying file formats that would otherwise be misread as lines of text."""

import re

from .errors import UserError

_PROLOG = rb"(?:\xef\xbb\xbf)?\s*+(?:<[?!][^>]*+>\s*+)*+"
# Each format's first bytes. The first match is reported.
_SIGNATURES = {
    "a Parquet file": rb"PAR1[^ -~\s]",
    "an Excel workbook (xlsx or xls)": rb"PK\x03\x04.*(?:xl/|\[Content_Types\])|\xd0\xcf\x11\xe0",
    "a ZIP or tar archive": rb"PK\x03\x04|.{257}ustar(?:\x0000|  \0)",
    "a bzip2, xz, Zstandard, 7z or RAR archive": rb"BZh[1-9]1AY&SY|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!\x1a",
    "a gzip archive whose name lacks .gz": rb"\x1f\x8b",
    "a TMX file": _PROLOG + rb"<tmx\b",
    "an XLIFF file": _PROLOG + rb"<xliff\b",
    "an SGML or XML file": _PROLOG + rb"<(?i:srcset|refset|tstset|mteval|doc [^>]*docid=|seg id=)|.{,3}<\?xml ",
}


def reject_unsupported_format(file_name: str, first_bytes: bytes) -> None:
    """Raises a `UserError` that names the format if the file is an archive, a binary table or markup."""
    for description, signature in _SIGNATURES.items():
        if re.match(signature, first_bytes, re.DOTALL):
            raise UserError(f"{file_name} is {description}; extract or convert it to plain text, CSV or JSON Lines.")
