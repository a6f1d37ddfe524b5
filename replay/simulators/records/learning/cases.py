"""Examples of a value with what was known when it came about, for formulas to be held against."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

from afterrun.model.naming import is_status, looks_like_id, words
from afterrun.model.outcome import estimates_in
from afterrun.model.values import Json, same
from afterrun.replay.simulators.records.expressions import (
    OmittedArgument,
    Scope,
    path_expression,
    render,
)
from afterrun.replay.simulators.records.learning.evidence import Use

ROOTS = ("args", "item", "main", "record", "before", "context")
LOOKUP = "lookup("
"""A scope also holds the other records that the arguments name, each under its formula."""
ABSENT: Json = object()
WIDEST = 60


@dataclass(frozen=True)
class Case:
    use: Use
    scope: Scope
    value: Json
    earlier: Json = ABSENT
    """What stood there before the call."""

    def part(self, name: str) -> Self:
        earlier = self.earlier.get(name, ABSENT) if isinstance(self.earlier, dict) else ABSENT
        value = self.value.get(name, ABSENT) if isinstance(self.value, dict) else ABSENT
        return replace(self, value=value, earlier=earlier)


def fits(template: Json, cases: list[Case]) -> bool:
    return misses(template, cases) is not None


def misses(template: Json, cases: list[Case]) -> int | None:
    """None for too many. One in ten is forgiven, since the world also moves by itself."""
    right = wrong = 0
    for case in cases:
        try:
            made = render(template, case.scope)
        except OmittedArgument:
            wrong += case.earlier is not ABSENT and not same(case.earlier, case.value)
        else:
            if not any(estimates_in(made)):
                is_right = same(made, case.value)
                right, wrong = right + is_right, wrong + (not is_right)
        if wrong > len(cases) // 10:
            return None
    return wrong if right and wrong <= right // 10 else None


@dataclass(frozen=True)
class Place:
    root: str
    path: tuple[str | int, ...]
    value: Json
    is_column: bool = False
    """One field of each item of a list."""

    @property
    def formula(self) -> str:
        return path_expression(self.root, self.path)

    @property
    def is_status(self) -> bool:
        """`status`, or `status.name`. The `state` of an address is none."""
        steps = [step for step in self.path if isinstance(step, str)]
        named = steps[-2:] if self.name.lower() in ("name", "code", "value") else steps[-1:]
        is_region = isinstance(self.value, str) and len(self.value) == 2 and self.value.isupper()
        is_region = is_region or any("address" in words(step) for step in steps)
        return any(map(is_status, named)) and not is_region

    @property
    def is_plain(self) -> bool:
        """Near the top of its record, and in no list."""
        is_near = len(self.path) <= 2 + self.is_status
        return is_near and all(isinstance(step, str) for step in self.path)

    @property
    def name(self) -> str:
        return next((part for part in reversed(self.path) if isinstance(part, str)), "")


def places(scope: Scope, *roots: str, deepest: int = 4) -> Iterator[Place]:
    """The values that a formula could name, the shallowest first."""
    wanted = [*(roots or ROOTS)]
    if "record" in wanted:
        wanted += [root for root in scope if root.startswith(LOOKUP)]
    level = [Place(root, (), scope[root]) for root in wanted if root in scope]
    for _ in range(deepest):
        yield from (place for place in level if place.path or place.root == "item")
        level = [inner for place in level for inner in _inside(place)]


def _inside(place: Place) -> Iterator[Place]:
    value = place.value
    if place.is_column:
        return
    if isinstance(value, dict):
        for name in list(value)[:WIDEST]:
            if not (
                place.path and looks_like_id(name) and not name.isidentifier()
            ) and not _is_an_id(name, value):
                yield Place(place.root, (*place.path, name), value[name])
    elif isinstance(value, list) and value:
        if all(isinstance(item, dict) for item in value):
            for name in list(value[0])[:WIDEST]:
                yield Place(
                    place.root, (*place.path, name), [item.get(name) for item in value], True
                )
        for at in (0, -1):
            yield Place(place.root, (*place.path, at), value[at])


def _is_an_id(name: str, mapping: dict[str, Json]) -> bool:
    """The keys of a mapping of records are customers' values, not names of fields."""
    inner = mapping[name]
    return isinstance(inner, dict) and name in inner.values()
