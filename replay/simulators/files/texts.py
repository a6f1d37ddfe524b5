"""Splits a text into lines, and finds the note with which a tool says that it cut the text."""

import re

_WORDS = r"truncated|clipped|omitted|elided|more (?:lines|char\w*|bytes|tokens)"
_WEAKER_WORDS = r"hidden|skipped|snip(?:ped)?|cut|trimmed|removed|not shown|remaining|showing"
_ANYWHERE = re.compile(
    rf"(?im)(?:\.\.\.|…|[\[(<])[^\n]{{0,60}}\b(?:{_WORDS})(?![a-z])"
    r"|^[^\n]{0,30}output[^\n]{0,30}(?:truncated|too long)"
)
_ON_ITS_OWN_LINE = re.compile(
    rf"(?im)^(?:\.\.\.|…|[\[(<]|[-=*]{{2}})[^\n]{{0,60}}?\b(?:{_WORDS}|{_WEAKER_WORDS})(?![a-z])"
    r"[^\n]{0,150}(?:\.\.\.|…|[\])>]|[-=*]{2})$"
)
_MIN_KEPT = 200


def lines_of(text: str) -> list[str]:
    """Split at newlines only, unlike `str.splitlines`."""
    return text.removesuffix("\n").split("\n") if text else []


def output_is_cut(text: str) -> bool:
    return bool(_ANYWHERE.search(text)) or start_of_note(text) is not None


def start_of_note(text: str) -> int | None:
    """Return where the note starts in a file's text, which may itself speak of cutting."""
    if found := _ON_ITS_OWN_LINE.search(text, _MIN_KEPT):
        return found.start()
    found = _ANYWHERE.search(text, max(text.rstrip().rfind("\n") + 1, len(text) - 300))
    return found.start() if found else None
