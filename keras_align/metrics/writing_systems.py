"""Detecting text without spaces between words, in which a metric would count each clause as one word."""

import re
from collections.abc import Sequence

_HAN_CHARACTER = re.compile("[\u3400-\u9fff]")
# Kana, Thai, Lao, Burmese and Khmer.
_OTHER_UNSPACED_CHARACTER = re.compile("[\u3040-\u30ff\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff]")
_MAX_CHARACTERS_PER_SPACE = 5  # segmented text has fewer


def detect_unsegmented_tokenizer(references: Sequence[Sequence[str]]) -> str | None:
    """Returns the sacreBLEU tokenizer for mostly unsegmented references ("zh" or "char"), and otherwise `None`."""
    texts = [text for item_references in references for text in item_references]
    unsegmented_texts = list(filter(_is_unsegmented, texts))
    if 2 * len(unsegmented_texts) <= len(texts):
        return None
    non_chinese_count = sum(bool(_OTHER_UNSPACED_CHARACTER.search(text)) for text in unsegmented_texts)
    return "char" if 2 * non_chinese_count > len(unsegmented_texts) else "zh"


def _is_unsegmented(text: str) -> bool:
    character_count = len(_HAN_CHARACTER.findall(text)) + len(_OTHER_UNSPACED_CHARACTER.findall(text))
    return character_count > _MAX_CHARACTERS_PER_SPACE * text.strip().count(" ")
