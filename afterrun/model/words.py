"""Values as a person reads them, in a terminal or on a page."""

import re

# Control codes, and the marks that reorder text on screen.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def safe(text: str) -> str:
    return _UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def one_line(text: str, width: int = 10_000) -> str:
    text = " ".join(text.split())
    return text if len(text) <= width else f"{text[: width - 1]}…"


def short_id(whole: str) -> str:
    """Only a random id can be told by its start: not a name, nor 64 bits padded with zeros."""
    return whole[:12] if re.fullmatch("(?!0000)[0-9a-f]{32}", whole) else one_line(whole)


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.0%}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
