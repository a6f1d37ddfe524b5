"""Finds the times and random ids in a recorded answer, which a real call would not give again."""

import re
from datetime import datetime, timedelta

from afterrun.model import naming
from afterrun.model.outcome import Estimated
from afterrun.model.values import Json, as_text

_FLEETING = re.compile(
    r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d|\b\d{4},? \d\d?:\d\d:\d\d|\b\d\d:\d\d:\d\d (?:\w+ )?\d{4}\b"
    r"|(?<![^\W_])(?=[a-f]{0,39}\d)(?=\d{0,39}[a-f])[\da-f]{8,40}(?![^\W_])"
)
_SHORT = 80


def is_fleeting(value: Json) -> bool:
    """Return whether a value that a tool made is a time or a random id, not a serial number."""
    if isinstance(value, str):
        return naming.is_date(value) or not re.fullmatch(r"[^\d]*\d{0,9}", value)
    return type(value) in (int, float) and value > 1e9


class Clock:
    """Tells the times that are data, such as a meeting's, from those that were just read off."""

    def __init__(self, now: datetime | None, *known: Json) -> None:
        days = [now + timedelta(shift) for shift in (-1, 0, 1)] if now else []
        self._today = tuple(day.date().isoformat() for day in days)
        self._unread = list(known)
        self._fixed: set[str] = set()

    def marked(self, result: Json, arguments: Json, after_a_write: bool) -> Json:
        """Return the result with each value that holds a fleeting one marked as a guess."""
        self._fixed |= _found_in([self._unread, arguments])
        self._unread = []
        tells_the_time = not arguments and len(as_text(result)) < _SHORT
        if not (after_a_write or tells_the_time):
            self._fixed |= {one for one in _found_in(result) if not one.startswith(self._today)}
        return self._marked(result, "", after_a_write or tells_the_time)

    def _marked(self, value: Json, name: str, is_fresh: bool) -> Json:
        if isinstance(value, dict):
            return {key: self._marked(item, key, is_fresh) for key, item in value.items()}
        if isinstance(value, list):
            return [self._marked(item, name, is_fresh) for item in value]
        if isinstance(value, str):
            varies = not _found_in(value) <= self._fixed
        else:
            varies = is_fresh and naming.is_epoch(name, value)
        return Estimated(value, varies=True) if varies else value


def _found_in(value: Json) -> set[str]:
    return {found.replace("T", " ") for found in _FLEETING.findall(as_text(value))}
