import tracemalloc

import numpy as np
import pytest

from keras_align.data import read_regions
from keras_align.errors import UserError
from support.region_files import build_feature_line, encode_array

ENCODED_FEATURES = encode_array([1, 2, 3, 4, 5, 6])


@pytest.mark.parametrize(
    "transform",
    [
        lambda text: text,
        lambda text: "\ufeff" + text.replace("\n", "\r\n\r\n").rstrip(),
        lambda text: "Features\nImage_ID\timage_w\timage_h\tnum_boxes\tboxes\tfeatures\n" + text + text,
        lambda text: text.replace(ENCODED_FEATURES, f"b'{ENCODED_FEATURES}'"),
    ],
)
def test_equivalent_formats_give_the_same_regions(open_regions, transform):
    text = build_feature_line(5, (), ()) + build_feature_line()
    original_digest = open_regions(text).digest()
    file = open_regions(transform(text))
    regions = file.of("000000000139.jpg")
    assert regions.boxes.tolist() == [[1, 2, 9, 7], [0, 0, 2, 2]]
    assert regions.features.tolist() == [[4, 5, 6], [1, 2, 3]]
    assert (regions.image_size, regions.names) == ((12, 8), ["object"] * 2)
    assert file.of("5.jpg").features.shape == file.of("6.jpg").features.shape == (0, file.feature_width) == (0, 3)
    assert (file.digest() == original_digest) == ("b'" not in transform(text))
    assert not file.skipped_lines


def test_lxmert_layout_has_classes_and_the_height_first(open_regions):
    classes = f"{encode_array([72, 5], '<i8')}\t{encode_array([0.75, 0.5])}"
    file = open_regions(f"a\t8\t12\t{classes}\t{classes}\t" + build_feature_line().split("\t", 3)[3])
    regions = file.of("a.jpg")
    assert (regions.names, regions.confidences.tolist(), regions.image_size) == (["72", "5"], [0.75, 0.5], (12, 8))
    assert regions.features[0].tolist() == [1, 2, 3]
    assert file.class_names == ["5", "72"]


def test_features_are_read_lazily_and_a_modified_file_raises(open_regions):
    path = open_regions(build_feature_line()).path
    path.write_text("".join(build_feature_line(index, features=np.full((2, 4096), index)) for index in range(300)))
    tracemalloc.start()
    file = read_regions(path)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < path.stat().st_size / 5
    assert (file.of("", 217).features == 217).all()
    assert open_regions(build_feature_line(0)).digest() != file.digest()
    with pytest.raises(UserError, match="has changed"):
        file.of("", 0)


def test_damaged_lines_among_several_files_are_counted_and_all_others_are_read(open_regions):
    lines = [build_feature_line(index, features=np.full((2, 3), index)) for index in range(32)]
    lines[8] = build_feature_line(8, features=np.ones((2, 2)))  # the first line of its file
    lines[11] = lines[11][:-7] + "\n"
    lines[15] = lines[15][:12]
    with pytest.warns(UserWarning, match="Skipped 3 damaged feature lines: .*part1, line 4"):
        file = open_regions(*("".join(lines[start : start + 8]) for start in range(0, 32, 8)))
    assert len(file.skipped_lines) == 3
    assert [index for index in range(32) if not file.covers("", index)] == [8, 11, 15]
    for index in set(range(32)) - {8, 11, 15}:
        assert file.of("", index).features.tolist() == [[index] * 3] * 2


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (build_feature_line(2, features=np.ones((2, 2))), "not 2 × 3"),
        (build_feature_line(2)[:-9], "not 2 float32 vectors"),
        (build_feature_line(2, boxes=[(5, 0, 1, 1), (0, 0, 1, 1)]), "negative size"),
        (build_feature_line(2, features=np.full((2, 3), np.nan)), "NaN"),
    ],
)
def test_damaged_line_is_skipped_with_its_number_and_cause(open_regions, line, message):
    with pytest.warns(UserWarning, match=f"line 2: .*{message}"):
        file = open_regions(build_feature_line() + line)
        assert file.of("", 2).features.shape == (0, 3)
    assert len(file.skipped_lines) == 1
    assert len(file.of("", 139)) == 2


def test_regions_over_the_limit_are_counted(open_regions):
    with pytest.warns(UserWarning, match="skipped 3 regions of 1 images"):
        file = open_regions(build_feature_line(boxes=np.ones((103, 4)), features=np.ones((103, 3))))
    assert file.of("", 139).features.shape == (100, 3)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ([build_feature_line() + build_feature_line(features=np.zeros((2, 3)))], "line 1 and .*line 2 differ"),
        ([build_feature_line(), build_feature_line(2, features=np.ones((2, 4)))], "part1 has features of width 4"),
        ([build_feature_line() + "a\tb\n" * 2], "line 2: image_w must be"),
        ([(build_feature_line(1) + build_feature_line(2)).replace("\n", "\r")], "CR only"),
        (["image,caption\na.jpg,a dog\n"], "holds no regions"),
    ],
)
def test_invalid_files_raise(open_regions, contents, message):
    with pytest.raises(UserError, match=message):
        open_regions(*contents)
