"""Converts the Keras conventions in docstrings to Markdown, for the API reference."""

import re
import textwrap
from typing import Any

import griffe

_DOCTEST = re.compile(r"^>>> .*(?:\n.+)*", re.MULTILINE)
_CALL_ARGUMENTS = re.compile(r"^Call arguments:\n((?: {4}.*\n?)+)", re.MULTILINE)


class KerasDocstrings(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **kwargs: Any) -> None:
        if obj.docstring is not None:
            text = _DOCTEST.sub(r"```pycon\n\g<0>\n```", obj.docstring.value)
            obj.docstring.value = _CALL_ARGUMENTS.sub(_format_call_arguments, text)


def _format_call_arguments(section: re.Match[str]) -> str:
    items = re.sub(r"^(\S[^:\n]*):", r"- `\1`:", textwrap.dedent(section[1]), flags=re.MULTILINE)
    return f"**Call arguments:**\n\n{items}"
