"""Tells the ids in recorded paths from the words around them, and names the routes that result."""

import re
from collections import defaultdict
from collections.abc import Container, Iterator
from dataclasses import dataclass
from itertools import chain, count
from statistics import fmean
from urllib.parse import unquote

from afterrun.model import naming
from afterrun.model.transcript import ToolCall
from afterrun.replay.simulators.translations.http.replies import Reply
from afterrun.replay.simulators.translations.http.requests import Request
from afterrun.replay.simulators.translations.http.routes import (
    RESERVED,
    Pattern,
    placeholder,
    split_path,
)

_VERSION = re.compile(r"v\d[\w.]{0,10}|\d{1,2}(?:\.\d+)?|\d{4}-\d\d(?:-\d\d)?|oauth2")
_PREFIXES = naming.word_set("api apis rest admin public internal services")
_MIN_SIBLINGS = 3
_MIN_RANDOM_LENGTH = 14
MAX_PARTS = 30


@dataclass(eq=False)
class Exchange:
    """One recorded request, with its reply."""

    call: ToolCall
    request: Request
    reply: Reply | None
    names: Container[str]
    """The values that its conversation shows as the names of things."""
    said: str
    """The user's messages."""


def patterns_of(exchanges: list[Exchange]) -> dict[Exchange, Pattern]:
    """Return each request's pattern. Requests with the same start are looked at together."""
    by_origin = defaultdict(list)
    for one in exchanges:
        by_origin[one.request.origin].append((one, split_path(one.request.path)))
    return {
        one: Pattern(one.request.method, origin, parts)
        for origin, paths in by_origin.items()
        for one, parts in _split((), paths)
    }


_Paths = list[tuple[Exchange, list[str]]]


def _split(start: tuple[str, ...], paths: _Paths) -> Iterator[tuple[Exchange, tuple[str, ...]]]:
    """Yield the parts of each path's pattern. All of them begin with `start`."""
    at = len(start)
    groups: dict[str, _Paths] = defaultdict(list)
    for one, parts in paths:
        if len(parts) == at:
            yield one, start
        else:
            groups[parts[at]].append((one, parts))
    if ids := _ids_among(start, groups):
        values = [unquote(part[1:]) for part in ids]
        kind = ":code" if all(re.search(r"[\d@]", value) for value in values) else ""
        kind = ":number" if all(v.isascii() and v.isdecimal() for v in values) else kind
        merged = [path for part in ids for path in groups.pop(part)]
        groups[f"/{{{_id_name(start)}{kind}}}"] = merged
    for part, group in groups.items():
        yield from _split((*start, part), group)


def _ids_among(start: tuple[str, ...], groups: dict[str, _Paths]) -> list[str]:
    """Return those of the parts that follow `start` which are ids."""
    is_prefix = all(p[1:] in _PREFIXES or _VERSION.fullmatch(p[1:]) for p in start[-1:])
    open_parts = {
        part: unquote(part[1:])
        for part in groups
        if part[0] == "/" and part[1:] and part[1:] not in RESERVED
        if not ((is_prefix or part[1] == "v") and _VERSION.fullmatch(part[1:]))
    }
    coded = [part for part, v in open_parts.items() if _is_code(v)]
    words = {part: value for part, value in open_parts.items() if part not in coded}
    if is_prefix:
        return coded
    follows_an_id, at = bool(placeholder(start[-1])), len(start)

    def is_named(part: str) -> bool:
        return any(
            words[part] in one.names
            or (follows_an_id and f"{parts[at - 1][1:]}{part}" in one.said.split())
            for one, parts in groups[part]
        )

    def may_be_action(part: str) -> bool:
        return all(o.request.method == "POST" and len(p) == at + 1 for o, p in groups[part])

    if follows_an_id:  # a second id, as in /repos/acme/shop/issues
        following = defaultdict(set)
        for part in words:
            for _, parts in groups[part]:
                if re.fullmatch(r"/[a-z]+s", "".join(parts[at + 1 : at + 2])):
                    following[parts[at + 1]].add(part)
        alike = {p for parts in following.values() if len(parts) >= _MIN_SIBLINGS for p in parts}
        return coded + [p for p in words if p in alike or (is_named(p) and not may_be_action(p))]
    named = [part for part in words if is_named(part)]
    is_by_name = bool(named) or (is_plural(start[-1][1:]) and not coded)
    return coded + [p for p in words if p in named or (is_by_name and not may_be_action(p))]


def _is_code(part: str) -> bool:
    """Return whether a part of a path is no word. A random id may happen to have only letters."""
    is_random = len(part) >= _MIN_RANDOM_LENGTH and 0.3 < fmean(map(str.isupper, part)) < 0.8
    return is_random or bool(re.search(r"[^A-Za-z._-]", part))


def is_plural(word: str) -> bool:
    last = "".join(naming.words(word)[-1:])
    return last.endswith("s") and not last.endswith(("ss", "us", "is"))


def _id_name(start: tuple[str, ...]) -> str:
    noun = next(iter(_nouns(start)[-1:]), "")
    names = (f"{_singular(noun)}_id".lstrip("_") + (f"_{n}" if n > 1 else "") for n in count(1))
    taken = {found[0] for found in map(placeholder, start) if found}
    return next(name for name in names if name not in taken)


def _nouns(parts: tuple[str, ...]) -> list[str]:
    """Return the words of a path that say what it is about."""
    words = [p[1:] for p in parts if p[0] != "." and not placeholder(p)]
    words = [w for w in words if w not in _PREFIXES and not _VERSION.fullmatch(w)]
    return [name for word in words if (name := "_".join(naming.words(unquote(word))))]


def _singular(noun: str) -> str:
    return "_".join(naming.subject(noun)) or noun.removesuffix("s")


def ends_in_an_id(pattern: Pattern) -> bool:
    parts = [part for part in pattern.parts if part[0] != "." and part != "/"]
    return bool(parts and placeholder(parts[-1]))


def stem_of(pattern: Pattern) -> tuple[str, ...]:
    """Return a pattern's shape without a last slash or an ending such as `.json`."""
    origin, *parts = pattern.shape
    return (origin, *(part for part in parts if part != "/" and part[0] != "."))


def collection_of(pattern: Pattern) -> tuple[str, ...]:
    return stem_of(pattern)[:-1] if ends_in_an_id(pattern) else stem_of(pattern)


def route_name(pattern: Pattern, is_collection: bool, taken: Container[str]) -> str:
    """Return a name such as `get_issue`. The learner takes its verb and its noun as hints."""
    *outer, noun = _nouns(pattern.parts) or ["record"]
    parent = _singular(outer[-1]) if outer else ""
    verb = {"GET": "get", "PUT": "replace", "DELETE": "delete"}.get(pattern.method, "update")
    about = _singular(noun)
    if ends_in_an_id(pattern):
        pass
    elif noun == "search":
        verb, about, parent = "search", outer[-1] if outer else "records", ""
    elif is_collection and pattern.method in ("GET", "POST"):
        verb, about = ("list", noun) if pattern.method == "GET" else ("create", about)
    elif pattern.method == "POST":  # an action, as in /orders/7/cancel
        verb, about, parent = noun, parent, ""
    elif parent:  # a part of a record, as in /orders/7/address
        verb = "set" if pattern.method == "PUT" else "clear" if pattern.method == "DELETE" else verb
        about, parent = f"{parent}_{noun}", ""
    plain = [f"{verb}_{about}".strip("_"), *[f"{verb}_{parent}_{about}"] * bool(parent)]
    names = chain(plain, (f"{plain[-1]}_{n}" for n in count(2)))
    return next(name for name in names if name not in taken)
