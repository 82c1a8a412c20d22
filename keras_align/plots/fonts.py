"""Font fallback for labels in any script. Matplotlib's default font covers Latin, Greek and Cyrillic, but not CJK."""

import unicodedata
import warnings
from collections.abc import Iterable
from typing import Any

import matplotlib
from matplotlib import font_manager
from matplotlib.ft2font import FT2Font

_MAX_LABEL_LENGTH = 30
_CJK_NAME_PREFIXES = ("CJK", "HIRAGANA", "KATAKANA", "HANGUL", "IDEOGRAPHIC", "FULLWIDTH", "HALFWIDTH", "BOPOMOFO")


def prepare_labels(texts: Iterable[str]) -> tuple[list[str], dict[str, Any]]:
    """Returns printable labels, and the Matplotlib text properties that render them literally with installed fonts.

    A character that no font has is replaced with a box, and a warning names the font to install.
    """
    labels = [_sanitize_label(text) for text in texts]
    families = list(matplotlib.rcParams["font.family"])
    missing = _find_missing_glyphs(font_manager.findfont(font_manager.FontProperties()), set("".join(labels)))
    # The font files are searched because Matplotlib's cached list omits fonts installed after it was created.
    for font_path in sorted(font_manager.findSystemFonts(), key=_rank_font) if missing else ():
        still_missing = _find_missing_glyphs(font_path, missing)
        if still_missing != missing:
            font_manager.fontManager.addfont(font_path)
            families.append(FT2Font(font_path).family_name)
        missing = still_missing
        if not missing:
            break
    if missing:
        warnings.warn(_format_missing_font_warning(missing), stacklevel=2)
    replacements = dict.fromkeys(map(ord, missing), "□")
    # Labels are the user's text, so a dollar sign must not start a formula.
    return [label.translate(replacements) for label in labels], {"parse_math": False, "fontfamily": families}


def _sanitize_label(text: str) -> str:
    text = "".join(filter(str.isprintable, unicodedata.normalize("NFC", text)))
    return text if len(text) <= _MAX_LABEL_LENGTH else f"{text[: _MAX_LABEL_LENGTH - 1]}…"


def _find_missing_glyphs(font_path: str, characters: set[str]) -> set[str]:
    try:
        font = FT2Font(font_path)
    except (OSError, RuntimeError):  # a damaged or bitmap font
        return characters
    return {character for character in characters if not (font.scalable and font.get_char_index(ord(character)))}


def _rank_font(font_path: str) -> tuple[bool, bool, str]:
    """Returns a sort key that puts regular sans-serif fonts first."""
    return "Regular" not in font_path, "Sans" not in font_path, font_path


def _format_missing_font_warning(missing: set[str]) -> str:
    fonts = {
        "Noto Sans CJK (fonts-noto-cjk)"
        if unicodedata.name(character, "").startswith(_CJK_NAME_PREFIXES)
        else "the Noto font for that script (fonts-noto-core)"
        for character in missing
    }
    return (
        f"No installed font has {' '.join(sorted(missing)[:8])}, so the plot shows boxes. "
        f"Install {' and '.join(sorted(fonts))}; the package names are Debian's and Ubuntu's."
    )
