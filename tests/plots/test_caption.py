import numpy as np
import pytest
from PIL import Image

from keras_align.plots import plot_caption

IMAGE = Image.new("L", (90, 60), 128)
BOXES = np.array([[0, 0, 30, 30], [60, 30, 95, 60], [40, 40, 40, 40]], np.float32)


def find_highlight_center(axes):
    """Returns the position as fractions of the width and the height."""
    pixels = axes.images[0].get_array()
    highlight = pixels[..., 0] - pixels[..., 2]
    rows, columns = np.nonzero(highlight > 0.9 * highlight.max())
    return columns.mean() / highlight.shape[1], rows.mean() / highlight.shape[0]


def test_each_panel_highlights_its_cell_and_renders_its_word_literally(tmp_path):
    weights = np.eye(20)[[8, 11]].reshape(2, 4, 5)
    figure = plot_caption(IMAGE, [r"$\broken{$", "dog"], weights, tmp_path / "grid.png")
    assert [axes.get_title() for axes in figure.axes] == [r"$\broken{$", "dog"]
    np.testing.assert_allclose(
        [find_highlight_center(axes) for axes in figure.axes], [(0.7, 3 / 8), (0.3, 5 / 8)], atol=0.05
    )
    assert Image.open(tmp_path / "grid.png").format == "PNG"


def test_overview_draws_every_box_and_each_related_pair_once(tmp_path):
    relations = [(1, 0, r"$\on{$"), (0, 1, "under"), (2, 2, "is"), (2, 0, "near")]
    names = ["cat", r"$\mat{$", "cat"]
    figure = plot_caption(IMAGE, ["mat"], [[0.1, 0.9, 0]], tmp_path / "regions.png", BOXES, names, relations)
    panel, overview = figure.axes
    np.testing.assert_allclose(find_highlight_center(panel), (5 / 6, 0.75), atol=0.02)
    assert panel.texts[0].get_text() == r"$\mat{$ 90%"
    assert len(overview.patches) == 3
    assert overview.texts[-1].get_text().splitlines() == [r"$\mat{$  →  $\on{$  →  cat 1", "cat 2  →  near  →  cat 1"]


def test_image_without_regions_has_an_empty_overview(tmp_path):
    figure = plot_caption(IMAGE, ["a"], np.zeros((1, 0)), tmp_path / "none.png", np.zeros((0, 4)))
    assert figure.axes[-1].get_title() == "no regions"


@pytest.mark.parametrize(
    ("word_count", "shape", "options", "message"),
    [
        (1, (1, 4), {}, r"\(1, h, w\)"),
        (1, (1, 4), {"boxes": BOXES}, r"\(1, 3\)"),
        (1, (1, 3), {"boxes": BOXES, "relations": [(0, 3, "on")]}, "outside"),
        (101, (101, 2, 2), {}, "1 to 100"),
    ],
)
def test_invalid_arguments_raise(tmp_path, word_count, shape, options, message):
    with pytest.raises(ValueError, match=message):
        plot_caption(IMAGE, ["a"] * word_count, np.ones(shape), tmp_path / "bad.png", **options)
