"""What the real tools answered, each with the writes that had come before it."""

import json
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from afterrun.model import naming
from afterrun.model.naming import is_handoff
from afterrun.model.outcome import Record, Write
from afterrun.model.tool_status import found_nothing, is_refusal, says_not_found
from afterrun.model.transcript import ToolCall
from afterrun.model.values import Json, as_text, dump_json, leaves, same
from afterrun.replay.simulators.records.expressions import NotThere
from afterrun.replay.simulators.records.following import may_have_written
from afterrun.replay.simulators.records.rules import Rule, Rules
from afterrun.replay.simulators.records.scope import Setting, given, keys_of, scope_of
from afterrun.replay.simulators.records.sightings import fields_shown, sightings


@dataclass
class Recording:
    """One that is not `answered` was accepted, and its rule gives the same result."""

    call: ToolCall
    found: list[str] | None = None
    """The keys of the records that it found or listed."""
    overrides_rule: bool = False
    writes: int = 0
    """How many calls that may have written came before it in its run."""
    tables_written: frozenset[str] = frozenset()


class PossibleWrite(NamedTuple):
    spelling: str
    table: str | None
    """None if its effect is unknown."""
    other_tables: frozenset[str]
    values: set[str]
    unexplained: set[str]
    """The ids and texts among them whose part in the write its rule does not follow."""

    @classmethod
    def of(cls, call: ToolCall, rules: Rules) -> "PossibleWrite":
        rule = rules[call.name]
        return cls(
            _spelling(call.name, call.arguments),
            rule.table if rules.understands(call) else None,
            frozenset(other.written_table or "" for other in rule.also),
            values_in(call.arguments),
            {
                as_text(leaf)
                for name, value in given(call.arguments).items()
                for leaf in (leaves(value) if name in rule.unexplained else ())
                if isinstance(leaf, str) or naming.is_id_name(name)
            },
        )


@dataclass
class _Run:
    writes: list[PossibleWrite] = field(default_factory=list)
    tables: frozenset[str] = frozenset()


class Recordings:
    def __init__(self, runs: list[list[Recording]], rules: Rules, setting: Setting) -> None:
        """Each run starts from the seed."""
        self._rules, self._setting = rules, setting
        self._by_tool: dict[str, list[Recording]] = {}
        self._refusals: dict[str, list[ToolCall]] = defaultdict(list)
        self._answers: dict[str, list[ToolCall]] = defaultdict(list)
        self._served: Counter[int] = Counter()
        self._accepted: set[tuple[str, str]] = set()
        self.absent: set[tuple[str | None, str]] = set()
        self._runs: dict[int, _Run] = defaultdict(_Run)
        self._by_call: dict[str, dict[int, list[Recording]]] = {}
        for at, run in enumerate(runs):
            for recorded in run:
                self.append(recorded, at)

    def append(self, recorded: Recording, to_run: int = 0) -> None:
        call, run = recorded.call, self._runs[to_run]
        recording = replace(recorded, writes=len(run.writes), tables_written=run.tables)
        self._add(recording)
        by_run = self._by_call.setdefault(_spelling(call.name, call.arguments), {})
        by_run.setdefault(to_run, []).append(recording)
        if may_have_written(call, self._rules):
            run.writes.append(PossibleWrite.of(call, self._rules))
            run.tables |= {run.writes[-1].table or ""}

    def _add(self, recording: Recording) -> None:
        call, rule = recording.call, self._rules[recording.call.name]
        scope = scope_of(given(call.arguments), self._setting)
        self._by_tool.setdefault(call.name, []).append(recording)
        if is_refusal(call):
            self._refusals[call.name].append(call)
        elif call.answered:
            self._answers[call.name].append(call)
        if (rule.lists or rule.finds) and call.answered and not is_refusal(call):
            recording.found = [seen.key for seen in sightings(call, self._rules, scope)]
        elif rule.lists and says_not_found(call):
            recording.found = []
        with suppress(NotThere):
            for key in keys_of(rule, scope) if rule.key else ():
                if not is_refusal(call):
                    self._accepted.add((call.name, key))
                if rule.reads and found_nothing(call):
                    self.absent.add((rule.table, key))

    def of(self, tool: str) -> list[Recording]:
        return self._by_tool.get(tool, [])

    def take(self, call: ToolCall, writes: list[PossibleWrite]) -> Recording | None:
        """Return a recording of the same call after the same possible writes.

        Repeats of a call get its recordings in order, and then the last one again.
        """
        asked = _spelling(call.name, call.arguments)
        if asked not in self._by_call:
            return None
        may_change = self._may_change(call)
        before = [write.spelling for write in writes if may_change(write)]
        valid = []
        for run, recordings in self._by_call[asked].items():
            recorded = self._runs[run].writes
            matter = [at for at, write in enumerate(recorded) if may_change(write)]
            if [recorded[at].spelling for at in matter[: len(before)]] == before:
                valid += [r for r in recordings if bisect_left(matter, r.writes) == len(before)]
        if not valid:
            return None
        self._served[id(valid[0])] += 1
        return valid[min(self._served[id(valid[0])], len(valid)) - 1]

    def may_refuse(self, call: ToolCall, key: str) -> bool:
        """Whether the tool refused this record for a reason that may hold for this call too."""
        rule, never_accepted = self._rules[call.name], (call.name, key) not in self._accepted
        verdicts = [
            _has_same_fault(call, refusal, rule)
            for refusal in self._refusals[call.name]
            if {*key.split("/")} <= values_in(refusal.arguments)
        ]
        return True in verdicts or (never_accepted and None in verdicts)

    def created(self, call: ToolCall, writes: list[Write]) -> Record:
        """What the tool's create of the same rank showed. Later turns may name its id."""
        rank, rule = sum(write.tool == call.name for write in writes), self._rules[call.name]
        made = self._answers[call.name]
        return fields_shown(rule.reply, made[rank].result)[0] if rank < len(made) else {}

    def _may_change(self, call: ToolCall) -> Callable[[PossibleWrite], bool]:
        """Any write may change an answer, unless both rules show that the two are apart."""
        rule, arguments = self._rules[call.name], given(call.arguments)
        if not rule.table and is_handoff(call):
            return lambda write: False
        is_apart = rule.written_table and arguments and not rule.per_user
        if not is_apart or not self._rules.understands(call):
            return lambda write: True
        if rule.key and not rule.creates:
            arguments = given({name: arguments.get(name) for name in rule.key}) or arguments
        values, mine = values_in(arguments), PossibleWrite.of(call, self._rules)
        # These reach records that their arguments do not name.
        reached = mine.other_tables | ({rule.table} if rule.creates or not rule.key else set())
        return lambda write: (
            write.table is None
            or write.table in reached
            or rule.table in write.other_tables
            or not values.isdisjoint(write.values)
        )


def _spelling(tool: str, arguments: Json) -> str:
    """The same for calls that are the same as JSON, in which 1 equals 1.0."""
    whole = json.loads(dump_json(given(arguments)), parse_float=_whole_if_possible)
    return json.dumps([tool, whole], sort_keys=True)


def _whole_if_possible(number: str) -> float:
    return int(value) if (value := float(number)).is_integer() else value


def values_in(arguments: Json) -> set[str]:
    return {as_text(leaf) for leaf in leaves(arguments) if not isinstance(leaf, bool | None)}


def _has_same_fault(call: ToolCall, refusal: ToolCall, rule: Rule) -> bool | None:
    """None if the refusal's words point to no argument."""
    words, now = refusal.error or as_text(refusal.result), given(call.arguments)
    others = {name: v for name, v in given(refusal.arguments).items() if name not in rule.key}
    if quoted := {value for value in values_in(others) if len(value) > 2 and value in words}:
        return quoted <= values_in(now)
    is_mended = any(
        naming.mentions(words, n) and not same(v, now.get(n)) for n, v in others.items()
    )
    return False if is_mended else None
