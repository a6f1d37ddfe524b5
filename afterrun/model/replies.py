"""Finds what was asked for in the text of a model's reply."""

import json
import re
import unicodedata
from collections.abc import Iterator
from itertools import islice

from afterrun.model.values import Json, parse_json

_THOUGHT_ENDS = re.compile(r"</(?:think|thinking|thought)>|\[/THINK\]", re.IGNORECASE)
_THOUGHT_STARTS = re.compile(r"<(?:think|thinking|thought)>|\[THINK\]", re.IGNORECASE)
_OBJECT_STARTS = re.compile(r'\{\s*"')
_MOST_OBJECTS = 100
_decode_start = json.JSONDecoder(strict=False).raw_decode


def visible(text: str) -> str:
    """Without invisible characters, such as a zero-width space, and with plain spaces."""
    if not text.isascii():
        plain = {"Cf": "", "Zs": " "}
        text = "".join(plain.get(unicodedata.category(one), one) for one in text)
    return text.strip()


def after_thinking(text: str) -> str:
    """Without the reasoning that opens it. A chat template may have written the opening tag."""
    if text.startswith(("{", "```")):
        return text
    answer = _THOUGHT_ENDS.split(text)[-1].strip()
    return "" if _THOUGHT_STARTS.match(answer) else answer


def objects_in(text: str) -> Iterator[dict[str, Json]]:
    """The outermost JSON objects that stand whole in it, among prose, tags or fences."""
    end = 0
    for start in islice((found.start() for found in _OBJECT_STARTS.finditer(text)), _MOST_OBJECTS):
        if start >= end:
            try:
                _, end = _decode_start(text, start)
                yield parse_json(text[start:end])
            except (ValueError, RecursionError):
                continue
