"""Parsing captions into scene graph tuples with spaCy."""

import functools
import importlib.util
import re
from collections.abc import Iterable
from itertools import pairwise
from typing import TYPE_CHECKING

from keras_align.metrics.optional_dependencies import find_package_directory
from keras_align.metrics.scene_graphs.rules import extract_tuples

if TYPE_CHECKING:
    from spacy.language import Language
    from spacy.tokens import Doc

MODEL_NAME = "en_core_web_md"
INSTALL_COMMAND = "python -m keras_align.metrics.scene_graphs.install"

_SPACE_BEFORE_PUNCTUATION = re.compile(r" (?=[,.;:!?]|'s\b|n't\b)")
# After a noun, these are almost always verbs, unlike "building" or "painting".
_COMMON_PARTICIPLES = {
    "standing",
    "sitting",
    "walking",
    "running",
    "playing",
    "riding",
    "swimming",
    "holding",
}
_HYPHENATED_WORD = re.compile(r"\w+(?:-\w+)+")


def is_model_installed() -> bool:
    """Returns whether spaCy's English model, which is not on PyPI, is installed."""
    return importlib.util.find_spec(MODEL_NAME) is not None


@functools.cache
def load_pipeline() -> "Language":
    """Loads the English model once."""
    find_package_directory("spacy", "spice")
    if not is_model_installed():
        raise ImportError(f"SPICE requires spaCy's model {MODEL_NAME}; install it with: {INSTALL_COMMAND}")
    import spacy

    return spacy.load(MODEL_NAME, exclude=["ner", "senter"])


def _normalize_caption(caption: str) -> str:
    """Formats a caption like the parser's training sentences, so that case and spacing do not affect the score."""
    text = _SPACE_BEFORE_PUNCTUATION.sub("", " ".join(caption.replace("’", "'").split())).rstrip(".")
    return text.capitalize() + "." if text else ""


def _merge_hyphenated_words(doc: "Doc") -> "Doc":
    with doc.retokenize() as retokenizer:
        for match in _HYPHENATED_WORD.finditer(doc.text):
            span = doc.char_span(*match.span())
            if span is not None and len(span) > 1:
                last_part = span[-1].lemma_ if span[-1].tag_ == "NNS" else span[-1].text
                retokenizer.merge(span, attrs={"LEMMA": span[:-1].text + last_part})
    return doc


def _insert_missing_auxiliary(doc: "Doc") -> str | None:
    """Returns the text with "is" inserted if "man in hat holding racket" was parsed as a compound, or `None`."""
    if any(token.tag_ in ("VBZ", "VBP") for token in doc):
        return None
    for previous_token, token in pairwise(doc):
        is_modifier = token.tag_ == "VBG" and token.dep_ in ("amod", "compound", "nmod")
        is_noun = token.pos_ in ("NOUN", "PROPN") and token.lower_ in _COMMON_PARTICIPLES
        if (is_modifier or is_noun) and previous_token.pos_ in ("NOUN", "PROPN"):
            auxiliary = "are" if previous_token.tag_ == "NNS" else "is"
            return f"{doc.text[: token.idx]}{auxiliary} {doc.text[token.idx :]}"
    return None


def parse_captions(captions: Iterable[str]) -> list[list[tuple[str, ...]]]:
    """Parses English captions into scene graphs. Requires the `spice` extra and spaCy's model.

    Args:
        captions: Raw text.

    Returns:
        For each caption, a list of (object,), (object, attribute) and (subject, relation, object) tuples.
    """
    pipeline = load_pipeline()
    graphs = []
    for doc in pipeline.pipe(map(_normalize_caption, captions), batch_size=256):
        corrected_text = _insert_missing_auxiliary(doc)
        graphs.append(extract_tuples(_merge_hyphenated_words(pipeline(corrected_text) if corrected_text else doc)))
    return graphs
