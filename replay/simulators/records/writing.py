"""What a call would do to records, by its rule. Nothing here changes the state."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Protocol

from afterrun.model.outcome import (
    Estimated,
    Record,
    confirm_estimates,
    estimates_in,
    guess_from_earlier,
    resolve_estimates,
)
from afterrun.model.values import Json
from afterrun.replay.simulators.records.expressions import LeftOut, NotThere, Scope, holds, look_up
from afterrun.replay.simulators.records.rules import (
    EVERY_FIELD,
    ItemEdit,
    Rule,
    Rules,
    Table,
    Writing,
)
from afterrun.replay.simulators.records.scope import joined_key, key_parts
from afterrun.replay.simulators.records.sightings import fields_shown, key_of_record
from afterrun.replay.simulators.records.templates import render


@dataclass(slots=True)
class Edit:
    table: str
    key: str
    after: Record | None
    fields: frozenset[str] = frozenset()
    """Those that the rule writes, whether or not they come out different."""
    created: bool = False
    fresh_key: bool = False
    is_aside: bool = False
    """It is not to the rule's own record."""
    is_blind: bool = False
    """Anything may have become of the record."""


class Records(Protocol):
    rules: Rules

    def target(self, writing: Writing, scope: Scope) -> Iterator[tuple[str, Record]]: ...


def plan(rule: Rule, scope: Scope, records: Records, unkeyed: str) -> list[Edit]:
    """`unkeyed` is the key for a created record that has none of its own."""
    edits = list(_edits(rule, scope, records, unkeyed))
    if not rule.also:
        return edits
    main = {"main": edits[0].after} if edits and edits[0].after is not None else {}
    for other in rule.also:
        done = {(edit.table, edit.key): edit for edit in edits}
        with suppress(NotThere):
            more = _edits(other, {**scope, **main}, records, unkeyed, done)
            edits += [replace(edit, is_aside=True) for edit in more]
    return edits


def _edits(
    writing: Writing,
    scope: Scope,
    records: Records,
    unkeyed: str,
    done: dict[tuple[str, str], Edit] | None = None,
) -> Iterator[Edit]:
    name = writing.written_table or ""
    table = records.rules.table(name)
    if writing.creates:
        record = _written(writing, {}, scope, table)
        record = {name: _in_full(writing.sets.get(name), v) for name, v in record.items()}
        record |= {name: Estimated() for name in table.fields if name not in record}
        key = (
            joined_key(key_parts(writing, scope))
            if writing.key
            else _own_key(record, table) or unkeyed
        )
        fresh = key == unkeyed or any(estimates_in([record.get(part) for part in table.key]))
        yield Edit(name, key, record, frozenset(record), True, fresh)
        return
    for key, record in records.target(writing, scope):
        if done and (name, key) in done:  # as in a transfer from an account to itself
            record = done[name, key].after or record
        if writing.deletes:
            yield Edit(name, key, None, frozenset(record))
        else:
            values = _written(writing, record, {**scope, "record": record}, table)
            after = type(record)(record | values)
            yield Edit(name, key, after, frozenset(values), is_blind=writing.is_blind)


def _own_key(record: Record, table: Table) -> str | None:
    with suppress(NotThere):
        return key_of_record(record, table) if table.key else None
    return None


def _written(writing: Writing, record: Record, scope: Scope, table: Table) -> Record:
    values = render(writing.sets, scope)
    if isinstance(values, Estimated):
        values = {EVERY_FIELD: values}
    spread = values.pop(EVERY_FIELD, {})
    if not isinstance(spread, dict):
        names = [name for name in [*record, *table.fields] if name not in table.key]
        spread = dict.fromkeys(names or [EVERY_FIELD], Estimated())
    values = {
        name: merged(writing.sets.get(name), v, record.get(name)) for name, v in values.items()
    }
    values = {name: value for name, value in spread.items() if value is not None} | values
    for name in dict.fromkeys([*writing.removes, *writing.edits, *writing.appends]):
        try:
            values[name] = _changed_items(writing, name, look_up(record, [name]), scope)
        except LeftOut:
            continue
        except NotThere:
            values[name] = Estimated()
    return {name: guess_from_earlier(value, record.get(name)) for name, value in values.items()}


def merged(template: Json, value: Json, earlier: Json) -> Json:
    """A part whose argument was left out stays as it is. With `*`, so do all that are not set."""
    if not isinstance(template, dict) or not isinstance(value, dict):
        return value
    spread = value.pop(EVERY_FIELD, {}) if EVERY_FIELD in template else None
    if not isinstance(earlier, dict) or not isinstance(spread, dict | None):
        return value if spread is None else Estimated()
    if spread is None:
        kept = {name: earlier[name] for name in template if name in earlier}
    else:
        kept = earlier | {name: v for name, v in spread.items() if v is not None}
    return kept | {
        name: merged(template.get(name), v, earlier.get(name)) for name, v in value.items()
    }


def _in_full(template: Json, value: Json) -> Json:
    """Where an argument was left out of something new, the tool may have put a default."""
    if isinstance(template, list) and isinstance(value, list):
        return list(map(_in_full, template, value))
    if not isinstance(template, dict) or not isinstance(value, dict):
        return value
    named = [name for name in template if "$" not in name and name != EVERY_FIELD]
    return value | {name: _in_full(template[name], value.get(name, Estimated())) for name in named}


def _changed_items(writing: Writing, name: str, items: Json, scope: Scope) -> Json:
    """Of a list, or of a mapping's values. Raises NotThere."""
    if not isinstance(items, list | dict | None):
        raise NotThere(name)
    changed = {}
    for at, item in items.items() if isinstance(items, dict) else enumerate(items or []):
        inner = {**scope, "item": item}
        if name in writing.removes and _decided(writing.removes[name], inner):
            continue
        changed[at] = _edited(writing.edits[name], item, inner) if name in writing.edits else item
    template = writing.appends.get(name, [])
    added = _in_full(template, render(template, scope))
    if isinstance(added, Estimated) or (added and isinstance(items, dict)):
        raise NotThere(name)
    if isinstance(items, dict):
        return changed
    return [*changed.values(), *(added if isinstance(added, list) else [added])]


def _edited(edit: ItemEdit, item: Json, scope: Scope) -> Json:
    if not isinstance(item, dict) or not _decided(edit.where, scope):
        return item
    values = render(edit.sets, scope)
    return values if isinstance(values, Estimated) else item | values


def _decided(condition: str, scope: Scope) -> bool:
    if (verdict := holds(condition, scope)) is None:
        raise NotThere(condition)
    return verdict


def as_really_made(edits: list[Edit], rule: Rule, result: Json, table: Table) -> list[Edit]:
    """With what the real tool's reply showed of the record in place of what the rule expects."""
    if sum(not edit.is_aside for edit in edits) != 1 or edits[0].after is None:
        return edits
    main = edits[0]
    shown, _ = fields_shown(rule.reply, result)
    if not shown and not main.fresh_key and not rule.also:
        return edits
    after = main.after or {}
    after = type(after)(
        after | {name: confirm_estimates(after.get(name), v) for name, v in shown.items()}
    )
    key = (_own_key(after, table) or main.key) if main.fresh_key else main.key
    others = [replace(e, after=_with_id(e.after, main.key, after, table)) for e in edits[1:]]
    return [replace(main, key=key, after=after), *others]


def _with_id(value: Json, guessed: str, main: Record, table: Table) -> Json:
    """Other records that point to a new one get its real id too."""
    if isinstance(value, dict):
        return type(value)({k: _with_id(v, guessed, main, table) for k, v in value.items()})
    if isinstance(value, list):
        return [_with_id(item, guessed, main, table) for item in value]
    is_id = isinstance(value, Estimated) and table.key and str(resolve_estimates(value)) == guessed
    return main.get(table.key[0], value) if is_id else value
