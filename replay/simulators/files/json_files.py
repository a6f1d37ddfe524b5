"""JSON files, of which a trace keeps the value and not the layout.

An agent in a trial sees such a file in a standard layout, while a recorded edit quotes the real
one. So edits overlook white space, and changed texts are compared by their values.
"""

import json
import re

from afterrun.model.values import Json, parse_json

_STRING_OR_SPACE = re.compile(r'("(?:[^"\\]|\\.)*+")|\s+')
# These are spelled in several ways, so a text with one may be in the file although it is not found.
_RESPELLED = re.compile(r"\\|\d\.\d*0\b(?![.\"])|\d[eE][-+]?\d|'|None|True|False")


def laid_out(value: Json) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False) + "\n"


def standard(text: str) -> str:
    """Return a text in the standard layout, or as it is if it is no JSON."""
    try:
        return laid_out(parse_json(text))
    except ValueError:
        return text


def replaced(text: str, old: str, new: str, everywhere: bool) -> str | None:
    """Return the text after an edit, or None if it is not certain where the edit applies."""
    if not old.strip():
        return None
    if old in text:
        return text.replace(old, new) if everywhere or text.count(old) == 1 else None
    tight, wanted = _tight(text), _tight(old)
    return standard(tight.replace(wanted, new)) if tight.count(wanted) == 1 else None


def lacks(text: str, old: str) -> bool:
    """Return whether no layout of a text has `old` in it."""
    return "".join(old.split()) not in "".join(text.split()) and not _RESPELLED.search(old)


def _tight(text: str) -> str:
    return _STRING_OR_SPACE.sub(lambda found: found[1] or "", text)
