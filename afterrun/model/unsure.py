"""Values in a record that a write set, and that could not be worked out exactly."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from afterrun.model.values import Json, same


@dataclass(frozen=True, slots=True)
class Unsure:
    guess: Json = None
    varies: bool = False
    """A time or a fresh id. It differs on every call, so it says nothing about the outcome."""
    seen: bool = False
    """The real tool gave this very value."""


def plain(value: Json) -> Json:
    """A copy with each guess in its place."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [plain(item) for item in value]
    return plain(value.guess) if isinstance(value, Unsure) else value


def unsure_in(value: Json, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Unsure]]:
    """Each with its dotted path."""
    if isinstance(value, Unsure):
        yield ".".join(path), value
    elif isinstance(value, (dict, list)):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(item, (dict, list, Unsure)):
                yield from unsure_in(item, (*path, str(key)))


def is_known(value: Json) -> bool:
    """Whether it is known as far as an outcome goes."""
    if isinstance(value, (dict, list)):
        return all(map(is_known, value.values() if isinstance(value, dict) else value))
    return not isinstance(value, Unsure) or value.varies


def may_be_same(left: Json, right: Json) -> bool:
    """Equality, with anything unsure matching anything."""
    if isinstance(left, Unsure) or isinstance(right, Unsure):
        return True
    if isinstance(left, dict) and isinstance(right, dict):
        return left.keys() == right.keys() and all(may_be_same(left[k], right[k]) for k in left)
    if isinstance(left, list) and isinstance(right, list):
        return len(left) == len(right) and all(map(may_be_same, left, right))
    return same(left, right)


def confirmed(value: Json, truth: Json) -> Json:
    """What the real tool showed, still marked where it varies."""
    if isinstance(value, Unsure) and value.varies:
        return Unsure(truth, varies=True, seen=True)
    if isinstance(value, dict) and isinstance(truth, dict):
        return {key: confirmed(value.get(key), item) for key, item in truth.items()}
    if isinstance(value, list) and isinstance(truth, list) and len(value) == len(truth):
        return list(map(confirmed, value, truth))
    return truth


def guessed_from(value: Json, earlier: Json) -> Json:
    """Where nothing better is known, a value is guessed to be what stood there before."""
    if isinstance(value, Unsure):
        return replace(value, guess=plain(earlier)) if value.guess is None else value
    if isinstance(value, dict) and isinstance(earlier, dict):
        return {key: guessed_from(item, earlier.get(key)) for key, item in value.items()}
    if isinstance(value, list) and isinstance(earlier, list) and earlier:
        last = len(earlier) - 1
        return [guessed_from(item, earlier[min(at, last)]) for at, item in enumerate(value)]
    return value
