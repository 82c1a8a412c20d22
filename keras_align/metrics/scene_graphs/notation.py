"""Parsing scene graphs in the text notation of the FACTUAL dataset."""

import re

from keras_align.errors import UserError

_TUPLE_PATTERN = re.compile(r"\(([^()]*)\)")


def read_scene_graph(text: str) -> list[tuple[str, ...]]:
    """Parses a scene graph in FACTUAL's notation.

    Args:
        text: Comma-separated tuples, such as "( cat , on , mat ) , ( mat , is , red )".

    Returns:
        The tuples, with "is" relations converted to attributes: `[("cat", "on", "mat"), ("mat", "red")]`.
    """
    tuples = [tuple(element.strip() for element in body.split(",")) for body in _TUPLE_PATTERN.findall(text)]
    unparsed_text = _TUPLE_PATTERN.sub("", text).replace(",", "").strip()
    if unparsed_text or any(len(elements) > 3 or "" in elements for elements in tuples):
        raise UserError(f"{text!r:.80} is not a scene graph such as ( cat , on , mat ) , ( mat , is , red ).")
    return [elements[::2] if len(elements) == 3 and elements[1].lower() == "is" else elements for elements in tuples]
