import bz2
import gzip
import io
import lzma
import tarfile
import zipfile

import pytest

from keras_align.data import ParallelTable, ParallelText, read_captions, read_regions, read_relations
from keras_align.errors import UserError

TEXT = b"source,target\na,b\n"
READERS = [
    lambda path: ParallelText(path, path),
    ParallelTable,
    lambda path: read_captions(path, path.parent),
    read_regions,
    read_relations,
]


def build_zip(member_name):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(member_name, TEXT)
    return buffer.getvalue()


def build_tar():
    buffer = io.BytesIO()
    member = tarfile.TarInfo("pairs.csv")
    member.size = len(TEXT)
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        archive.addfile(member, io.BytesIO(TEXT))
    return buffer.getvalue()


FILES = {
    "train.parquet": (b"PAR1\x15\x04\x15\x80", "Parquet"),
    "pairs.xlsx": (build_zip("[Content_Types].xml"), "xlsx"),
    "pairs.zip": (build_zip("pairs.csv"), "ZIP"),
    "pairs.tar": (build_tar(), "tar archive"),
    "pairs.tar.gz": (gzip.compress(build_tar()), "tar archive"),
    "pairs.tgz": (gzip.compress(build_tar()), "gzip"),
    "pairs.bz2": (bz2.compress(TEXT), "bzip2"),
    "pairs.xz": (lzma.compress(TEXT), "xz"),
    "pairs.tmx": (b'\xef\xbb\xbf<?xml version="1.0"?>\n<!DOCTYPE tmx>\n<tmx version="1.4">\n', "TMX"),
    "pairs.xlf": (b'<xliff version="1.2">\n', "XLIFF"),
    "newstest.sgm": (b'<srcset setid="newstest" srclang="any">\n<seg id="1">a</seg>\n', "SGML"),
    "pairs.xml": (b'<?xml version="1.0"?>\n<dataset>\n', "XML"),
}


@pytest.mark.parametrize("file_name", FILES)
def test_every_reader_names_the_unsupported_format(tmp_path, file_name):
    content, format_name = FILES[file_name]
    (tmp_path / file_name).write_bytes(content)
    for read in READERS:
        with pytest.raises(UserError, match=f"{file_name} is an? [^;]*{format_name}"):
            read(tmp_path / file_name)


@pytest.mark.parametrize("line", ["PAR1 is a receptor.", "<b>Bold</b> text.", "<2de> Hello.", "x" * 257 + "ustard"])
def test_text_that_resembles_a_signature_is_read(tmp_path, line):
    (tmp_path / "text").write_text(line)
    assert list(ParallelText(tmp_path / "text", tmp_path / "text")) == [(line, line)]
