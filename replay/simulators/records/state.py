"""The tables of records that calls write to, from which live traces and trials get their outcome.

A write is first planned as edits, by the tool's rule or by comparing records before and after. The
edits are then committed to the state.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field, replace
from functools import partial

from afterrun.model import naming
from afterrun.model.outcome import (
    Effect,
    Estimated,
    Outcome,
    Record,
    RecordId,
    RecordWrite,
    Tables,
    Write,
    confirm_estimates,
    estimates_in,
    guess_from_earlier,
    in_any_order,
    is_known,
    may_be_same,
    resolve_estimates,
)
from afterrun.model.transcript import ToolCall
from afterrun.model.values import Json, as_text, dump_json, leaves, same
from afterrun.replay.simulators.protocol import CallContext
from afterrun.replay.simulators.records.expressions import (
    MissingValue,
    OmittedArgument,
    Partial,
    Scope,
    holds,
    look_up,
    other_record_functions,
    render,
)
from afterrun.replay.simulators.records.results import (
    USER_KEY,
    ObservedRecord,
    fields_shown,
    given_arguments,
    joined_key,
    key_of_record,
    key_parts,
    keys_of,
    scope_of,
)
from afterrun.replay.simulators.records.rules import (
    EVERY_FIELD,
    NO_RULE,
    ItemEdit,
    Rule,
    Rules,
    Table,
    Writing,
)
from afterrun.replay.simulators.records.translation import real_of

_TIME_OR_UUID = re.compile(
    r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d[\d.:+Z-]*|[\da-f]{8}(-?[\da-f]{4}){3}-?[\da-f]{12}", re.I
)


@dataclass
class Seed:
    """The records as they were before the agent acted."""

    tables: Tables = field(default_factory=dict)
    partial: set[RecordId] = field(default_factory=set)
    """The records of which some fields were never seen."""

    @property
    def partial_keys(self) -> dict[str, list[str]]:
        """The keys of the partial records by table, as a task file lists them."""
        keys: dict[str, list[str]] = {}
        for table, key in sorted(self.partial):
            keys.setdefault(table, []).append(key)
        return keys

    def __contains__(self, found: RecordId) -> bool:
        return found[1] in self.tables.get(found[0], {})

    def __iter__(self) -> Iterator[RecordId]:
        return ((table, key) for table, rows in self.tables.items() for key in rows)


@dataclass(slots=True)
class Edit:
    """A planned change to one record. `after` is None if the record is deleted."""

    table: str
    key: str
    after: Record | None
    fields: frozenset[str] = frozenset()
    """The fields that the rule writes, whether or not they come out different."""
    created: bool = False
    fresh_key: bool = False
    is_side_effect: bool = False
    """Whether it is a side effect, on another record than the rule's own."""
    is_blind: bool = False
    """Whether the rule leaves open what becomes of the record."""


class NoSuchRecord(Exception):
    """The state lacks a call's record. `key` is None if it was looked for by its fields."""

    def __init__(self, writing: Writing, table: str, key: str | None) -> None:
        self.writing, self.table, self.key = writing, table, key


class State:
    """The records as calls have left them, with each call's effect.

    A record is replaced and never changed in place, so the seed's records are shared, not copied.
    """

    def __init__(
        self, seed: Seed, rules: Rules, context: CallContext, adopts: bool = False
    ) -> None:
        """Start from a seed. With `adopts`, a write to an unseen record proves that it exists."""
        self.rules = rules
        self.context = context
        self.tables: Tables = {
            table: {k: Partial(r) if (table, k) in seed.partial else r for k, r in rows.items()}
            for table, rows in seed.tables.items()
        }
        self.writes: list[Write] = []
        self.effects: dict[RecordId, Effect] = {}
        self.doubted: dict[str, set[str]] = defaultdict(set)
        """For each table, the keys of the records that a call may have changed in any way."""
        self._seed = seed
        self._real_writes: dict[int, tuple[ToolCall, Write]] = {}
        self.adopts = adopts
        self._marked: dict[RecordId, list[str]] = {}
        self._hidden_by: str | None = None
        self._comparable = True
        self._presumed: list[str] = []
        self._last_shown: dict[tuple[str, str, str], tuple[int, Record]] = {}
        self._last_named: dict[str, dict[str, int]] = defaultdict(dict)

    def copy(self) -> "State":
        """Return a state that later calls to this one do not change."""
        twin = copy(self)
        for name, held in vars(self).items():
            if isinstance(held, dict | list):
                setattr(twin, name, copy(held))
        nested: list[dict[str, Json]] = [twin.tables, twin.doubted, twin._last_named]
        for outer in nested:
            outer.update({name: copy(inner) for name, inner in outer.items()})
        return twin

    def scope(self, call: ToolCall) -> dict[str, Json]:
        """Return the names that the formulas of this call's rule can use."""
        rule = self.rules[call.name]
        arguments = given_arguments(call.arguments, rule.key if rule.updates else ())
        taken = self.tables.get(rule.table or "", {})
        scope = scope_of(arguments, self.context, len(self.writes), taken)
        others = other_record_functions(partial(other_records, self.tables, rule, scope))
        return scope | others | {"lookup": self._lookup}

    def rule_for(self, call: ToolCall) -> Rule:
        """Return a call's rule. If it reads several tables, choose the one with the record."""
        rule = self.rules[call.name].for_call(call.arguments)
        with suppress(MissingValue):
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
        """Return the edits that a call would make by its rule, without making them.

        Raises NoSuchRecord, or MissingValue if the rule needs a value that is not known.
        """
        rule, scope = self.rules[call.name], self.scope(call)
        edits = list(self._edits(rule, scope, {}))
        if not rule.also:
            return edits
        main = {"main": edits[0].after} if edits and edits[0].after is not None else {}
        for other in rule.also:
            done = {(edit.table, edit.key): edit for edit in edits}
            with suppress(MissingValue):
                more = self._edits(other, scope | main, done)
                edits += [replace(edit, is_side_effect=True) for edit in more]
        return edits

    def _edits(self, writing: Writing, scope: Scope, done: dict[RecordId, Edit]) -> Iterator[Edit]:
        """Yield the edits of one part of a rule. `done` holds those of the parts before it."""
        name = writing.written_table or ""
        table = self.rules.table(name)
        if writing.creates:
            record = _written_values(writing, {}, scope, table)
            record = {
                name: _with_defaults_unknown(writing.sets.get(name), v)
                for name, v in record.items()
            }
            record |= {name: Estimated() for name in table.fields if name not in record}
            record = self._implied_by(name, scope) | record
            unkeyed = f"new-{len(self.writes) + 1}"  # for a record with no key of its own
            key = (
                joined_key(key_parts(writing, scope))
                if writing.key
                else _own_key(record, table) or unkeyed
            )
            fresh = key == unkeyed or any(estimates_in([record.get(part) for part in table.key]))
            yield Edit(name, key, record, frozenset(record), True, fresh)
            return
        for key, record in self.target(writing, scope):
            if (name, key) in done:  # as in a transfer from an account to itself
                record = done[name, key].after or record
            if writing.deletes:
                yield Edit(name, key, None, frozenset(record))
            else:
                values = _written_values(writing, record, {**scope, "record": record}, table)
                after = type(record)(record | values)
                yield Edit(name, key, after, frozenset(values), is_blind=writing.is_blind)

    def _implied_by(self, table: str, scope: Scope) -> Record:
        """Return the fields that lists select a new record by, and that no result shows."""
        rules = (rule for rule in self.rules.tools.values() if rule.table == table)
        names = {name for rule in rules for name in rule.implied}
        return {name: value for name, value in scope["args"].items() if name in names}

    def target(self, writing: Writing, scope: Scope) -> Iterator[tuple[str, Record]]:
        """Yield the key and the record of each record that a rule applies to.

        Raises NoSuchRecord if the record is missing, unless it can be assumed to exist.
        """
        table = writing.table if isinstance(writing, Rule) else writing.written_table
        is_side_effect = not isinstance(writing, Rule)
        assert table
        if not writing.key:
            rows = self.tables.get(table, {}).items()
            found = [(key, row) for key, row in rows if matches(writing.where, row, scope)]
            if not found and not (is_side_effect and writing.is_blind):
                raise NoSuchRecord(writing, table, None)
            yield from found
            return
        for key in keys_of(writing, scope):
            if (record := self.get(table, key)) is not None:
                yield key, record
            elif self.adopts or writing.key == [USER_KEY] or (is_side_effect and writing.is_vague):
                yield key, self._unseen_record(writing, table, scope)
            elif not is_side_effect or not writing.key[0].startswith("$"):
                raise NoSuchRecord(writing, table, key)

    def _unseen_record(self, writing: Writing, table: str, scope: Scope) -> Record:
        """Return a partial record that holds only its key, for one that was never seen."""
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

    def see(self, observed: ObservedRecord) -> None:
        """Add what a real result showed of a record, confirming any estimates in it."""
        known = self.get(observed.table, observed.key)
        earlier = Partial() if known is None else known
        told = observed.fields.items()
        record = earlier | (
            {k: confirm_estimates(known.get(k), v) for k, v in told} if known else dict(told)
        )
        whole = observed.whole or _has_all(record, self.rules.table(observed.table).fields)
        is_partial = isinstance(earlier, Partial) and not whole
        rows = self.tables.setdefault(observed.table, {})
        rows[observed.key] = Partial(record) if is_partial else record
        found = (observed.table, observed.key)
        if observed.whole:
            self.doubted[observed.table].discard(observed.key)
        if (effect := self.effects.get(found)) and effect.after:
            confirmed = {k: record[k] for k, value in effect.after.items() if not is_known(value)}
            self.effects[found] = replace(effect, after=effect.after | confirmed)

    def mark(self, rule: Rule, keys: list[str] | None) -> None:
        """Set a list's `marks` on the records that it showed. With None, it may have shown any.

        Like a time of access, that a record has been seen is no change in the outcome.
        """
        rows = self.tables.get(rule.table or "", {}) if rule.marks else {}
        for key in rows.keys() & (rows if keys is None else keys):
            flags = {
                name: flag if keys is not None or rows[key].get(name) is flag else Estimated(flag)
                for name, flag in rule.marks.items()
            }
            if changed := [name for name in flags if flags[name] is not rows[key].get(name)]:
                self._marked[rule.table or "", key] = changed
            rows[key] = type(rows[key])(rows[key] | flags)

    def note_named(self, call: ToolCall, step: int) -> None:
        """Record that this call's arguments named their values at this step."""
        for value in leaves(call.arguments):
            self._last_named[as_text(value)][call.name] = step

    def unexplained_change(self, read: ToolCall, step: int, observed: ObservedRecord) -> str | None:
        """Return the tool to suspect, if a record differs from when this reader last showed it.

        If no other call named the record in between, it changed by itself and nothing is suspected.
        """
        place = (read.name, observed.table, observed.key)
        since, earlier = self._last_shown.get(place, (step, {}))
        self._last_shown[place] = (step, observed.fields)
        effect = self.effects.get((observed.table, observed.key))
        written = {name for touch in effect.touches for name in touch.fields} if effect else set()
        is_changed = any(
            name in earlier and name not in written and not same(earlier[name], value)
            for name, value in observed.fields.items()
            if not (naming.is_time(value) or naming.is_epoch(name, value))
        )
        named = self._last_named[observed.key].items() if is_changed else ()
        return next((tool for tool, at in named if at > since and tool != read.name), None)

    def commit(
        self, call: ToolCall, step: int | None, edits: list[Edit], rule: Rule = NO_RULE
    ) -> None:
        """Apply a call's edits to the tables, and record them as its effect."""
        write = Write(call.name, resolve_estimates(call.arguments), step)
        self.writes.append(write)
        write = self._as_made(call, write)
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
                _significant_arguments(call, rule),
                partly_known,
                unexplained,
                is_side_effect=edit.is_side_effect,
                is_blind=edit.is_blind,
                may_sort=frozenset(rule.unsure.order),
            )
            if edit.is_blind:
                self.doubted[edit.table].add(edit.key)
            effect = self.effects.get(found) or self._initial_effect(edit, current)
            after = None
            if edit.after is not None:
                rows[edit.key] = edit.after
                kept = (effect.after or {}).items()
                after = {k: v for k, v in kept if k in edit.after or k not in edit.fields} | values
            self.effects[found] = replace(effect, after=after, touches=(*effect.touches, touch))
            if self._note_presumed(call):
                self.effects[found] = replace(self.effects[found], in_doubt=True)
                self.doubted[edit.table].add(edit.key)

    def _note_presumed(self, call: ToolCall) -> bool:
        """Return whether a write's rule is only presumed, and if so hide the outcome."""
        if call.name not in self.rules.presumed:
            return False
        self._presumed.append(dump_json(_significant_arguments(call, self.rules[call.name])))
        self._hidden_by = self._hidden_by or (
            f"what {call.name} does is only presumed from its declaration: import a trace that "
            "calls it, or move its keys out of `presumed` in evals/tools.yaml"
        )
        return True

    def _as_made(self, call: ToolCall, write: Write) -> Write:
        """Return a write as the agent made it. The plain calls of one real call share theirs."""
        if (real := real_of(call)) is call:
            return write
        made = Write(real.name, real.arguments, write.step)
        return self._real_writes.setdefault(id(real), (real, made))[1]

    def _initial_effect(self, edit: Edit, current: Record | None) -> Effect:
        if edit.created and current is None:
            return Effect(None, None, fresh_key=edit.fresh_key)
        before = self._seed.tables.get(edit.table, {}).get(edit.key, current) or {}
        return Effect(before, before, is_partial=current is None or isinstance(current, Partial))

    def doubt(self, call: ToolCall, step: int, reason: str | None) -> None:
        """Record a write that may or may not have happened.

        If its record is known, only that record is in doubt. A `reason` hides the outcome. Without
        one the call did get an answer, and only comparisons of outcomes allow for a different one.
        """
        rule, keys = self.rules[call.name], []
        with suppress(MissingValue):
            keys = keys_of(rule, self.scope(call)) if rule.key and not rule.also else []
        if reason:
            named = set(map(as_text, leaves(call.arguments)))
            written = {one.written_table for one in (rule, *rule.also)}
            for table in filter(None, written):
                self.doubted[table].update(keys or named)
        if not keys or not rule.written_table:
            return self.lose_track(reason)
        self._hidden_by = self._hidden_by or reason
        self._note_presumed(call)
        touch = RecordWrite(
            self._as_made(call, Write(call.name, call.arguments, step)),
            significant_arguments=_significant_arguments(call, rule),
            made=False,
        )
        for key in keys:
            record = self.get(rule.written_table, key)
            effect = self.effects.get((rule.written_table, key), Effect(record, record))
            touches = (*effect.touches, touch)
            self.effects[rule.written_table, key] = replace(effect, touches=touches, in_doubt=True)
        return None

    def lose_track(self, reason: str | None) -> None:
        """Record that a call may have written anything. A `reason` also hides the outcome."""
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
        marked: dict[RecordId, Record] = {}
        for found, name, start, flag in self._marked_flags():
            effect = effects.get(found)
            if (found[0], name) not in settable:
                marked[found] = marked.get(found, {}) | {name: flag}
            elif effect and effect.before and effect.after:  # a tool sets it too, so it counts
                before, after = effect.before | {name: start}, effect.after | {name: flag}
                effects[found] = replace(effect, before=before, after=after)
            elif not effect:
                record = self._seed.tables[found[0]][found[1]]
                effects[found] = Effect(record, record | {name: flag})
        return Outcome(
            self._seed.tables,
            effects,
            in_part,
            settable,
            self._hidden_by,
            self._comparable,
            _marked=marked,
            _presumed=frozenset(self._presumed),
        )

    def _marked_flags(self) -> Iterator[tuple[RecordId, str, Json, Json]]:
        """Yield each flag that a list has set on a seeded record, with its first and last value."""
        for (table, key), names in self._marked.items():
            first, last = self._seed.tables.get(table, {}).get(key), self.get(table, key)
            for name in names if first and last else ():
                assert first and last
                yield (table, key), name, first.get(name), last.get(name)


def other_records(tables: Tables, rule: Rule, scope: Scope, table: str) -> list[Record]:
    """Return a table's known records, without those that the call itself updates."""
    own = keys_of(rule, scope) if rule.key and table == rule.updates else []
    return [record for key, record in tables.get(table, {}).items() if key not in own]


def matches(conditions: list[str], record: Record, scope: Scope) -> bool | None:
    """Return whether a record meets the conditions, or None if too little of it is known.

    A condition whose argument was left out does not count.
    """
    verdict: bool | None = True
    inner = {**scope, "record": record}
    for condition in conditions:
        with suppress(OmittedArgument):
            if (held := holds(condition, inner)) is False:
                return False
            verdict = verdict and held
    return verdict


def _has_all(record: Record, fields: list[str]) -> bool:
    return bool(fields) and record.keys() >= {*fields}


def _significant_arguments(call: ToolCall, rule: Rule) -> Json:
    """Return the tool and the arguments by which two partly known writes are compared.

    The items of an explained argument are sorted, as the record shows any effect of their order.
    """
    return [
        call.name,
        {
            name: value if name in rule.unexplained else in_any_order(value)
            for name, value in given_arguments(call.arguments).items()
            if name not in rule.ignores
        },
    ]


def _own_key(record: Record, table: Table) -> str | None:
    with suppress(MissingValue):
        return key_of_record(record, table) if table.key else None
    return None


def _written_values(writing: Writing, record: Record, scope: Scope, table: Table) -> Record:
    """Return the value of each field that a rule writes. One that is not known is Estimated."""
    values = render(writing.sets, scope)
    if isinstance(values, Estimated):
        values = {EVERY_FIELD: values}
    spread = values.pop(EVERY_FIELD, {})
    if not isinstance(spread, dict):
        names = [name for name in [*record, *table.fields] if name not in table.key]
        spread = dict.fromkeys(names or [EVERY_FIELD], Estimated())
    values = {
        name: merge_value(writing.sets.get(name), v, record.get(name)) for name, v in values.items()
    }
    values = {name: value for name, value in spread.items() if value is not None} | values
    for name in dict.fromkeys([*writing.removes, *writing.edits, *writing.appends]):
        try:
            values[name] = _changed_items(writing, name, look_up(record, [name]), scope)
        except OmittedArgument:
            continue
        except MissingValue:
            values[name] = Estimated()
    return {name: guess_from_earlier(value, record.get(name)) for name, value in values.items()}


def merge_value(template: Json, value: Json, earlier: Json) -> Json:
    """Return a nested value to write, keeping the earlier parts whose argument was left out.

    If the template has `*`, every part that is not set is kept.
    """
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
        name: merge_value(template.get(name), v, earlier.get(name)) for name, v in value.items()
    }


def _with_defaults_unknown(template: Json, value: Json) -> Json:
    """Mark the left-out parts of a new value as estimates, as the tool may have set defaults."""
    if isinstance(template, list) and isinstance(value, list):
        return list(map(_with_defaults_unknown, template, value))
    if not isinstance(template, dict) or not isinstance(value, dict):
        return value
    named = [name for name in template if "$" not in name and name != EVERY_FIELD]
    return value | {
        name: _with_defaults_unknown(template[name], value.get(name, Estimated())) for name in named
    }


def _changed_items(writing: Writing, name: str, items: Json, scope: Scope) -> Json:
    """Return a list, or a mapping's values, after the rule's `removes`, `edits` and `appends`.

    Raises MissingValue if the result is not known.
    """
    if not isinstance(items, list | dict | None):
        raise MissingValue(name)
    changed = {}
    for at, item in items.items() if isinstance(items, dict) else enumerate(items or []):
        inner = {**scope, "item": item}
        if name in writing.removes and _decide(writing.removes[name], inner):
            continue
        changed[at] = (
            _edited_item(writing.edits[name], item, inner) if name in writing.edits else item
        )
    template = writing.appends.get(name, [])
    added = _with_defaults_unknown(template, render(template, scope))
    if isinstance(added, Estimated) or (added and isinstance(items, dict)):
        raise MissingValue(name)
    if isinstance(items, dict):
        return changed
    return [*changed.values(), *(added if isinstance(added, list) else [added])]


def _edited_item(edit: ItemEdit, item: Json, scope: Scope) -> Json:
    if not isinstance(item, dict) or not _decide(edit.where, scope):
        return item
    values = render(edit.sets, scope)
    return values if isinstance(values, Estimated) else item | values


def _decide(condition: str, scope: Scope) -> bool:
    if (verdict := holds(condition, scope)) is None:
        raise MissingValue(condition)
    return verdict


def corrected_by_reply(edits: list[Edit], rule: Rule, result: Json, table: Table) -> list[Edit]:
    """Return the edits with the values that the real reply showed in place of the expected ones."""
    if sum(not edit.is_side_effect for edit in edits) != 1 or edits[0].after is None:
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
    others = [replace(e, after=_with_real_id(e.after, main.key, after, table)) for e in edits[1:]]
    return [replace(main, key=key, after=after), *others]


def _with_real_id(value: Json, guessed: str, main: Record, table: Table) -> Json:
    """Replace the guessed id of a new record with its real one, in a value that points to it."""
    if isinstance(value, dict):
        return type(value)({k: _with_real_id(v, guessed, main, table) for k, v in value.items()})
    if isinstance(value, list):
        return [_with_real_id(item, guessed, main, table) for item in value]
    is_id = isinstance(value, Estimated) and table.key and str(resolve_estimates(value)) == guessed
    return main.get(table.key[0], value) if is_id else value


def edits_between(before: Tables, after: Tables, current: Tables, arguments: Json) -> list[Edit]:
    """Return the edits that turn `before` into `after`, where no rule says what happened.

    `current` is `before` as the state holds it, with its estimates and partial records.
    """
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
    """Return the edit that turns one record from `old` into `new`, marking times and fresh ids.

    `held` is the record as the state holds it. `passed` holds the values that the agent itself
    supplied, which never count as a time or a fresh id.
    """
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
        return Edit(table, key, _mark_volatile(record, passed), frozenset(new), True, fresh)
    fields = {name for name in old | new if name not in old or not same(old[name], new.get(name))}
    held = old if held is None else held
    known = passed | set(map(as_text, leaves(old)))
    kept = {name: value for name, value in held.items() if name not in fields}
    values = {name: _mark_volatile(new[name], known) for name in new if name in fields}
    return Edit(table, key, type(held)(kept | values), frozenset(fields))


def _mark_volatile(value: Json, known: set[str]) -> Json:
    if isinstance(value, dict):
        return {key: _mark_volatile(item, known) for key, item in value.items()}
    if isinstance(value, list):
        return [_mark_volatile(item, known) for item in value]
    varies = isinstance(value, str) and value not in known and _TIME_OR_UUID.fullmatch(value)
    return Estimated(value, varies=True, seen=True) if varies else value
