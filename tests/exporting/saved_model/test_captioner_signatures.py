"""A captioner's signatures, called alone and in a batch with other requests."""

import numpy as np
import pytest
from PIL import ExifTags, Image

from keras_align.exporting.saved_model.session import SavedModelSession
from keras_align.exporting.saved_model.status import STOPPED_AT_LIMIT, TOO_LARGE, UNREADABLE
from support.served_models import (
    IMAGE_SIDE,
    ExportedVersion,
    assert_outputs_close,
    decode_with_pillow,
    get_captioner,
    get_tokenizer,
    make_image_file,
    make_regions,
)
from support.simulated_server import SimulatedServer, assert_responses_unchanged, run_batched

pytestmark = [pytest.mark.integration, pytest.mark.xdist_group("saved_model")]


def make_pixels(row_count):
    return np.random.default_rng(0).integers(0, 256, (row_count, IMAGE_SIDE, IMAGE_SIDE, 3), np.uint8)


@pytest.mark.parametrize("signature_name", ["serving_default", "alignment"])
def test_invalid_image_gets_a_row_status(image_export, signature_name, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    png = make_image_file()
    oversized_png = png[:16] + b"\x00\x01\x00\x00" * 2 + png[24:]
    files = [make_image_file("JPEG", exif=exif), b"hello", png[:200], oversized_png, png]
    regions = [make_regions([count]) for count in (1, 2, 2, 1, 4)]
    requests = [{"image_bytes": np.array([file], object), **x} for file, x in zip(files, regions, strict=True)]
    responses = run_batched(image_export, signature_name, requests)
    assert_responses_unchanged(image_export, signature_name, requests, responses)
    assert [response["status"][0] for response in responses[1:4]] == [UNREADABLE, UNREADABLE, TOO_LARGE]
    assert [response["caption"][0] for response in responses[1:4]] == [b""] * 3
    for row in (0, 4):
        expected = image_export.model.generate(
            {"image": decode_with_pillow(files[row], tmp_path)[None], **regions[row]}
        )
        assert responses[row]["caption"][0].decode() == get_tokenizer().decode(expected["ids"][0, 0].tolist())
        assert responses[row]["score"][0] == pytest.approx(expected["scores"][0, 0], abs=1e-4)


def test_invalid_regions_get_a_row_status(image_export):
    inputs = {"image": make_pixels(6), **make_regions([3, 3, 3, 3, 3, 2])}
    expected = image_export.model.generate(inputs)
    inputs["boxes"][1, 0, 0] = np.nan
    inputs["boxes"][2, 2, 3] = np.inf
    inputs["region_count"][3:5] = [4, -1]
    inputs["boxes"][5, 2] = np.nan  # beyond `region_count`, so it is ignored
    outputs = image_export("pixels", **inputs)
    assert outputs["status"][1:5].tolist() == [UNREADABLE] * 4
    assert not outputs["lengths"][1:5].any()
    assert outputs["status"][[0, 5]].max() <= STOPPED_AT_LIMIT
    assert_outputs_close(
        {name: x[[0, 5]] for name, x in outputs.items()}, {name: x[[0, 5]] for name, x in expected.items()}
    )
    with pytest.raises(ValueError, match="row 1: it has a value that is not finite"):
        SavedModelSession(image_export.path)(inputs)


def test_request_without_regions_does_not_fail_a_concurrent_request(image_export):
    requests = [{"image": make_pixels(1), **make_regions([count])} for count in (0, 3)]
    without_regions, _ = SimulatedServer(image_export).assert_responses_unchanged("pixels", requests)
    expected = image_export.model.generate({**requests[1], "region_count": np.int32([0])})
    assert_outputs_close(without_regions, {name: expected[name] for name in ("ids", "scores")})


@pytest.mark.slow
def test_captioner_without_regions_is_batched(tmp_path):
    server = SimulatedServer(ExportedVersion(get_captioner(with_regions=False), tmp_path))
    assert server.is_batching
    server.assert_responses_unchanged("pixels", [{"image": make_pixels(row_count)} for row_count in (1, 40)])
    files = [make_image_file("JPEG"), b"", make_image_file("PNG")]
    server.assert_responses_unchanged("alignment", [{"image_bytes": np.array([file], object)} for file in files])
