"""Tables of records that calls write to. Live traces and trials get their outcome from this."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

from afterrun.model import naming
from afterrun.model.outcome import (
    Effect,
    Outcome,
    Record,
    RecordId,
    RecordWrite,
    Tables,
    Write,
    confirm_estimates,
    in_any_order,
    is_known,
    may_be_same,
    resolve_estimates,
)
from afterrun.model.transcript import ToolCall
from afterrun.model.values import Json, as_text, leaves, same
from afterrun.replay.simulators.records.expressions import (
    LeftOut,
    NotThere,
    Partial,
    Scope,
    about_others,
    holds,
)
from afterrun.replay.simulators.records.rules import NO_RULE, Rule, Rules, Writing
from afterrun.replay.simulators.records.scope import (
    ASKER,
    Setting,
    given,
    joined_key,
    key_parts,
    keys_of,
    scope_of,
)
from afterrun.replay.simulators.records.sightings import Sighting
from afterrun.replay.simulators.records.writing import Edit, plan


@dataclass
class Seed:
    tables: Tables = field(default_factory=dict)
    partial: set[RecordId] = field(default_factory=set)
    """The records of which some fields were never seen."""

    def __contains__(self, found: RecordId) -> bool:
        return found[1] in self.tables.get(found[0], {})

    def __iter__(self) -> Iterator[RecordId]:
        return ((table, key) for table, rows in self.tables.items() for key in rows)


class NoSuchRecord(Exception):
    """`key` is None where the record was looked for by its fields."""

    def __init__(self, writing: Writing, table: str, key: str | None) -> None:
        self.writing, self.table, self.key = writing, table, key


class State:
    """A record is replaced, never changed in place, so the seed's are shared."""

    def __init__(self, seed: Seed, rules: Rules, setting: Setting, adopts: bool = False) -> None:
        """With `adopts`, a write to a record never seen is taken as proof that it exists."""
        self.rules = rules
        self.setting = setting
        self.tables: Tables = {
            table: {k: Partial(r) if (table, k) in seed.partial else r for k, r in rows.items()}
            for table, rows in seed.tables.items()
        }
        self.writes: list[Write] = []
        self.effects: dict[RecordId, Effect] = {}
        self.doubted: dict[str, set[str]] = defaultdict(set)
        """By table, the keys of the records that a call may have changed in any way."""
        self._seed = seed
        self._adopts = adopts
        self._hidden_by: str | None = None
        self._comparable = True
        self._last_shown: dict[tuple[str, str, str], tuple[int, Record]] = {}
        self._last_named: dict[str, dict[str, int]] = defaultdict(dict)

    def scope(self, call: ToolCall) -> dict[str, Json]:
        rule = self.rules[call.name]
        arguments = given(call.arguments, rule.key if rule.updates else ())
        taken = self.tables.get(rule.table or "", {})
        scope = scope_of(arguments, self.setting, len(self.writes), taken)
        others = about_others(partial(other_records, self.tables, rule, scope))
        return scope | others | {"lookup": self._lookup}

    def rule_for(self, call: ToolCall) -> Rule:
        """Of a tool that reads several tables, the rule for the one that has the record."""
        rule = self.rules[call.name]
        with suppress(NotThere):
            for one in rule.by_table if rule.reads and rule.also else ():
                table, key = one.table or "", joined_key(key_parts(rule, self.scope(call)))
                if self.get(table, key) is not None or (table, key) in self.effects:
                    return one
        return rule

    def _lookup(self, table: str, key: Json) -> Record:
        record = self.get(table, as_text(key))
        return Partial() if record is None else record

    def get(self, table: str, key: str) -> Record | None:
        return self.tables.get(table, {}).get(key)

    def plan(self, call: ToolCall) -> list[Edit]:
        """Raises NoSuchRecord or NotThere."""
        return plan(self.rules[call.name], self.scope(call), self, f"new-{len(self.writes) + 1}")

    def target(self, writing: Writing, scope: Scope) -> Iterator[tuple[str, Record]]:
        table = writing.table if isinstance(writing, Rule) else writing.written_table
        is_aside = not isinstance(writing, Rule)
        assert table
        if not writing.key:
            rows = self.tables.get(table, {}).items()
            found = [(key, row) for key, row in rows if matches(writing.where, row, scope)]
            if not found and not (is_aside and writing.is_blind):
                raise NoSuchRecord(writing, table, None)
            yield from found
            return
        for key in keys_of(writing, scope):
            if (record := self.get(table, key)) is not None:
                yield key, record
            elif self._adopts or writing.key == [ASKER] or (is_aside and writing.is_vague):
                yield key, self._stub(writing, table, scope)
            elif not is_aside or not writing.key[0].startswith("$"):
                raise NoSuchRecord(writing, table, key)

    def _stub(self, writing: Writing, table: str, scope: Scope) -> Record:
        spec, parts = self.rules.table(table), key_parts(writing, scope)
        named = zip(spec.key or writing.key, parts, strict=False)
        return Partial(
            {
                name: part
                for name, part in named
                if (name in spec.fields or not spec.fields)
                and not (name.startswith("$") or isinstance(part, list))
            }
        )

    def see(self, sighting: Sighting) -> None:
        known = self.get(sighting.table, sighting.key)
        earlier = Partial() if known is None else known
        told = sighting.fields.items()
        record = earlier | (
            {k: confirm_estimates(known.get(k), v) for k, v in told} if known else dict(told)
        )
        whole = sighting.whole or _has_all(record, self.rules.table(sighting.table).fields)
        is_partial = isinstance(earlier, Partial) and not whole
        rows = self.tables.setdefault(sighting.table, {})
        rows[sighting.key] = Partial(record) if is_partial else record
        found = (sighting.table, sighting.key)
        if sighting.whole:
            self.doubted[sighting.table].discard(sighting.key)
        if (effect := self.effects.get(found)) and effect.after:
            unsure = {k: record[k] for k, value in effect.after.items() if not is_known(value)}
            self.effects[found] = replace(effect, after=effect.after | unsure)

    def note_named(self, call: ToolCall, step: int) -> None:
        for value in leaves(call.arguments):
            self._last_named[as_text(value)][call.name] = step

    def unexplained_change(self, read: ToolCall, step: int, sighting: Sighting) -> str | None:
        """Return the tool to suspect, if a record differs from when this reader last showed it.

        With no other call on the record in between, it changed by itself.
        """
        place = (read.name, sighting.table, sighting.key)
        since, earlier = self._last_shown.get(place, (step, {}))
        self._last_shown[place] = (step, sighting.fields)
        effect = self.effects.get((sighting.table, sighting.key))
        written = {name for touch in effect.touches for name in touch.fields} if effect else set()
        is_changed = any(
            name in earlier and name not in written and not same(earlier[name], value)
            for name, value in sighting.fields.items()
            if not (naming.is_time(value) or naming.is_epoch(name, value))
        )
        named = self._last_named[sighting.key].items() if is_changed else ()
        return next((tool for tool, at in named if at > since and tool != read.name), None)

    def commit(
        self, call: ToolCall, step: int | None, edits: list[Edit], rule: Rule = NO_RULE
    ) -> None:
        write = Write(call.name, resolve_estimates(call.arguments), step)
        self.writes.append(write)
        for edit in edits:
            found, rows = (edit.table, edit.key), self.tables.setdefault(edit.table, {})
            current = rows.pop(edit.key, None) if edit.after is None else rows.get(edit.key)
            values = {
                name: value
                for name, value in (edit.after or {}).items()
                if name in edit.fields or not may_be_same((current or {}).get(name, value), value)
            }
            unexplained = any(name in self.scope(call)["args"] for name in rule.unexplained)
            partly_known = unexplained or not is_known(values)
            touch = RecordWrite(
                write,
                frozenset(values),
                _telling(call, rule),
                partly_known,
                unexplained,
                is_aside=edit.is_aside,
                is_blind=edit.is_blind,
            )
            if edit.is_blind:
                self.doubted[edit.table].add(edit.key)
            effect = self.effects.get(found) or self._untouched(edit, current)
            after = None
            if edit.after is not None:
                rows[edit.key] = edit.after
                kept = (effect.after or {}).items()
                after = {k: v for k, v in kept if k in edit.after or k not in edit.fields} | values
            self.effects[found] = replace(effect, after=after, touches=(*effect.touches, touch))

    def _untouched(self, edit: Edit, current: Record | None) -> Effect:
        if edit.created and current is None:
            return Effect(None, None, fresh_key=edit.fresh_key)
        before = self._seed.tables.get(edit.table, {}).get(edit.key, current) or {}
        return Effect(before, before, is_partial=current is None or isinstance(current, Partial))

    def doubt(self, call: ToolCall, step: int, reason: str | None) -> None:
        """A write got no answer. If its record is known, only that record is in doubt.

        With no reason it got one, and only comparing outcomes is to allow for another.
        """
        rule, keys = self.rules[call.name], []
        with suppress(NotThere):
            keys = keys_of(rule, self.scope(call)) if rule.key and not rule.also else []
        if reason:
            named = set(map(as_text, leaves(call.arguments)))
            written = {one.written_table for one in (rule, *rule.also)}
            for table in filter(None, written):
                self.doubted[table].update(keys or named)
        if not keys or not rule.written_table:
            return self.lose_track(reason)
        self._hidden_by = self._hidden_by or reason
        touch = RecordWrite(
            Write(call.name, call.arguments, step), telling=_telling(call, rule), made=False
        )
        for key in keys:
            record = self.get(rule.written_table, key)
            effect = self.effects.get((rule.written_table, key), Effect(record, record))
            touches = (*effect.touches, touch)
            self.effects[rule.written_table, key] = replace(effect, touches=touches, in_doubt=True)
        return None

    def lose_track(self, reason: str | None) -> None:
        """A call may have written something, and we cannot say what."""
        self._hidden_by, self._comparable = self._hidden_by or reason, False

    @property
    def outcome(self) -> Outcome:
        settable = frozenset(
            (writing.updates, name)
            for rule in self.rules.tools.values()
            for writing in (rule, *rule.also)
            if writing.updates
            for name in writing.fields_written
        )
        unseeded = [
            f for f, e in self.effects.items() if e.before is not None and f not in self._seed
        ]
        in_part = frozenset([*self._seed.partial, *unseeded])
        effects = dict(self.effects)
        return Outcome(
            self._seed.tables, effects, in_part, settable, self._hidden_by, self._comparable
        )


def other_records(tables: Tables, rule: Rule, scope: Scope, table: str) -> list[Record]:
    """Return a table's known records, without those that the call itself updates."""
    own = keys_of(rule, scope) if rule.key and table == rule.updates else []
    return [record for key, record in tables.get(table, {}).items() if key not in own]


def _has_all(record: Record, fields: list[str]) -> bool:
    return bool(fields) and record.keys() >= {*fields}


def matches(conditions: list[str], record: Record, scope: Scope) -> bool | None:
    """A condition whose argument was left out does not count. None if the record cannot tell."""
    verdict: bool | None = True
    inner = {**scope, "record": record}
    for condition in conditions:
        with suppress(LeftOut):
            if (held := holds(condition, inner)) is False:
                return False
            verdict = verdict and held
    return verdict


def _telling(call: ToolCall, rule: Rule) -> Json:
    """The record shows whatever the order of an explained argument's items does."""
    return [
        call.name,
        {
            name: value if name in rule.unexplained else in_any_order(value)
            for name, value in given(call.arguments).items()
            if name not in rule.ignores
        },
    ]
