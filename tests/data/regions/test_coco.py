import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pycocotools import mask as coco_mask

from keras_align.data.regions.region_file import MAX_REGIONS
from keras_align.errors import UserError
from support.region_files import build_feature_line, build_record

IMAGES = [
    {"id": 139, "file_name": "000000000139.jpg", "width": 12, "height": 8},
    {"id": 2, "file_name": "trip/café.jpg"},
    {"id": 3, "file_name": "empty.jpg"},
]
CATEGORIES = [{"id": 1, "name": "sheep"}, {"id": 5, "name": "bird"}, {"id": 9, "name": "unused"}]


def build_instances(*records):
    return {"images": IMAGES, "categories": CATEGORIES, "annotations": records}


def test_instances_are_sorted_by_area_and_crowds_are_kept_only_for_unique_classes(open_regions):
    crowds = [build_record(bbox=[0, 0, 12, 8], iscrowd=1), build_record(bbox=[0, 0, 1, 1], category_id=5, iscrowd=1)]
    file = open_regions(build_instances(build_record(), build_record(bbox=[5, 1, 4, 5]), *crowds))
    regions = file.of("000000000139.jpg")
    assert regions.boxes.dtype == regions.confidences.dtype == np.float32
    assert regions.boxes.tolist() == [[5, 1, 9, 6], [1, 2, 4, 6], [0, 0, 1, 1]]
    assert regions.names == ["sheep", "sheep", "bird"]
    assert regions.confidences.tolist() == [1, 1, 1]
    assert (regions.image_size, regions.features) == ((12, 8), None)
    assert (file.class_names, file.feature_width) == (["bird", "sheep", "unused"], None)
    assert file.covers("empty.jpg")
    assert not file.covers("other.jpg")
    assert file.of("other.jpg").boxes.shape == (0, 4)
    assert file.of("empty.jpg").masks((5, 5), 3).shape == (0, 3, 3)


def test_least_confident_detections_over_the_limit_are_skipped_and_counted(open_regions):
    scores = np.random.default_rng(0).permutation(150) / 256
    records = [build_record(bbox=[score * 256, 0, 5, 5], score=score, category_name="dog") for score in scores]
    with pytest.warns(UserWarning, match="skipped 50 regions of 1 images that have more than 100"):
        regions = open_regions(records).of("", 139)
    assert regions.confidences.tolist() == sorted(scores, reverse=True)[:MAX_REGIONS]
    assert (regions.boxes[:, 0] == regions.confidences * 256).all()


@pytest.mark.parametrize(
    ("category_ids", "expected_names"),
    [
        pytest.param([18.0, 12, 85], ["dog", "12", "clock"], id="above 80"),
        pytest.param([0, 18], ["0", "18"], id="from 0"),
        pytest.param([17, 18], ["17", "18"], id="in either numbering"),
        pytest.param([16, 26], ["16", "26"], id="in a gap"),
        pytest.param(range(1, 80), list(map(str, range(1, 80))), id="contiguous without 0"),
        pytest.param([18, 91], ["18", "91"], id="above 90"),
    ],
)
def test_unnamed_ids_get_coco_names_only_under_coco_numbering(open_regions, category_ids, expected_names):
    records = [build_record(category_id=category_id) for category_id in category_ids]
    with warnings.catch_warnings(action="error"):
        file = open_regions([*records, build_record(category_id=0, category_name="kiwi")])
    assert file.of("139.jpg").names == [*expected_names, "kiwi"]


def test_several_files_are_merged_with_their_own_categories(open_regions):
    detections = {"categories": [{"id": 1, "name": "kiwi"}], "annotations": [build_record("b.jpg")]}
    file = open_regions(build_instances(build_record()), detections)
    assert file.of("", 139).names == ["sheep"]
    assert file.of("b.jpg").names == ["kiwi"]
    assert file.digest() != open_regions(detections).digest()
    with pytest.raises(UserError, match="Image b.jpg is in both .*part0 and .*part1"):
        open_regions(detections, detections)
    with pytest.raises(UserError, match="only JSON files or only feature files"):
        open_regions(detections, build_feature_line())


@pytest.mark.parametrize(
    ("label", "name", "image_id", "is_match"),
    [
        (139, "/photos/COCO_val2014_000000000139.jpg", None, True),
        (139.0, "139.JPG", None, True),
        ("000000000139", "dog.jpg", 139, True),
        ("COCO_val2014_000000000139", "000000000139.jpg", None, True),
        ("trip/café.jpg", "C:\\me\\Trip\\CAFE\u0301.JPG", None, True),
        ("1000268201_693b08cb0e", "1000268201_693b08cb0e.jpg", None, True),
        ("trip/café.jpg", "home/café.jpg", None, False),
        (139, "IMG_0139.jpg", None, False),
        (139, "139.jpg", 4, False),
    ],
)
def test_image_lookup_by_name_and_id(open_regions, label, name, image_id, is_match):
    assert open_regions([build_record(label)]).covers(name, image_id) == is_match


def test_duplicate_file_names_require_a_directory(open_regions):
    file = open_regions([build_record("clocks/1.jpg", category_id=85), build_record("dogs/1.jpg", category_id=18)])
    assert file.of("/data/dogs/1.jpg").names == ["dog"]
    with pytest.raises(UserError, match="could be any of"):
        file.of("1.jpg")
    assert not open_regions(build_instances(build_record(2))).covers("2.jpg")


@given(seed=st.integers(0, 999), density=st.sampled_from([0.003, 0.5, 0.997]), side=st.sampled_from([1, 3, 7]))
def test_pycocotools_rle_gives_each_cells_coverage(open_regions, seed, density, side):
    mask = np.random.default_rng(seed).random((40, 55)) < density
    mask[5, 5] = True
    encoding = coco_mask.encode(np.asfortranarray(mask, np.uint8))
    file = open_regions([build_record(segmentation={"size": [40, 55], "counts": encoding["counts"].decode()})])
    expected = np.kron(mask, np.ones((side, side))).reshape(side, 40, side, 55).mean(axis=(1, 3))
    np.testing.assert_allclose(file.of("", 139).masks((55, 40), side)[0], expected, atol=1e-5)


@pytest.mark.parametrize("scale", [1, 500])
@pytest.mark.parametrize(
    ("segmentation", "expected"),
    [
        ([[0, 0, 6, 0, 6, 2, 0, 2], [6, 4, 12, 4, 12, 8, 6, 8]], [[0.5, 0], [0, 1]]),
        ({"size": [2, 4], "counts": [4, 1, 3]}, [[0, 0.5], [0, 0]]),
        (None, np.outer([3 / 4, 3 / 8], [2 / 3, 1 / 3])),
        ([[1, 1, 2, 2]], np.outer([3 / 4, 3 / 8], [2 / 3, 1 / 3])),
    ],
)
def test_coverage_of_polygons_uncompressed_rle_and_boxes(open_regions, scale, segmentation, expected):
    if isinstance(segmentation, list):
        segmentation = [[scale * value for value in polygon] for polygon in segmentation]
    record = build_record(bbox=[scale * value for value in (2, 1, 6, 4.5)], segmentation=segmentation)
    masks = open_regions([record]).of("", 139).masks((12 * scale, 8 * scale), 2)
    np.testing.assert_allclose(masks[0], expected, atol=1e-2)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (build_record(bbox=[0, float("nan"), 1, 1]), "finite"),
        (build_record(bbox=[5, 5, -1, 1]), "negative"),
        (build_record(score=97), "score"),
        (build_record(image_id=404), "not among"),
        (build_record(segmentation={"size": [10**5, 10**5], "counts": "0"}), "pixels"),
        (build_record(segmentation={"size": [8, 12], "counts": "52"}), "do not add up"),
        (build_record(segmentation={"size": [8, 12], "counts": "5o"}), "run-length string"),
        (build_record(segmentation=[[0, 0, float("inf"), 1, 2, 2]]), "finite"),
        (build_record(segmentation=[[0, 0, 99, 99] * 20_000]), "too long"),
    ],
)
def test_invalid_record_raises_with_its_number(open_regions, record, message):
    with pytest.raises(UserError, match=f"record 2: .*{message}"):
        open_regions(build_instances(build_record(), record)).of("", 139).masks((12, 8), 2)


def test_normalized_box_coordinates_raise(open_regions):
    with pytest.raises(UserError, match="in pixels"):
        open_regions([build_record(bbox=[0.1, 0.2, 0.5, 0.5])])
