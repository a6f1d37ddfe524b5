"""Which records a call that lists, searches or finds would get from a table known only in part."""

from contextlib import suppress
from dataclasses import dataclass

from afterrun.model import naming
from afterrun.model.outcome import Estimated, Record, resolve_estimates
from afterrun.model.transcript import ToolCall
from afterrun.model.values import Json, as_text, leaves, same
from afterrun.replay.simulators.records.expressions import Arguments, names_under, spelled
from afterrun.replay.simulators.records.ranking import best_first
from afterrun.replay.simulators.records.recordings import Recording, Recordings
from afterrun.replay.simulators.records.rules import Rule
from afterrun.replay.simulators.records.state import State, matches
from afterrun.replay.simulators.records.templates import whole_formula

_PASSAGES = 3


@dataclass(frozen=True)
class Hits:
    keys: list[str]
    complete: bool
    """No record that was never seen can belong among them."""
    cut: bool = False
    """More records fit than the tool gives at once."""


class Query:
    def __init__(self, call: ToolCall, state: State, recordings: Recordings) -> None:
        self._state = state
        self._rule = rule = state.rules[call.name]
        self._rows = state.tables.get(rule.table or "", {})
        self._arguments = _filters(call.arguments, rule)
        self._scope = state.scope(call) | {"args": self._arguments}
        self._recorded = [r for r in recordings.of(call.name) if r.found is not None]
        self._conditions = rule.where + [
            f"{spelled('record', [name])} == {whole_formula(template) or repr(template)}"
            for name, template in rule.implied.items()
        ]

    def hits(self) -> Hits:
        for recording in sorted(self._recorded, key=lambda r: not self._is_same(r)):
            if self._covers(recording) and (keys := self._narrowed(recording)) is not None:
                shown = self._arranged(keys)
                # No rule ties a passage to the records that it may be made from.
                is_sure = (
                    bool(self._state.rules.table(self._rule.table).key) or not self._state.writes
                )
                return Hits(shown, complete=is_sure, cut=len(shown) < len(keys))
        if self._rule.per_user and not self._conditions:
            return Hits([], complete=False)  # nothing tells the asker's records from others'
        keys = [key for key, row in self._rows.items() if self._matches(row)]
        if self._rule.searches:
            return Hits(self._ranked(keys), complete=False)
        fresh = {key for (_, key), effect in self._state.effects.items() if effect.fresh_key}
        about_a_new_record = not fresh.isdisjoint(map(as_text, leaves(self._arguments)))
        return Hits(self._arranged(keys), about_a_new_record)

    def _matches(self, record: Record) -> bool | None:
        return matches(self._conditions, record, self._scope)

    def _is_same(self, recording: Recording) -> bool:
        return same(_filters(recording.call.arguments, self._rule), self._arguments)

    def _covers(self, recording: Recording) -> bool:
        """Whether this call asks for some of what the recorded one got, which was all there was."""
        if self._is_same(recording):
            return True
        asked = _filters(recording.call.arguments, self._rule)
        limit = self._limit(asked)
        filters = {
            name for condition in self._rule.where for name in names_under(condition, "args")
        }
        free = {self._rule.limit_argument}
        return (
            (limit is None or len(recording.found or []) < limit)
            and not self._rule.searches
            and all(
                same(value, self._arguments.get(k)) for k, value in asked.items() if k not in free
            )
            and self._arguments.keys() - asked.keys() <= filters | free
        )

    def _narrowed(self, recording: Recording) -> list[str] | None:
        """None if a record cannot tell whether it belongs."""
        table, found = self._rule.table, recording.found or []
        written = [key for name, key in self._state.effects if name == table]
        if table in recording.tables_written:
            written += self._rows  # the recording is of another state than the seed's
        if written and self._rule.searches:
            written = [key for key in written if key in found]
        keys, is_same, changed = [], self._is_same(recording), {*written}
        for key in dict.fromkeys([*found, *written]):
            if key not in self._rows:
                continue
            as_recorded = key not in changed and is_same
            belongs = as_recorded or self._matches(self._rows[key])
            if belongs is None and not (is_same and key in found):
                return None
            if belongs and key in changed and self._may_be_hidden(key):
                return None
            keys += [key] * (belongs is not False)
        was_cut = len(found) >= (self._limit(self._arguments) or len(found) + 1)
        return None if was_cut and len(keys) < len(found) else keys

    def _may_be_hidden(self, key: str) -> bool:
        """A write marked it as removed, and the rule does not say what the list makes of that."""
        effect = self._state.effects.get((self._rule.table or "", key))
        written = {name for touch in effect.touches for name in touch.fields} if effect else set()
        marks = {
            n
            for n in written
            if naming.marks_as_removed(n, resolve_estimates(self._rows[key].get(n)))
        }
        checked = {name for one in self._conditions for name in names_under(one, "record")}
        return bool(marks) and marks.isdisjoint(checked)

    def _limit(self, arguments: Arguments) -> int | None:
        asked = arguments.get(self._rule.limit_argument or "")
        return asked if type(asked) is int and asked > 0 else self._rule.limit

    def _arranged(self, keys: list[str]) -> list[str]:
        if order := self._rule.sorted_by:
            name = order.removeprefix("-")
            with suppress(TypeError, KeyError):
                values = {key: _in_order(self._rows[key][name]) for key in keys}
                keys = sorted(keys, key=values.__getitem__, reverse=name != order)
        return keys[: self._limit(self._arguments)]

    def _ranked(self, keys: list[str]) -> list[str]:
        """A passage also answers to the words of the queries that found it."""
        argument = self._rule.searches or ""
        if argument not in self._arguments:
            return self._arranged(keys)
        texts = {
            key: " ".join(map(as_text, leaves(resolve_estimates(self._rows[key])))) for key in keys
        }
        for recording in self._recorded:
            for key in (key for key in recording.found or [] if key in texts):
                texts[key] += f" {as_text(recording.call.arguments.get(argument))}"
        usual = max((len(r.found or []) for r in self._recorded), default=0) or _PASSAGES
        ranked = best_first(as_text(self._arguments[argument]), texts)
        return ranked[: self._limit(self._arguments) or usual]


def _in_order(value: Json) -> tuple[bool, Json]:
    """A fresh id or time comes after all others, whatever stands in for it."""
    is_fresh = isinstance(value, Estimated) and value.varies
    return is_fresh, 0 if is_fresh else resolve_estimates(value)


def _filters(arguments: Json, rule: Rule) -> Arguments:
    """An empty text is how many models skip a filter."""
    skipped = (None, "") if rule.lists else (None,)
    named = arguments.items() if isinstance(arguments, dict) else ()
    kept = {k: v for k, v in named if v not in skipped and k not in rule.ignores}
    return Arguments({k: v for k, v in kept.items() if not naming.is_first_page(k, v)})
