"""What one call of a list or a search asks for, and how that relates to what another asked for.

A recorded call that asked for more, and was not cut short, has shown all that this one can get.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, timedelta
from functools import cached_property, lru_cache

from afterrun.model import naming
from afterrun.model.outcome import Record, resolve_estimates
from afterrun.model.values import Json, as_text, same
from afterrun.replay.simulators.records.expressions import (
    Arguments,
    MissingValue,
    Scope,
    evaluate,
    names_under,
    path_expression,
    whole_formula,
)
from afterrun.replay.simulators.records.rules import Rule
from afterrun.replay.simulators.records.state import matches

Position = tuple[Json, ...]
"""A place among a field's values: `(1, value, 0)` is just before one, and `(1, value, 1)` after."""
FIRST: Position = (0,)
LAST: Position = (2,)

_PATH = r"(?:\.\w+|\['[^']*'\])+"
_BOUND = re.compile(rf"(day\()?(record{_PATH})\)? ([<>]=?) args{_PATH}")
_TEXT_SEARCH = re.compile(rf"(?:contains|has_phrase)\((?!args).*, args{_PATH}\)")
_ANY_CASE = re.compile(rf"lower\(record{_PATH}\) == lower\(args{_PATH}\)")
_ONE_OF = re.compile(rf"record{_PATH} in args{_PATH}")


@dataclass(frozen=True)
class Bound:
    """A condition that an argument is the least or the greatest value of a field."""

    field: str
    is_upper: bool
    is_inclusive: bool
    by_day: bool

    def position(self, value: Json) -> Position:
        is_after = self.is_upper == self.is_inclusive
        if is_after and self.by_day:  # so that a range meets the one that starts on the next day
            with suppress(ValueError, TypeError, OverflowError):
                return 1, str(date.fromisoformat(value) + timedelta(1)), 0
        return 1, value, int(is_after)


@lru_cache(maxsize=4096)
def bound_in(condition: str) -> Bound | None:
    found = _BOUND.fullmatch(condition)
    return Bound(found[2], "<" in found[3], "=" in found[3], bool(found[1])) if found else None


@lru_cache(maxsize=4096)
def arguments_in(condition: str) -> frozenset[str]:
    return frozenset(names_under(condition, "args"))


def form_of(value: Json) -> str:
    """Return how a value is written. Dates compare as texts only if they are written alike."""
    return "9" if type(value) in (int, float) else re.sub(r"\d", "9", as_text(value))


class Filters:
    """The conditions that one call puts on the records of its table."""

    def __init__(self, rule: Rule, arguments: Json, scope: Scope | None = None) -> None:
        self.rule = rule
        self.given = _narrowing(arguments, rule)
        self._scope = {**(scope or {}), "args": self.given}

    @cached_property
    def conditions(self) -> list[str]:
        return self.rule.where + [
            f"{path_expression('record', [name])} == {whole_formula(template) or repr(template)}"
            for name, template in self.rule.implied.items()
        ]

    @property
    def limit(self) -> int | None:
        asked = self.given.get(self.rule.limit_argument or "")
        return asked if type(asked) is int and asked > 0 else self.rule.limit

    def may_be_cut(self, size: int) -> bool:
        """Return whether a result of this size may have left out records that fit."""
        limit = self.limit or self.rule.unsure.limit
        if limit is None:  # a limit that learning never met is likely to be a round number
            return bool(self.rule.learned and size) and size % 10 == 0
        return size >= limit

    def matches(self, record: Record) -> bool | None:
        return matches(self.conditions, record, self._scope)

    def is_unsure_of(self, record: Record, shown_by: "Filters") -> bool:
        """Return whether another reading of an argument would judge a record differently.

        An argument that the call `shown_by` also gave has been judged by the real tool.
        """
        is_in = self.matches(record)
        for other in self.rule.unsure.where:
            names = arguments_in(other)
            if names <= self.given.keys() and not all(self._agrees(n, shown_by) for n in names):
                rest = [one for one in self.conditions if names.isdisjoint(arguments_in(one))]
                if matches([*rest, other], record, self._scope) != is_in:
                    return True
        return False

    def is_same(self, other: "Filters") -> bool:
        return same(self.given, other.given)

    def is_within(self, wider: "Filters", besides: frozenset[str] = frozenset()) -> bool:
        """Return whether each record that fits this call fits the other, limits apart.

        The arguments in `besides` are not compared.
        """
        free = {self.rule.limit_argument, *besides}
        added = self.given.keys() - wider.given.keys() - free
        return (
            all(self._narrows(name, wider) for name in wider.given if name not in free)
            and all(map(self._readings, added))
            and added.isdisjoint(self.rule.unsure.arguments)
        )

    def bounds(self) -> Mapping[str, Bound]:
        """Return the rule's bounds by their arguments, except any that may be of other fields."""
        found = {}
        for name in {name for one in self.rule.where for name in arguments_in(one)}:
            bounds = [bound_in(one) for one in self._readings(name)]
            if (first := bounds[0]) and all(
                one and (one.field, one.is_upper) == (first.field, first.is_upper) for one in bounds
            ):
                found[name] = first
        return found

    def span(self, field: str, asked: "Filters") -> tuple[Position, Position]:
        """Return the part of a field's values that this call surely covers for the call `asked`."""
        ends: tuple[list[Position], list[Position]] = ([FIRST], [LAST])
        for name, bound in self.bounds().items():
            if bound.field == field and name in self.given:
                readings = self._readings(name)[: 1 if self._agrees(name, asked) else None]
                ends[bound.is_upper].extend(
                    one.position(self.given[name]) for one in filter(None, map(bound_in, readings))
                )
        return max(ends[0]), min(ends[1])

    def _readings(self, name: str) -> list[str]:
        """Return the conditions on an argument, and then the other readings of it."""
        known = [one for one in self.rule.where if name in arguments_in(one)]
        return known and known + [o for o in self.rule.unsure.where if name in arguments_in(o)]

    def _agrees(self, name: str, other: "Filters") -> bool:
        return name in self.given and same(self.given[name], other.given.get(name))

    def _narrows(self, name: str, wider: "Filters") -> bool:
        if name not in self.given or self._agrees(name, wider):
            return name in self.given
        readings = self._readings(name)
        return bool(readings) and all(
            _implies(one, self.given[name], wider.given[name]) for one in readings
        )


def _implies(condition: str, value: Json, wider: Json) -> bool:
    """Return whether a record that meets a condition with one value meets it with the other."""
    if bound := bound_in(condition):
        is_alike = form_of(value) == form_of(wider)
        return is_alike and bool(value <= wider if bound.is_upper else value >= wider)
    if isinstance(value, list) and isinstance(wider, list):
        return bool(value and _ONE_OF.fullmatch(condition)) and all(one in wider for one in value)
    if not isinstance(value, str) or not isinstance(wider, str):
        return False
    if _TEXT_SEARCH.fullmatch(condition):
        return f" {wider.casefold()} " in f" {value.casefold()} "
    return bool(_ANY_CASE.fullmatch(condition)) and value.lower() == wider.lower()


def value_of(field: str, record: Record) -> Json:
    """Return the value that a formula such as `record.start` reads, or None if it is not known."""
    with suppress(MissingValue):
        return resolve_estimates(evaluate(field, {"record": record}))
    return None


def _narrowing(arguments: Json, rule: Rule) -> Arguments:
    """Return the arguments that narrow a query. Many models skip a filter with an empty text."""
    skipped = (None, "") if rule.lists else (None,)
    named = arguments.items() if isinstance(arguments, dict) else ()
    kept = rule.defaults | {k: v for k, v in named if v not in skipped and k not in rule.ignores}
    return Arguments(
        pair
        for pair in kept.items()
        if not (naming.is_first_page(*pair) or (rule.lists and naming.is_any_status(*pair)))
    )
