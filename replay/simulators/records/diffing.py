"""Edits worked out from records before and after, where no rule says what happened."""

import re

from afterrun.model.outcome import Estimated, Record, Tables
from afterrun.model.values import Json, as_text, leaves, same
from afterrun.replay.simulators.records.writing import Edit

_TIME_OR_UUID = re.compile(
    r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d[\d.:+Z-]*|[\da-f]{8}(-?[\da-f]{4}){3}-?[\da-f]{12}", re.I
)


def edits_between(before: Tables, after: Tables, current: Tables, arguments: Json) -> list[Edit]:
    """`current` is `before` as the state holds it, with its marks."""
    passed, edits = set(map(as_text, leaves(arguments))), []
    for table in before | after:
        old_rows, new_rows = before.get(table, {}), after.get(table, {})
        for key in old_rows | new_rows:
            old, new = old_rows.get(key), new_rows.get(key)
            if not same(old, new):
                edits.append(edit_of(table, key, old, new, current.get(table, {}).get(key), passed))
    return edits


def edit_of(
    table: str,
    key: str,
    old: Record | None,
    new: Record | None,
    held: Record | None,
    passed: set[str],
) -> Edit:
    """`passed` is what the agent itself supplied. That never counts as a time or a fresh id."""
    if new is None:
        return Edit(table, key, None, frozenset(old or ()))
    if old is None:
        fresh = not {key, *key.split("/")} & passed
        record = {
            name: Estimated(value, varies=True, seen=True)
            if fresh and as_text(value) == key
            else value
            for name, value in new.items()
        }
        return Edit(table, key, _marked(record, passed), frozenset(new), True, fresh)
    fields = {name for name in old | new if name not in old or not same(old[name], new.get(name))}
    held = old if held is None else held
    known = passed | set(map(as_text, leaves(old)))
    kept = {name: value for name, value in held.items() if name not in fields}
    values = {name: _marked(new[name], known) for name in new if name in fields}
    return Edit(table, key, type(held)(kept | values), frozenset(fields))


def _marked(value: Json, known: set[str]) -> Json:
    if isinstance(value, dict):
        return {key: _marked(item, known) for key, item in value.items()}
    if isinstance(value, list):
        return [_marked(item, known) for item in value]
    varies = isinstance(value, str) and value not in known and _TIME_OR_UUID.fullmatch(value)
    return Estimated(value, varies=True, seen=True) if varies else value
