"""Conditions under which a write collides with another record, which most backends refuse."""

import re
from collections.abc import Iterator
from itertools import combinations, permutations

from afterrun.model import naming
from afterrun.model.outcome import Record
from afterrun.model.values import Json
from afterrun.replay.simulators.records.expressions import path_expression, whole_formula
from afterrun.replay.simulators.records.learning.conditions import values_of
from afterrun.replay.simulators.records.learning.evidence import distinct
from afterrun.replay.simulators.records.learning.tries import Try
from afterrun.replay.simulators.records.rules import Rule, Rules

_MOST_ROWS = 30


def explaining_clash(rule: Rule, refused: list[Try], accepted: list[Try]) -> list[str]:
    """Return the condition under which the refused calls clashed, and then the untested ones.

    The condition names every field that the refused calls shared with some record. Fewer of them
    may be enough for a clash, unless an accepted call shows otherwise.
    """

    def holds_for_all(condition: str) -> bool:
        return _times(condition, refused) == len(refused)

    if len(refused) < 2:
        return []
    pairs = [f"{name!r}, {value}" for name, value in _given(rule).items()]
    shared = [pair for pair in pairs if holds_for_all(_taken(rule, pair))]
    if shared and holds_for_all(whole := _taken(rule, *shared)) and not _times(whole, accepted):
        fewer = [_taken(rule, pair) for pair in shared] if len(shared) > 1 else []
        return [whole, *(one for one in fewer if not _times(one, accepted))]
    spans = [one for one in _overlaps(rule, accepted) if holds_for_all(one)]
    return spans[-1:]


def untested_clashes(rule: Rule, accepted: list[Try], rules: Rules) -> Iterator[str]:
    """Yield the clashes that no accepted call had, and that the known records avoid too."""
    overlapping = next(_overlaps(rule, accepted), None)
    yield from filter(None, [overlapping])
    unique = () if overlapping else _unique(rule, accepted, rules)
    for condition in (*unique, *_depended_on(rule)):
        if not _times(condition, accepted):
            yield condition


def _unique(rule: Rule, accepted: list[Try], rules: Rules) -> Iterator[str]:
    """An address, a name or a time is often one record's alone."""
    keys = {name for table in rules.tables.values() for name in table.key}
    for name, formula in _given(rule).items():
        values = values_of(formula, [one.scope for one in accepted])
        if name in keys or "id" in naming.words(name) or not values:
            continue
        is_telling = all(isinstance(value, str) for value in values) and (
            naming.is_id_name(name)
            or name == "name"
            or all(naming.looks_like_id(value) or _is_clock(value) for value in values)
        )
        held = ([row[name] for row in one.listed if name in row] for one in accepted)
        if is_telling and all(distinct(map(str, found)) == len(found) for found in held):
            yield _taken(rule, f"{name!r}, {formula}")


def _depended_on(rule: Rule) -> Iterator[str]:
    """A record that others point to may not be deletable."""
    for other in rule.also if rule.deletes else ():
        for condition in other.where if other.is_blind else ():
            if found := re.fullmatch(r"record\.(\w+) == (\S+)", condition):
                yield f"taken({other.updates!r}, {found[1]!r}, {found[2]})"


def _overlaps(rule: Rule, accepted: list[Try]) -> Iterator[str]:
    """Yield the ways in which spans keep apart: all of them, and then those that share fields."""
    given, rows = _given(rule), [row for one in accepted for row in one.listed[:_MOST_ROWS]]
    fields = max(([*row] for row in rows), key=len, default=[])
    now = {name: path_expression("record", [name]) for name in fields if rule.updates}
    now |= {n: f"default({v}, {now[n]})" if n in now else v for n, v in given.items()}
    ordered = [
        n for n in now if not naming.is_id_name(n) and all(_is_ordered(r.get(n)) for r in rows)
    ]
    for first, last in permutations(ordered if rows else (), 2):
        if given.keys().isdisjoint((first, last)) or not all(
            _is_span(row[first], row[last]) for row in rows
        ):
            continue
        # A moved start may take the end with it.
        span = f"{first!r}, {now[first]}, {last!r}, {now[last if last in given else first]}"
        others = [n for n in now if n not in (first, last) and type(rows[0].get(n)) in (str, int)]
        for shared in (group for size in range(3) for group in combinations(others[:8], size)):
            meetings = [
                _meet(one, other, first, last)
                for made in accepted
                for one, other in combinations(made.listed[:_MOST_ROWS], 2)
                if all(one.get(name) == other.get(name) for name in shared)
            ]
            pairs = "".join(f", {name!r}, {now[name]}" for name in shared)
            condition = f"overlaps({rule.table!r}, {span}{pairs})"
            is_shown = len(meetings) > 1 or (isinstance(rows[0][first], str) and not shared)
            if is_shown and not any(meetings) and not _times(condition, accepted):
                yield condition


def _meet(one: Record, other: Record, first: str, last: str) -> bool:
    return bool(one[first] < other[last] and other[first] < one[last])


def _is_span(start: Json, end: Json) -> bool:
    return isinstance(start, str) == isinstance(end, str) and bool(start < end)


def _is_ordered(value: Json) -> bool:
    return type(value) in (int, float) or naming.is_date(value) or _is_clock(value)


def _is_clock(value: Json) -> bool:
    return naming.is_time(value) or bool(re.fullmatch(r"\d\d:\d\d(:\d\d)?", str(value)))


def _given(rule: Rule) -> dict[str, str]:
    """Return the fields that are set from an argument, each with its formula."""
    formulas = {name: whole_formula(template) or "" for name, template in rule.sets.items()}
    return {n: f for n, f in formulas.items() if re.fullmatch(r"args\.\w+", f) and "$" not in n}


def _taken(rule: Rule, *pairs: str) -> str:
    return f"taken({rule.table!r}, {', '.join(pairs)})"


def _times(condition: str, tries: list[Try]) -> int:
    return sum(map(bool, values_of(condition, [one.scope for one in tries])))
