"""What the records simulator makes of calls that really happened.

It applies them to a state, believing their results over the rules. It recovers the seed from what
they showed. And it serves their results again, for the same call after the same possible writes.
"""

import json
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from afterrun.model import naming
from afterrun.model.naming import holds_a_program, is_handoff
from afterrun.model.outcome import (
    Record,
    RecordId,
    Write,
    known_part,
    may_be_same,
    resolve_estimates,
)
from afterrun.model.tool_status import (
    found_nothing,
    is_accepted,
    is_refusal,
    may_have_acted,
    says_not_found,
)
from afterrun.model.transcript import ToolCall
from afterrun.model.values import Json, as_text, dump_json, leaves, quoted, same
from afterrun.replay.simulators.protocol import CallContext
from afterrun.replay.simulators.records.expressions import RECORD, MissingValue, Partial
from afterrun.replay.simulators.records.gaps import argument_mismatch, bare_key, not_understood
from afterrun.replay.simulators.records.results import (
    ObservedRecord,
    fields_shown,
    given_arguments,
    keys_of,
    observed_records,
    scope_of,
)
from afterrun.replay.simulators.records.rules import EVERY_FIELD, Rule, Rules
from afterrun.replay.simulators.records.state import (
    Edit,
    NoSuchRecord,
    Seed,
    State,
    corrected_by_reply,
)
from afterrun.replay.simulators.records.translation import UNTRANSLATED, real_of


def observe(state: State, call: ToolCall, step: int) -> list[Edit]:
    """Apply a call that really happened to the state, and return the edits that it made."""
    rule = state.rules[call.name]
    if has_unknown_effect(call, state.rules):
        state.lose_track(why_unknown(call, state.rules))
        return []
    if not rule.written_table or not is_accepted(call):
        _observe_read(state, call, step)
        return []
    state.note_named(call, step)
    if problem := argument_mismatch(rule, call.arguments):
        state.lose_track(f"the effect of {call.name} is not known, as {problem.cause}")
    try:
        edits = state.plan(call)
    except (NoSuchRecord, MissingValue):
        state.lose_track(f"the record that {call.name} wrote to was never seen")
        return []
    if _reply_contradicts_rule(rule, call):
        state.lose_track(
            f"{call.name} did not reply as its rule says, so it may have done something else"
        )
    made = corrected_by_reply(edits, rule, call.result, state.rules.table(rule.table))
    state.commit(call, step, made, rule)
    return made


def has_unknown_effect(call: ToolCall, rules: Rules) -> bool:
    """Return whether a call that really happened may have written, and no rule says what."""
    if rules.translations and rules.translator.applies_to(call):
        return any(has_unknown_effect(part, rules) for part in rules.plain([call]))
    if not rules.may_write(call):
        return False
    if call.answered and not may_have_acted(call) and not call.name.endswith(UNTRANSLATED):
        return holds_a_program(call.arguments)  # a program that fails may have run in part
    return not (rules.understands(call) and is_accepted(call))


def may_have_written(call: ToolCall, rules: Rules) -> bool:
    """Return whether a call that really happened may have changed any state."""
    return any(
        has_unknown_effect(part, rules) or (rules.may_write(part) and is_accepted(part))
        for part in rules.plain([call])
    )


def why_unknown(call: ToolCall, rules: Rules) -> str:
    """Return why the effect of a call is unknown, for a call where `has_unknown_effect` holds."""
    if not call.answered:
        return f"the trace does not show what came of {real_of(call).name}"
    if not rules.understands(call):
        return not_understood(call, rules)
    call = real_of(call)
    reply = quoted(call.error or call.result, 120)
    return f"{call.name} gave {reply}, which does not tell whether it wrote"


def _observe_read(state: State, call: ToolCall, step: int) -> None:
    """Add what a call showed to the state, and lose track if that contradicts a rule."""
    for observed in observed_records(call, state.rules, state.scope(call)):
        effect = state.effects.get((observed.table, observed.key))
        # A create's rule may rest on names alone, so a read may correct its fields.
        for touch in effect.touches if effect and effect.before is not None else ():
            if effect and effect.after is None:
                state.lose_track(f"a later read shows that {touch.write.tool} deleted nothing")
                break
            for name in touch.fields & observed.fields.keys():
                if effect and not may_be_same((effect.after or {})[name], observed.fields[name]):
                    state.lose_track(
                        f"a later read shows that {touch.write.tool} did not set {name} as its "
                        "rule says"
                    )
        if suspect := state.unexplained_change(call, step, observed):
            state.lose_track(
                f"a later read shows that {observed.table}.{observed.key} changed after "
                f"{suspect}, whose rule does not say so"
            )
        state.see(observed)
        state.mark(state.rules[call.name], [observed.key])
    state.note_named(call, step)


def _reply_contradicts_rule(rule: Rule, call: ToolCall) -> bool:
    expected, result = rule.returns, call.result
    if not isinstance(expected, dict):
        return expected == RECORD and not isinstance(result, dict)
    if not isinstance(result, dict) or (expected and expected.keys().isdisjoint(result)):
        return True
    return any(
        name in result and not same(result[name], value)
        for argument, value in given_arguments(call.arguments).items()
        for name, template in expected.items()
        if template == f"$args.{argument}" and template in rule.sets.values()
    )


def recover_seed(
    history: list[ToolCall], calls: list[ToolCall], rules: Rules, context: CallContext
) -> Seed:
    """Return the records as they were after `history` and before `calls`, as those show them."""
    state, calls = _state_after(history, rules, context), rules.plain(calls)
    start = State(_as_seed(state), rules, context)
    # The first sight of a field in these calls wins over earlier turns, as data changes between
    # turns. A field is settled once it has been seen or written.
    settled: dict[RecordId, set[str]] = defaultdict(set)
    for step, call in enumerate(calls):
        if has_unknown_effect(call, rules):
            break  # what is seen from here on may be this call's doing
        is_write = rules[call.name].written_table
        seen = [] if is_write else list(observed_records(call, rules, state.scope(call)))
        for at, edit in enumerate(observe(state, call, step)):
            found = (edit.table, edit.key)
            settled[found] |= {EVERY_FIELD} if edit.created else edit.fields
            if not edit.created and EVERY_FIELD not in settled[found] - edit.fields:
                key_fields = state.effects[found].before or {}
                unwritten = {k: v for k, v in (edit.after or {}).items() if k not in edit.fields}
                if start.get(*found) is None:
                    start.see(
                        ObservedRecord(*found, resolve_estimates(key_fields | unwritten), False)
                    )
            if at == 0 and edit.after is not None:
                seen.append(
                    ObservedRecord(*found, *fields_shown(rules[call.name].reply, call.result))
                )
            if edit.created:  # a reply may spell its id as #41, and a read as 41
                settled[edit.table, bare_key(edit.key)].add(EVERY_FIELD)
            if edit.after is None:
                settled[found].add(EVERY_FIELD)
        for observed in seen:
            done = settled[observed.table, observed.key]
            if EVERY_FIELD not in done:
                new = {name: v for name, v in observed.fields.items() if name not in done}
                known = start.get(observed.table, observed.key) or {}
                whole = observed.whole and done <= known.keys()
                start.see(ObservedRecord(observed.table, observed.key, new, whole))
                done.update(new)
    return _as_seed(start)


def final_records(
    calls: list[ToolCall], rules: Rules, context: CallContext
) -> tuple[Seed, set[RecordId]]:
    """Return the records as the calls left them, and the ids of those that they deleted."""
    state = _state_after(calls, rules, context)
    return _as_seed(state), {found for found, e in state.effects.items() if e.after is None}


def _state_after(calls: list[ToolCall], rules: Rules, context: CallContext) -> State:
    state = State(Seed(), rules, context, adopts=True)
    for step, call in enumerate(rules.plain(calls)):
        if has_unknown_effect(call, rules):  # all that was seen before it may be out of date
            state = State(Seed(), rules, context, adopts=True)
        else:
            observe(state, call, step)
    return state


def _as_seed(state: State) -> Seed:
    seed = Seed()
    for table, rows in state.tables.items():
        for key, record in rows.items():
            known = known_part(record)
            seed.tables.setdefault(table, {})[key] = known
            if isinstance(record, Partial) or len(known) < len(record):
                seed.partial.add((table, key))
    return seed


@dataclass
class Recording:
    """A real call that a task holds.

    If the call is not `answered`, the tool accepted it and its rule gives the same result.
    """

    call: ToolCall
    found: list[str] | None = None
    """The keys of the records that the call found or listed."""
    overrides_rule: bool = False
    writes: int = 0
    """How many calls that may have written came before it in its run."""
    tables_written: frozenset[str] = frozenset()


class PossibleWrite(NamedTuple):
    """A call that may have written, with what is needed to tell which answers it can change."""

    key: str
    table: str | None
    """The table that it writes, or None if its effect is unknown."""
    other_tables: frozenset[str]
    values: set[str]
    unexplained: set[str]
    """The ids and texts in its arguments whose part in the write its rule does not model."""

    @classmethod
    def of(cls, call: ToolCall, rules: Rules) -> "PossibleWrite":
        rule = rules[call.name]
        return cls(
            call_key(call.name, call.arguments),
            rule.table if rules.understands(call) else None,
            frozenset(other.written_table or "" for other in rule.also),
            values_in(call.arguments),
            {
                as_text(leaf)
                for name, value in given_arguments(call.arguments).items()
                for leaf in (leaves(value) if name in rule.unexplained else ())
                if isinstance(leaf, str) or naming.is_id_name(name)
            },
        )


@dataclass
class _Run:
    writes: list[PossibleWrite] = field(default_factory=list)
    tables: frozenset[str] = frozenset()


class Recordings:
    """The real tools' answers, each with the possible writes that had come before it."""

    def __init__(self, runs: Sequence[list[Recording]], rules: Rules, context: CallContext) -> None:
        """Index runs of recorded calls. Each run started from the seed."""
        self._rules, self._context = rules, context
        self._by_tool: dict[str, list[Recording]] = {}
        self._refusals: dict[str, list[ToolCall]] = defaultdict(list)
        self._answers: dict[str, list[ToolCall]] = defaultdict(list)
        self._served: Counter[int] = Counter()
        self._accepted: set[tuple[str, str]] = set()
        self.absent: set[tuple[str | None, str]] = set()
        """The records that a real tool said do not exist."""
        self._runs: dict[int, _Run] = defaultdict(_Run)
        self._by_call: dict[str, dict[int, list[Recording]]] = {}
        for at, run in enumerate(runs):
            for recorded in run:
                self.append(recorded, at)

    def append(self, recorded: Recording, to_run: int = 0) -> None:
        call, run = recorded.call, self._runs[to_run]
        recording = replace(recorded, writes=len(run.writes), tables_written=run.tables)
        self._add(recording)
        by_run = self._by_call.setdefault(call_key(call.name, call.arguments), {})
        by_run.setdefault(to_run, []).append(recording)
        if may_have_written(call, self._rules):
            run.writes.append(PossibleWrite.of(call, self._rules))
            run.tables |= {run.writes[-1].table or ""}

    def _add(self, recording: Recording) -> None:
        call, rule = recording.call, self._rules[recording.call.name]
        scope = scope_of(given_arguments(call.arguments), self._context)
        self._by_tool.setdefault(call.name, []).append(recording)
        if is_refusal(call):
            self._refusals[call.name].append(call)
        elif call.answered:
            self._answers[call.name].append(call)
        if (rule.lists or rule.finds) and call.answered and not is_refusal(call):
            recording.found = [seen.key for seen in observed_records(call, self._rules, scope)]
        elif rule.lists and says_not_found(call):
            recording.found = []
        with suppress(MissingValue):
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
        if not (valid := self.valid(call, writes)):
            return None
        self._served[id(valid[0])] += 1
        return valid[min(self._served[id(valid[0])], len(valid)) - 1]

    def valid(self, call: ToolCall, writes: list[PossibleWrite]) -> list[Recording]:
        """Return all recordings of the same call after the same possible writes."""
        asked = call_key(call.name, call.arguments)
        if asked not in self._by_call:
            return []
        may_change = self._may_change(call)
        before = [write.key for write in writes if may_change(write)]
        valid = []
        for run, recordings in self._by_call[asked].items():
            recorded = self._runs[run].writes
            matter = [at for at, write in enumerate(recorded) if may_change(write)]
            if [recorded[at].key for at in matter[: len(before)]] == before:
                valid += [r for r in recordings if bisect_left(matter, r.writes) == len(before)]
        return valid

    def may_refuse(self, call: ToolCall, key: str) -> bool:
        """Return whether the tool refused this record for a reason that may hold for this call."""
        rule, never_accepted = self._rules[call.name], (call.name, key) not in self._accepted
        verdicts = [
            _has_same_fault(call, refusal, rule)
            for refusal in self._refusals[call.name]
            if {*key.split("/")} <= values_in(refusal.arguments)
        ]
        return True in verdicts or (never_accepted and None in verdicts)

    def created(self, call: ToolCall, writes: list[Write]) -> Record:
        """Return the fields that the tool's nth recorded create showed, for its nth call here.

        The user's later turns may name the id that the real tool gave.
        """
        rank, rule = sum(write.tool == call.name for write in writes), self._rules[call.name]
        made = self._answers[call.name]
        return fields_shown(rule.reply, made[rank].result)[0] if rank < len(made) else {}

    def _may_change(self, call: ToolCall) -> Callable[[PossibleWrite], bool]:
        """Return a test of whether a write may change this call's answer.

        Any write may, unless both rules show that the two calls concern different records.
        """
        rule, arguments = self._rules[call.name], given_arguments(call.arguments)
        if not rule.table and is_handoff(call):
            return lambda write: False
        is_apart = rule.written_table and arguments and not rule.per_user
        if not is_apart or not self._rules.understands(call):
            return lambda write: True
        if rule.key and not rule.creates:
            arguments = (
                given_arguments({name: arguments.get(name) for name in rule.key}) or arguments
            )
        values, mine = values_in(arguments), PossibleWrite.of(call, self._rules)
        # These reach records that their arguments do not name.
        reached = mine.other_tables | ({rule.table} if rule.creates or not rule.key else set())
        return lambda write: (
            write.table is None
            or write.table in reached
            or rule.table in write.other_tables
            or not values.isdisjoint(write.values)
        )


def call_key(tool: str, arguments: Json) -> str:
    """Return a text that is the same for calls that are equal as JSON, in which 1 equals 1.0."""
    whole = json.loads(dump_json(given_arguments(arguments)), parse_float=_whole_if_possible)
    return json.dumps([tool, whole], sort_keys=True)


def _whole_if_possible(number: str) -> float:
    return int(value) if (value := float(number)).is_integer() else value


def values_in(arguments: Json) -> set[str]:
    """Return the texts and numbers in a call's arguments, all as text."""
    return {as_text(leaf) for leaf in leaves(arguments) if not isinstance(leaf, bool | None)}


def _has_same_fault(call: ToolCall, refusal: ToolCall, rule: Rule) -> bool | None:
    """Return whether a call repeats what a refusal objected to, or None if its words do not say."""
    words, now = refusal.error or as_text(refusal.result), given_arguments(call.arguments)
    others = {
        name: v for name, v in given_arguments(refusal.arguments).items() if name not in rule.key
    }
    if quoted := {value for value in values_in(others) if len(value) > 2 and value in words}:
        return quoted <= values_in(now)
    is_mended = any(
        naming.mentions(words, n) and not same(v, now.get(n)) for n, v in others.items()
    )
    return False if is_mended else None
