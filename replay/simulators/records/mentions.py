"""Tells an id that the agent made up from one that it was told of."""

import re

from afterrun.model.outcome import resolve_estimates
from afterrun.model.values import Json, as_text, leaves

_COUNTED = re.compile(r"(\D*)(\d{1,18})")
_NEAR = 20


class Mentions:
    def __init__(self, *said: Json) -> None:
        self._unread = list(said)
        self._text = ""
        self.has_holes = False
        """A call got no answer, and the real one may have held any id."""

    def add(self, said: Json) -> None:
        self._unread.append(said)

    def __contains__(self, value: Json) -> bool:
        """People leave out marks such as the # before an id."""
        self._text += "".join(f"\n{_spelled(resolve_estimates(said))}" for said in self._unread)
        self._unread = []
        core = re.sub(r"^\W+|\W+$", "", as_text(value))
        return bool(core) and bool(re.search(rf"(?<!\w){re.escape(core)}(?!\w)", self._text))


def _spelled(value: Json) -> str:
    if isinstance(value, dict):
        return "\n".join(f"{key}\n{_spelled(item)}" for key, item in value.items())
    if isinstance(value, list):
        return "\n".join(map(_spelled, value))
    return "\n".join(map(as_text, leaves(value)))


def bare(key: str) -> str:
    return re.sub(r"[\W_]+", "", key)


def are_neighbours(key: str, other: str) -> bool:
    """Return whether two ids differ only by a few steps of a counter."""
    one, two = _COUNTED.fullmatch(key), _COUNTED.fullmatch(other)
    return bool(one and two and one[1] == two[1] and 0 < abs(int(one[2]) - int(two[2])) <= _NEAR)
