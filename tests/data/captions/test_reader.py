import csv
import gzip
import io
import json
import logging
import unicodedata

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from keras_align.data import read_captions
from keras_align.errors import UserError

CAPTIONS = {
    "1.jpg": ["A dog, 1,000 leaves; a rake .", '" Stop " says a sign'],
    "café au lait.jpg": ["Un café 猫 🙂"],
    "3.jpg": ["Two cats # 2 sleep"],
}
NUMBERED_ROWS = [(name, index, caption) for name in CAPTIONS for index, caption in enumerate(CAPTIONS[name])]
ROWS = [(name, caption) for name, _, caption in NUMBERED_ROWS]


def format_table(header, rows, **options):
    stream = io.StringIO()
    csv.writer(stream, lineterminator="\n", **options).writerows([header, *rows] if header else rows)
    return stream.getvalue()


def format_list_table(format_list):
    return format_table(
        ["raw", "split", "filename"], [(format_list(CAPTIONS[name]), "train", name) for name in CAPTIONS]
    )


def format_json_lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


TEXT_FILES = {
    "token": "".join(f"{name}#{index}\t{caption}\n" for name, index, caption in NUMBERED_ROWS),
    "token with spaces": "".join(f"{name}#{index} {caption}\n" for name, index, caption in NUMBERED_ROWS),
    "kaggle": format_table(["image", "caption"], ROWS),
    "semicolons": format_table(["Image", "CAPTION "], ROWS, delimiter=";"),
    "quoted tabs": format_table(["file_name", "text"], ROWS, delimiter="\t", quoting=csv.QUOTE_ALL),
    "no header": format_table(None, ROWS),
    "extra columns": format_table(
        ["", "caption", "image", "comment"], [(index, caption, name, "ok") for name, index, caption in NUMBERED_ROWS]
    ),
    "unnamed column": format_table(["image", "caption", ""], [(*row, "checked") for row in ROWS]),
    "numbered columns": format_table(
        ["image", "caption_1", "caption_2"], [(name, *CAPTIONS[name]) for name in CAPTIONS]
    ),
    "json lists": format_list_table(json.dumps),
    "python lists": format_list_table(repr),
    "numpy lists": format_list_table(lambda captions: str(np.array(captions, object))),
    # As in Flickr30k's file, one line lacks its second bar.
    "flickr30k": "image_name| comment_number| comment\n"
    + "".join(f"{name}| {index}{'  ' if name == '3.jpg' else '|'} {text}\n" for name, index, text in NUMBERED_ROWS),
}
COCO = {
    "images": [{"id": 7 + index, "file_name": name} for index, name in enumerate(CAPTIONS)],
    "annotations": [{"image_id": 7 + list(CAPTIONS).index(name), "caption": caption} for name, caption in ROWS],
}
KARPATHY = {
    "images": [{"filename": name, "sentences": [{"raw": text} for text in CAPTIONS[name]]} for name in CAPTIONS]
}
JSON_FILES = {
    "coco": json.dumps(COCO, indent=1, ensure_ascii=False),
    "karpathy": json.dumps(KARPATHY, indent=1, ensure_ascii=False),
    "json lines": format_json_lines({"file_name": name, "text": caption} for name, caption in ROWS),
    "json lines with lists": format_json_lines({"image": name, "captions": CAPTIONS[name]} for name in CAPTIONS),
}
TRANSFORMS = {
    "identity": lambda text: text,
    "bom and crlf": lambda text: "\ufeff" + text.replace("\n", "\r\n").rstrip(),
    "cr": lambda text: text.replace("\n", "\r"),
    "blank rows": lambda text: "\n" + text.replace("\n", "\n \n"),
    "nfd": lambda text: unicodedata.normalize("NFD", text),
    "upper-case suffix": lambda text: text.replace(".jpg", ".JPG"),
    "unicode line breaks": lambda text: text.replace("cats #", "cats\u2028#").replace("Un café", "Un\x85café"),
}


@pytest.fixture
def image_directory(tmp_path):
    directory = tmp_path / "my photos é"
    directory.mkdir()
    for name in CAPTIONS:
        (directory / name).touch()
    return directory


@pytest.fixture
def read_splits(tmp_path, image_directory):
    def write_and_read(content, split_lists=(), **options):
        (tmp_path / "captions").write_bytes((content if isinstance(content, str) else json.dumps(content)).encode())
        for name, text in split_lists:
            (tmp_path / name).write_bytes(text.encode())
        list_paths = [tmp_path / name for name, _ in split_lists]
        return read_captions(tmp_path / "captions", image_directory, list_paths, **options)

    return write_and_read


def get_captions(splits):
    return {image.path.name: image.captions for split in splits for image in split}


def get_file_names(splits):
    return [sorted(image.path.name for image in split) for split in splits]


@pytest.mark.filterwarnings("ignore:.*line 3 is the header")
@pytest.mark.parametrize("format_name", [*TEXT_FILES, *JSON_FILES])
def test_equivalent_formats_give_the_same_captions(read_splits, format_name):
    text = (TEXT_FILES | JSON_FILES)[format_name]
    for transform_name, transform in TRANSFORMS.items():
        assert get_captions(read_splits(transform(text))) == CAPTIONS, transform_name
    if format_name in TEXT_FILES:
        assert get_captions(read_splits(f"Holiday captions, 2024;;\n,,\n{text}")) == CAPTIONS


def test_gzip_file_is_read(tmp_path, image_directory):
    (tmp_path / "captions.gz").write_bytes(gzip.compress(TEXT_FILES["kaggle"].encode()))
    assert get_captions(read_captions(tmp_path / "captions.gz", image_directory)) == CAPTIONS


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("image,caption\n1.jpg,1,000 leaves, red,,\n", "1,000 leaves, red"),
        ('image,caption\n1.jpg, "two\nlines, one\tcaption"\n', "two lines, one caption"),
        ("image,caption,\n1.jpg,a dog, running\n", "a dog, running"),
        ("image, caption, \n1.jpg, a dog, checked\n", "a dog"),
        ("image,caption\n1.jpg,[blurred] a dog [brown]\n", "[blurred] a dog [brown]"),
    ],
)
def test_separators_and_brackets_within_a_caption_are_preserved(read_splits, text, expected):
    assert get_captions(read_splits(text)) == {"1.jpg": [expected]}


@pytest.mark.parametrize(
    ("header", "columns"),
    [
        (["image", "text", "description"], {"caption_column": "description"}),
        (["image", "caption_de", "caption_en"], {"caption_column": "caption_en"}),
        (["Bild", "Autor", "Beschreibung"], {"image_column": "bild", "caption_column": "Beschreibung"}),
        (None, {"image_column": 1, "caption_column": "3"}),
    ],
)
def test_ambiguous_table_raises_until_its_columns_are_selected(read_splits, header, columns):
    text = format_table(header, [(name, "other", caption) for name, caption in ROWS])
    with pytest.raises(UserError, match="Its columns are 1 .*--image-column .*--caption-column"):
        read_splits(text)
    assert get_captions(read_splits(text, **columns)) == CAPTIONS


@pytest.mark.parametrize(
    ("format_name", "expected"),
    [
        ("extra columns", "image column 'image', caption column 'caption'"),
        ("numbered columns", "image column 'image', caption column 'caption_1' and 'caption_2'"),
        ("no header", "image column 1, caption column 2"),
    ],
)
def test_selected_columns_are_logged(read_splits, caplog, format_name, expected):
    with caplog.at_level(logging.INFO, "keras_align"):
        read_splits(TEXT_FILES[format_name])
    assert [message.partition(": ")[2] for message in caplog.messages] == [expected]


def test_column_arguments_do_not_apply_to_coco_json(read_splits):
    with pytest.raises(UserError, match="--caption-column apply to tables"):
        read_splits(COCO, caption_column="text")


def test_karpathy_splits_subdirectories_ids_and_raw_text(read_splits, image_directory):
    (image_directory / "val2014").mkdir()
    (image_directory / "val2014" / "4.jpg").touch()
    sentences = [{"raw": "Farmland .", "tokens": ["formland"]}, {"tokens": ["a", "field"]}]
    images = [
        {"filename": "4.jpg", "filepath": "val2014", "split": "restval", "cocoid": 44, "imgid": 0},
        {"filename": "1.jpg", "filepath": "train2014", "split": "val", "imgid": 1},
        {"filename": "3.jpg", "split": "test"},
    ]
    (train,), (validation,), (test,) = read_splits({"images": [image | {"sentences": sentences} for image in images]})
    assert (train.path, train.id) == (image_directory / "val2014" / "4.jpg", 44)
    assert train.captions == ["Farmland .", "a field"]
    assert (validation.path, validation.id) == (image_directory / "1.jpg", None)
    assert test.name == "3.jpg"


@pytest.mark.parametrize(
    "split_lists",
    [
        [("a", "1.jpg"), ("b", "3.jpg"), ("c", "café au lait.jpg")],
        [("Flickr_8k.testImages.txt", "cafe\u0301 au lait"), ("devImages", "3.JPG"), ("TRAIN2017", "photos/1.jpg")],
        [("my_val.txt", "\ufeffimage\r\n\r\n9\r\n"), ("latest", "7"), ("test.csv", '"café au lait.jpg",')],
        [("test", "café au lait.jpg"), ("val", "3.jpg")],
    ],
)
def test_split_lists_are_assigned_by_file_name_or_order(read_splits, split_lists):
    assert get_file_names(read_splits(COCO, split_lists)) == [["1.jpg"], ["3.jpg"], ["café au lait.jpg"]]


def test_validation_split_is_a_seeded_tenth_independent_of_row_order(tmp_path):
    rows = [f"{image_index}.jpg#{index}\tcaption {index}\n" for image_index in range(40) for index in range(3)]
    for image_index in range(40):
        (tmp_path / f"{image_index}.jpg").touch()

    def read_rows(rows, seed):
        (tmp_path / "captions").write_text("".join(rows))
        return read_captions(tmp_path / "captions", tmp_path, seed=seed)

    @given(st.randoms(use_true_random=True), st.integers(0, 99))
    def check_splits(generator, seed):
        splits = read_rows(generator.sample(rows, len(rows)), seed)
        assert list(map(len, splits)) == [36, 4, 0]
        assert set(map(len, get_captions(splits).values())) == {3}
        assert get_file_names(splits) == get_file_names(read_rows(rows, seed))
        assert get_file_names(splits) != get_file_names(read_rows(rows, seed + 1))

    check_splits()


def test_equivalent_names_are_merged_and_an_exact_match_takes_precedence(read_splits, image_directory):
    (image_directory / "3.JPG").touch()
    names = ["1.jpg", "./1.JPG", f"{image_directory}/1.jpg", f"{image_directory.name}\\1.jpg", "3.jpg", "3.JPG"]
    splits = read_splits(format_table(["image", "caption"], zip(names, "abcdef", strict=True)))
    assert get_captions(splits) == {"1.jpg": list("abcd"), "3.jpg": ["e"], "3.JPG": ["f"]}
    with pytest.raises(UserError, match="could be any of"):
        read_splits("image,caption\n3.Jpg,a\n")


def test_only_images_in_a_split_must_exist(read_splits):
    text = TEXT_FILES["token"] + "missing.jpg#0\tnothing\n"
    assert get_file_names(read_splits(text, [("train", "1.jpg"), ("val", "3.jpg")])) == [["1.jpg"], ["3.jpg"], []]
    with pytest.raises(UserError, match="1 of 4 images are missing .*'missing.jpg'"):
        read_splits(text)


@pytest.mark.parametrize("line", ["2258277193_586949ec62.jpg.1#0\tpeople waiting", "blank.jpg#0\t "])
def test_skipped_image_is_named_in_a_warning(read_splits, line):
    with pytest.warns(UserWarning, match=line.split("#")[0]):
        assert get_captions(read_splits(TEXT_FILES["token"] + line)) == CAPTIONS


@pytest.mark.parametrize("name", ["../outside.jpg", "..\\outside.jpg", "sub/../../outside.jpg", "{}/outside.jpg"])
def test_image_name_cannot_escape_the_directory(read_splits, tmp_path, name):
    (tmp_path / "outside.jpg").touch()
    name = name.format(tmp_path)
    image = {"filename": "outside.jpg", "filepath": name[: -len("/outside.jpg")], "sentences": [{"raw": "a"}]}
    for content in (f"image,caption\n{name},a\n", {"images": [image]}):
        with pytest.raises(UserError, match="leads outside"):
            read_splits(content)


@pytest.mark.parametrize(
    ("content", "split_lists", "message"),
    [
        (COCO, [("train", "1.jpg\n3.jpg"), ("val", "3.JPG")], "'3.jpg' is in two splits"),
        ("image,caption,split\n1.jpg,a,train\n1.JPG,b,test", [], "both the train and the test"),
        ("image,caption,split\n1.jpg,a,extra", [], "the split 'extra'"),
        (COCO, [("train", "typo.jpg\n1.jpg")], "no caption .*'typo.jpg'"),
        (COCO, [("test", "\n".join(CAPTIONS))], "no image to train on"),
        (COCO | {"images": []}, [], "image 7 has a caption"),
        ('image,caption\n1.jpg,"a dog\n3.jpg,a cat', [], "line 2: a quotation mark"),
        ("image,caption\n1.jpg,a dog\non grass\n", [], "line 3 has no ','"),
        ("1.jpg#0 a dog\non grass\n", [], "line 2 has no image name"),
        ("1.jpg,a dog,train\n", [], "3 'train'.*--caption-column"),
        ("1.jpg,a dog\n3.jpg,a cat,train\n", [], "line 2 has 3 cells"),
        ("1.jpg#0\ta dog\tchecked\n", [], "3 'checked'.*--caption-column"),
        ("image\tcaption\n1.jpg\ta dog\tchecked\n", [], "line 2 has 3 cells"),
        ("image,label\n1.jpg,4\n", [], "2 'label'.*--caption-column"),
        ("1.jpg,a dog\n3.jpg,4\n", [], "line 2 has .*a number"),
        ({"images": [{"filename": "1.jpg", "sentences": [{"raw": "\ud83d"}]}]}, [], "surrogate"),
        ("just some text", [], "not a table"),
    ],
)
def test_invalid_files_raise(read_splits, content, split_lists, message):
    with pytest.raises(UserError, match=message):
        read_splits(content, split_lists)
