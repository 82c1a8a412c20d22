import numpy as np
import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from matplotlib import font_manager

import keras_align as ka
from keras_align.runtime.translator import Translation

pytestmark = pytest.mark.filterwarnings("error::UserWarning")  # Matplotlib warns about a missing glyph


@pytest.fixture
def installed_font_paths(monkeypatch):
    paths = []
    monkeypatch.setattr(font_manager, "findSystemFonts", lambda: paths)
    return paths


def write_font(path, character):
    pen = TTGlyphPen(None)
    font = FontBuilder(1000)
    pen.moveTo((0, 0))
    pen.lineTo((500, 700))
    pen.lineTo((900, 0))
    pen.closePath()
    font.setupGlyphOrder([".notdef", "triangle"])
    font.setupCharacterMap({ord(character): "triangle"})
    font.setupGlyf({".notdef": TTGlyphPen(None).glyph(), "triangle": pen.glyph()})
    font.setupHorizontalMetrics({".notdef": (1000, 0), "triangle": (1000, 0)})
    font.setupHorizontalHeader(ascent=800, descent=-200)
    font.setupNameTable({"familyName": "Triangle", "styleName": "Regular"})
    font.setupOS2()
    font.setupPost()
    font.save(path)


def get_tick_labels(figure):
    axes = figure.axes[0]
    return [[label.get_text() for label in labels] for labels in (axes.get_xticklabels(), axes.get_yticklabels())]


def test_missing_font_warns_and_is_used_after_installation(installed_font_paths, tmp_path):
    def plot_labels():
        return get_tick_labels(
            ka.plots.plot_alignment(np.eye(2), ["cafe\u0301", "$\\x$"], ["犬é", "ж\x07"], tmp_path / "a.png")
        )

    (tmp_path / "damaged.ttf").write_text("not a font")
    installed_font_paths.append(str(tmp_path / "damaged.ttf"))
    with pytest.warns(UserWarning, match="No installed font has 犬.*Noto Sans CJK"):
        assert plot_labels() == [["café", "$\\x$"], ["□é", "ж"]]
    write_font(tmp_path / "triangle.ttf", "犬")
    installed_font_paths.append(str(tmp_path / "triangle.ttf"))
    assert plot_labels() == [["café", "$\\x$"], ["犬é", "ж"]]


def test_byte_pieces_of_one_character_share_a_label(tmp_path):
    tokenizer = ka.Tokenizer.learn(["a b", "b a"], 300)
    source, target = tokenizer.encode(["é a", "b €"])
    alignment = np.random.default_rng(0).dirichlet(np.ones(len(source)), len(target))
    outputs = {"ids": np.array(target), "lengths": len(target), "alignment": alignment}
    figure = ka.plots.plot_translation(Translation("", source, outputs), tokenizer, tmp_path / "a.png")
    assert get_tick_labels(figure) == [["␣", "é", "a", "</s>"], ["b", "␣", "€", "</s>"]]
    assert figure.axes[0].images[0].get_array()[2, 1] == pytest.approx(alignment[2:5, 1:3].sum() / 3)

    without_attention = Translation("", source, {**outputs, "alignment": 0 * alignment})
    with pytest.raises(ValueError, match="no attention"):
        ka.plots.plot_translation(without_attention, tokenizer, tmp_path / "a.png")


def test_too_many_labels_raise(tmp_path):
    with pytest.raises(ValueError, match="limit is 200"):
        ka.plots.plot_alignment(np.ones((1, 201)), ["a"] * 201, ["b"], tmp_path / "a.png")
