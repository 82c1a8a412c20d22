"""Mutates a valid file of each format. A reader must return a valid result or raise a `UserError`."""

import faulthandler
import json
import os
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keras_align.data import ParallelTable, ParallelText, read_captions, read_regions, read_relations
from keras_align.errors import UserError
from keras_align.metrics import DocumentFrequencies, read_alignments, read_scene_graph
from keras_align.metrics.corpus_reader import read_corpus, read_references
from keras_align.runtime.lines import read_lines
from support.region_files import build_feature_line, build_record

EXAMPLE_COUNT = int(os.environ.get("FUZZ_EXAMPLES", 60))
BYTE_FRAGMENTS = [character.encode() for character in "\t\n\r\"',;|#/\\.-0 \0[{\u2028\ufeff²"]
BYTE_FRAGMENTS += [b"\xff", b"..", b".jpg", b"\\ud800", b"9" * 5000, b"[" * 5000]
JSON_VALUES = [None, True, -1, 0, 2.0, 1e300, 10**400, float("nan"), "", "\ud800", "../a", "\0"]
JSON_VALUES += [[], {}, [[]], [0] * 4, [None]]
REPEATED_FRAGMENTS = ['"', '"a"\t', " ", ",", "a.jpg#1", "#1", "(", "{", "[", "['a',", "1"]
LONG_LINE_LENGTH = 120_000


def read_valid_captions(path):
    images = [image for split in read_captions(path, path.with_name("images")) for image in split]
    for image in images:
        assert image.path.parent.name == "images"
        assert all(caption.encode() for caption in image.captions)  # raises on a surrogate
    return [caption for image in images for caption in image.captions]


def read_valid_pairs(path):
    return [(source.encode().decode(), target.encode().decode()) for source, target in ParallelTable(path)]


def read_valid_regions(path):
    file = read_regions(path)
    regions = file.of("a.jpg", 1)
    masks = regions.masks((8, 8), 2)
    assert np.isfinite(regions.boxes).all()
    assert ((masks >= 0) & (masks <= 1)).all()
    assert len(regions.names) == len(regions.confidences) == len(masks)
    assert set(regions.names) <= set(file.class_names)
    return regions.boxes.tolist()


def read_split_list(path):
    return read_captions(path.with_name("valid.csv"), path.with_name("images"), [path])


IMAGES = [{"id": 1, "file_name": "a.jpg", "width": 8, "height": 8}]
CAPTION = {"image_id": 1, "caption": "a dog"}
SENTENCES = [{"raw": "a"}, {"tokens": ["b"]}]
KARPATHY_IMAGE = {"filename": "a.jpg", "filepath": "", "split": "train", "cocoid": 1, "sentences": SENTENCES}
INSTANCES = {"images": IMAGES, "categories": [{"id": 1, "name": "dog"}], "annotations": [build_record(1, iscrowd=0)]}
MASKS = [[[0, 0, 5, 0, 5, 5]], {"size": [2, 2], "counts": "121"}, {"size": [2, 2], "counts": [1, 3]}]
DETECTIONS = [build_record(1, score=0.5, category_name="dog", segmentation=mask) for mask in MASKS]
ANNOTATED_OBJECT = {"category": 0, "bbox": [1, 2, 3, 4]}
RELATION = {"subject": ANNOTATED_OBJECT, "predicate": "on", "object": ANNOTATED_OBJECT}
# Each format's valid content, as text or a JSON value, and its reader.
FORMATS = {
    "coco captions": ({"images": IMAGES, "annotations": [CAPTION]}, read_valid_captions),
    "karpathy": ({"images": [KARPATHY_IMAGE]}, read_valid_captions),
    "token": ("a.jpg#0\ta dog\nb.jpg#1\ta cat\n", read_valid_captions),
    "token with spaces": ("a.jpg#0 a dog\nb.jpg#1 a cat\n", read_valid_captions),
    "caption csv": ("image,caption\na.jpg,\"a, b\"\nb.jpg,['c' 'd']\n", read_valid_captions),
    "caption bars": ("image_name| comment_number| comment\na.jpg| 0| a dog\n", read_valid_captions),
    "caption records": ([{"image": "a.jpg", "text": ["a"], "split": "train"}] * 2, read_valid_captions),
    "split list": ("a.jpg\nb\n", read_split_list),
    "instances": (INSTANCES, read_valid_regions),
    "detections": (DETECTIONS, read_valid_regions),
    "features": (build_feature_line(1) + build_feature_line(2, (), ()), read_valid_regions),
    "relations": ({"a.jpg": [RELATION]}, read_relations),
    "pair csv": ('en;de\n"a; b";c\nd;e\n', read_valid_pairs),
    "pair tabs": ('a "b"\tc\nd\te\n', read_valid_pairs),
    "pair records": ([{"translation": {"en": "a", "de": "b"}}] * 2, read_valid_pairs),
    "pair json lines": ('{"en": "a", "de": "b"}\n' * 2, read_valid_pairs),
    "parallel text": ("a\nb\n", lambda path: list(ParallelText(path, path.with_name("valid.csv")))),
    "scored text": ("a\n\nb\n", lambda path: read_corpus(path, [path, path])),
    "scored results": ([CAPTION], lambda path: read_corpus(path, [path])),
    "references": ({"annotations": [CAPTION]}, lambda path: read_references([path])),
    "word alignments": ("0-0 1p2\n2-1\n", lambda path: read_alignments(path, path)),
    "scene graphs": ("( cat , on , mat ) , ( mat )\n", lambda path: list(map(read_scene_graph, read_lines(path)))),
    "frequencies": ({"images": 2, "counts": {"a dog": 1}}, DocumentFrequencies.load),
}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("fuzz")
    (directory / "images").mkdir()
    for name in ("a.jpg", "b.jpg"):
        (directory / "images" / name).touch()
    (directory / "valid.csv").write_text("a.jpg,a dog\nb.jpg,a cat\n")
    (directory / "objects.json").write_text('["dog"]')
    return directory


@pytest.fixture(autouse=True)
def abort_on_hang():
    faulthandler.dump_traceback_later(600, exit=True, file=2)
    yield
    faulthandler.cancel_dump_traceback_later()


def try_read(read, path, content):
    """Returns the reader's result, or its `UserError`. Any other exception propagates."""
    path.write_bytes(content)
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        try:
            return read(path)
        except UserError as error:
            return error


def generate_mutations(value):
    """Yields every result of replacing or deleting one node of a JSON value."""
    yield from JSON_VALUES
    if isinstance(value, dict):
        for key, child in value.items():
            yield {other_key: value[other_key] for other_key in value if other_key != key}
            yield from (value | {key: mutation} for mutation in generate_mutations(child))
    elif isinstance(value, list):
        for index, child in enumerate(value):
            yield value[:index] + value[index + 1 :]
            yield from ([*value[:index], mutation, *value[index + 1 :]] for mutation in generate_mutations(child))


@pytest.mark.parametrize("read", [lambda path: "\ud800".encode(), lambda path: np.zeros(3).reshape(2)])
def test_incidental_value_errors_fail_the_fuzz_tests(directory, read):
    with pytest.raises(ValueError):
        try_read(read, directory / "file.txt", b"")


@pytest.mark.parametrize("format_name", FORMATS)
def test_mutated_bytes_raise_only_user_errors(directory, format_name):
    content, read = FORMATS[format_name]
    valid_bytes = (content if isinstance(content, str) else json.dumps(content)).encode()
    path = directory / ("file.txt" if isinstance(content, str) else "file.json")
    assert not isinstance(try_read(read, path, valid_bytes), UserError)
    fragments = st.sampled_from(BYTE_FRAGMENTS) | st.binary(max_size=3)
    edit = st.tuples(st.integers(0, len(valid_bytes)), st.integers(0, 6), fragments)

    @settings(max_examples=EXAMPLE_COUNT)
    @given(st.lists(edit, min_size=1, max_size=3))
    def check_edits(edits):
        mutated_bytes = valid_bytes
        for start, length, fragment in edits:
            mutated_bytes = mutated_bytes[:start] + fragment + mutated_bytes[start + length :]
        try_read(read, path, mutated_bytes)

    check_edits()


@pytest.mark.parametrize(
    "format_name", [name for name, (content, _) in FORMATS.items() if not isinstance(content, str)]
)
def test_mutated_json_raises_only_user_errors(directory, format_name):
    content, read = FORMATS[format_name]
    for mutation in generate_mutations(content):
        try_read(read, directory / "file.json", json.dumps(mutation).encode())


@pytest.mark.parametrize("fragment", REPEATED_FRAGMENTS)
def test_long_repetitive_lines_give_the_expected_result(directory, fragment):
    """These lines are the worst case of a backtracking pattern, which would not finish or would truncate them."""
    line = fragment * (LONG_LINE_LENGTH // len(fragment)) + "x"

    def read_after(format_name, prefix):
        return try_read(FORMATS[format_name][1], directory / "file.txt", f"{prefix}{line}\n".encode())

    assert read_after("token with spaces", "a.jpg#0 a\na.jpg#1 ") == ["a", " ".join(line.split())]
    assert read_after("scored text", "a\n").hypotheses == ["a", line.strip().replace("\t", " ")]
    assert read_after("features", FORMATS["features"][0]) == [[1, 2, 9, 7], [0, 0, 2, 2]]
    if "\t" not in fragment:
        assert read_after("token", 'a.jpg#0\t5"\na.jpg#1\t') == ['5"', " ".join(line.split())]
        assert read_after("pair tabs", "a.\tb.\nc.\t") == [("a.", "b."), ("c.", line.strip())]
    for format_name in ("token", "split list", "pair tabs", "word alignments", "scene graphs"):
        for prefix in ("", FORMATS[format_name][0]):
            assert isinstance(read_after(format_name, prefix), UserError), (format_name, prefix)
    assert isinstance(read_after("features", ""), UserError)
