"""The records simulator, which answers each call by a function, a recording or a rule.

A function in evals/tools.py comes first, then a recording of the same call, then the tool's rule.
Rehearsing a recorded conversation shows how close those answers come to the real ones.
"""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches
from typing import Any, Literal

from afterrun.errors import Unknown, describe
from afterrun.model.naming import is_handoff
from afterrun.model.outcome import (
    Estimated,
    KnownMapping,
    Outcome,
    Record,
    Tables,
    estimates_in,
    is_known,
    may_be_same,
    resolve_estimates,
)
from afterrun.model.tool_status import found_nothing, is_accepted, is_refusal
from afterrun.model.transcript import ToolCall
from afterrun.model.values import Json, as_text, decoded, leaves, same
from afterrun.project.user_code import UserThread, load_module
from afterrun.replay.simulators.protocol import (
    Answer,
    Call,
    CallContext,
    Source,
    as_json,
    as_tables,
)
from afterrun.replay.simulators.records import gaps
from afterrun.replay.simulators.records.answering import Response, RuleResponder
from afterrun.replay.simulators.records.expressions import Partial
from afterrun.replay.simulators.records.gaps import Gap, Mentions
from afterrun.replay.simulators.records.recordings import (
    PossibleWrite,
    Recording,
    Recordings,
    has_unknown_effect,
    may_have_written,
    observe,
    recover_seed,
    values_in,
    why_unknown,
)
from afterrun.replay.simulators.records.results import (
    VolatileMarker,
    given_arguments,
    is_volatile,
    mark_statuses,
)
from afterrun.replay.simulators.records.rules import NO_RULE, Rules, Writing
from afterrun.replay.simulators.records.state import Seed, State, edits_between
from afterrun.sdk import ToolError

Fidelity = Literal["exact", "estimated", "gap", "wrong"]
FIDELITIES: tuple[Fidelity, ...] = ("exact", "estimated", "gap", "wrong")
_MAX_ESTIMATED_SHARE = 0.25


class RecordsSimulator:
    """Simulates tools that read and write records by key.

    It claims no tool by name, because the environment gives it all that no other simulator claims.
    """

    tools: frozenset[str] = frozenset()

    def __init__(
        self,
        rules: Rules,
        code: "ToolCode",
        said: Json = None,
        runs: Sequence[list[Recording]] = (),
    ) -> None:
        """Take what the agent is told, and runs of recorded calls that started from the seed."""
        self._rules, self._code, self._said, self._runs = rules, code, said, runs

    def recover_seed(
        self, history: list[ToolCall], calls: list[ToolCall], context: CallContext
    ) -> Seed:
        return recover_seed(history, calls, self._rules, context)

    def start(self, seed: Seed | None, context: CallContext) -> None:
        seed, rules, said = seed or Seed(), self._rules, self._said or []
        runs = [[recording.call for recording in run] for run in self._runs]
        if runs:
            mark_statuses(runs, rules)
        self._state = State(seed, rules, context)
        self._recordings = Recordings(self._runs, rules, context)
        # An id that a real tool gave or took exists, even if this agent has not been told of it.
        shown = [
            [call.arguments, call.result]
            for run in runs
            for call in run
            if is_accepted(call) and not found_nothing(call) and call.result != []
        ]
        self._mentions = Mentions(said, context.caller, seed.tables, shown)
        self._volatile = VolatileMarker(context.now, said, seed.tables)
        self._writes: list[PossibleWrite] = []
        self._is_simulated = True
        """Whether it answered every call that may have written."""
        self._is_stale = False
        """Whether a call had an unknown effect, so that the state may not be the true one."""
        self._unreported_effect: str | None = None
        """Why that effect is unknown, if a recording answered the call and so no gap said it."""

    def call(self, call: Call) -> Answer:
        try:
            response, source, real = self._respond(call)
        except Gap as gap:
            return self._answer_with_gap(call, gap)
        answer = self._as_answer(call, response, source)
        if real:
            self._apply_recording(real, call.step)
            return answer
        rule = self._rules[call.name]
        self._state.mark(rule, response.marked)
        if response.edits:
            self._state.commit(
                call, call.step, response.edits, NO_RULE if source == "code" else rule
            )
            self._writes.append(PossibleWrite.of(call, self._rules))
            for edit in response.edits if response.in_doubt else ():
                self._state.doubted[edit.table].add(edit.key)
        elif response.refused and rule.written_table and self._is_uncertain(response):
            self._state.doubt(call, call.step, None)
            self._writes.append(PossibleWrite.of(call, self._rules))
        self._note_ids(response.result, response.refused)
        return answer

    def observe(self, call: Call) -> None:
        # A write that really happened proves that its record exists.
        self._is_simulated, self._state.adopts = False, True
        has_function = self._code.function(call.name) and isinstance(call.arguments, dict)
        if has_function and is_accepted(call):
            self._observe_by_function(call)
        else:
            observe(self._state, call, call.step)

    def notice(self, event: Call | str) -> None:
        if isinstance(event, str):
            self._mentions.add(event)
        elif not event.answered:
            self._mentions.is_incomplete = True
        else:
            if not self._rules.understands(event):  # it ran for real, and may have written
                self._state.lose_track(gaps.not_understood(event, self._rules))
                self._writes.append(PossibleWrite.of(event, self._rules))
                self._is_simulated, self._is_stale = False, True
            self._note_ids(event.result, is_refusal(event))

    def outcome(self) -> Outcome:
        if not self._is_simulated:
            return self._state.outcome
        return replace(self._state.outcome, _calls=tuple(write.key for write in self._writes))

    def close(self) -> None:
        self._code.thread.close()

    def rehearse(self, real: Call) -> Answer:
        """Answer a recorded call, and then go on from what the real tool answered."""
        call = Call(real.name, real.arguments, step=real.step)
        if self._code.function(call.name):
            return self.call(call)
        try:
            answer = self._as_answer(call, *self._respond(call)[:2])
        except Gap as gap:
            answer = Answer(error=gap.headline(real), source="gap")
        self._apply_recording(real, real.step)
        self._recordings.append(Recording(real))
        return answer

    def _respond(self, call: Call) -> tuple[Response, Source, ToolCall | None]:
        """Return the response, its source and the recorded call that gave it, or raise Gap."""
        by_rule = RuleResponder(call, self._state, self._recordings, self._mentions)
        if self._code.function(call.name):
            try:
                return self._code.respond(call, self._state, by_rule.is_absent), "code", None
            except _NoSuchKey as missing:
                asked = Writing.model_construct(updates=missing.table, key=[])
                return by_rule.not_found(asked, missing.key), "code", None
        recording = self._recordings.take(call, self._writes)
        if recording and recording.call.answered:
            real = recording.call
            is_final = recording.overrides_rule or self._is_stale
            if not is_final and (newer := self._response_if_seed_edited(real, by_rule)):
                return self._doubted_if_stale(call, newer), "state", None
            return Response(real.result, real.error, is_refusal(real)), "recorded", real
        if self._unreported_effect and self._uses_state(call):
            raise gaps.after_unknown(call, self._unreported_effect)
        response = by_rule.respond(really_accepted=recording is not None)
        if response.edits and not recording and self._repeats_unexplained_write(call):
            raise gaps.unrecorded(call, "it repeats a call whose effect is known only in part")
        return self._doubted_if_stale(call, response), "state", None

    def _response_if_seed_edited(self, real: ToolCall, by_rule: RuleResponder) -> Response | None:
        """Return the rule's response, if it shows that the seed was edited after the recording.

        A task keeps a result for the parts that the rule cannot work out, or because the data
        changed between two reads. Only in the first case does a difference mean an edit.
        """
        if not is_accepted(real) or not self._rules[real.name].table:
            return None
        try:
            response = by_rule.respond(really_accepted=True)
        except Gap:
            return None
        is_for_parts = response.edits or any(estimates_in(response.result))
        is_outdated = is_for_parts and not may_be_same(response.result, real.result)
        table = self._rules[real.name].table
        if any(rule.marks and rule.table == table for rule in self._rules.tools.values()):
            is_outdated = response.result != real.result  # marks count as no write
        return response if response.refused or is_outdated else None

    def _repeats_unexplained_write(self, call: Call) -> bool:
        """Return whether the call repeats a write that its rule follows only in part.

        The part that the rule misses is done by now, so the real tool may refuse the repeat.
        """
        write = PossibleWrite.of(call, self._rules)
        return bool(write.unexplained) and write in self._writes

    def _uses_state(self, call: Call) -> bool:
        """Return whether a call's answer depends on the state.

        A learned fixed answer counts too, since it may be a view of state that no rule models.
        """
        rule = self._rules[call.name]
        is_fixed = rule.touches and rule.learned and not given_arguments(call.arguments)
        return self._rules.understands(call) and bool(
            rule.table or rule.series or (is_fixed and not is_handoff(call))
        )

    def _doubted_if_stale(self, call: Call, response: Response) -> Response:
        return replace(response, in_doubt=True) if self._may_be_stale(call, response) else response

    def _may_be_stale(self, call: Call, response: Response) -> bool:
        """Return whether an effect that is not fully known may have changed this response."""
        if self._is_stale and self._uses_state(call):
            return True
        rule = self._state.rule_for(call)
        table = rule.table or ""
        if rule.series:  # no rule says which writes it counts
            return bool(self._writes)
        if self._state.doubted[table] and (rule.lists or rule.per_user):
            return True  # a record in doubt may have joined the list
        if rule.lists and self._writes and self._may_list_a_new_record(table):
            return True
        unexplained = {value for write in self._writes for value in write.unexplained}
        if unexplained and not rule.written_table and unexplained & values_in(call.arguments):
            return True
        if self._mentions.is_incomplete and rule.may_conflict:
            return True
        views = self._rules.other_views_of(table) if self._writes else ()
        doubted = self._state.doubted[table] | {
            key.split("/")[0] for name, key in self._state.effects if name in views
        }
        told = leaves([call.arguments, resolve_estimates(response.result)]) if doubted else ()
        texts = set(map(as_text, told))
        return any(key in texts or {*key.split("/")} <= texts for key in doubted)

    def _may_list_a_new_record(self, table: str) -> bool:
        """Return whether a record was made that fits both this table and another."""
        own = self._rules.table(table)
        alike = {
            name
            for name, other in self._rules.tables.items()
            if own.fields and other.learned and (other.key, other.fields) == (own.key, own.fields)
        }
        effects = self._state.effects.items()
        return len(alike) > 1 and any(n in alike and e.before is None for (n, _), e in effects)

    def _is_uncertain(self, refusal: Response) -> bool:
        """Return whether too little is known to be sure that the real tool would refuse too."""
        is_guess = refusal.in_doubt or isinstance(refusal.error, Estimated)
        return is_guess or (refusal.presumed and self._mentions.is_incomplete)

    def _as_answer(self, call: Call, response: Response, source: Source) -> Answer:
        """Replace each estimate in a response with its guess, and list their paths."""
        marked = response.result
        if source == "recorded":
            is_late = bool(self._writes) or self._rules.may_write(call)
            marked = self._volatile.marked(marked, call.arguments, is_late)
        result, error = resolve_estimates(marked), resolve_estimates(response.error)
        value = response.error if isinstance(response.error, Estimated) else marked
        estimated = [
            path
            for path, estimate in estimates_in(value)
            if not estimate.seen or is_volatile(estimate.guess)
        ]
        if response.in_doubt:
            estimated = ["", *_top_level_paths(result)]
        elif estimated == [""]:
            estimated = _top_level_paths(result) or estimated
        return Answer(result, error, source, estimated, response.refused)

    def _answer_with_gap(self, call: Call, gap: Gap) -> Answer:
        """Answer with a gap, and allow for whatever the real tool might have done."""
        has_function = self._code.function(call.name) is not None
        self._state.mark(self._rules[call.name], None)
        if has_function or not self._rules.understands(call):
            self._state.lose_track(gap.headline(call))
            self._is_stale |= not has_function
        elif self._rules[call.name].written_table:
            self._state.doubt(call, call.step, gap.headline(call))
        if has_function or self._rules.may_write(call):
            self._writes.append(PossibleWrite.of(call, self._rules))
        self._mentions.is_incomplete |= not self._rules[call.name].written_table
        return Answer(error=gap.message(call, self._recorded_like(call)), source="gap")

    def _recorded_like(self, call: Call) -> list[ToolCall]:
        """Return the recordings of a call's rule, or else all, among which may be its tool's."""
        own = self._recordings.of(call.name) or (one for run in self._runs for one in run)
        return [recording.call for recording in own]

    def _apply_recording(self, real: ToolCall, step: int) -> None:
        observe(self._state, real, step)
        if may_have_written(real, self._rules):
            self._writes.append(PossibleWrite.of(real, self._rules))
        if has_unknown_effect(real, self._rules):
            self._is_stale = True
            self._unreported_effect = self._unreported_effect or why_unknown(real, self._rules)
        self._note_ids(real.result, is_refusal(real))

    def _observe_by_function(self, call: Call) -> None:
        state = self._state
        try:
            response = self._code.respond(call, state, lambda table, key: False)
        except (Gap, _NoSuchKey) as problem:
            return state.lose_track(f"the effect of {call.name} is not known, as {problem}")
        if response.refused:
            return state.lose_track(f"evals/tools.py refuses a call that {call.name} accepted")
        return state.commit(call, call.step, response.edits) if response.edits else None

    def _note_ids(self, result: Json, refused: bool) -> None:
        if not refused:  # a refusal repeats the id that it refuses
            self._mentions.add(result)


def _top_level_paths(result: Json) -> list[str]:
    if isinstance(result, list):
        return list(map(str, range(len(result))))
    return list(result) if isinstance(result, dict) else []


class ToolCode:
    """A project's evals/tools.py, whose functions replace the rules of the tools that they name.

    Each instance runs the file afresh, so no trial sees another's globals.
    """

    def __init__(self, rules: Rules) -> None:
        self.names = vars(load_module(*rules.code)) if rules.code else {}
        self.root = str(rules.code[0].parent.parent) if rules.code else ""
        self.backend: Callable[..., Any] | None = self.names.get("Backend")
        self.thread = UserThread(self.root)

    def function(self, tool: str) -> Callable[..., Any] | None:
        """Return the function that replaces a tool's rule. Its first parameter is `state`."""
        found = self.names.get(re.sub(r"\W", "_", tool)) if self.names else None
        if tool.startswith("_") or not inspect.isfunction(found):
            return None
        return found if list(inspect.signature(found).parameters)[:1] == ["state"] else None

    def mistakes(self, tools: set[str]) -> Iterator[str]:
        """Yield a warning for each function that looks meant for a tool and replaces none."""
        identifiers = {re.sub(r"\W", "_", tool) for tool in tools}
        for name, found in self.names.items():
            is_simulator = isinstance(found, type) and {"tools", "call"} <= vars(found).keys()
            if is_simulator and "SIMULATORS" not in self.names:
                yield f'{name} in evals/tools.py is not used. Add SIMULATORS = {{"NAME": {name}}}.'
            if self.backend or not inspect.isfunction(found) or found.__globals__ is not self.names:
                continue
            if name in identifiers and not self.function(name):
                yield f"{name} in evals/tools.py is not used. Name its first parameter `state`."
            elif name not in identifiers and self.function(name):
                for tool in get_close_matches(name, identifiers, n=1, cutoff=0.9):
                    yield f"{name} in evals/tools.py is named like no tool. Did you mean {tool}?"

    def respond(self, call: ToolCall, state: State, absent: Callable[[str, str], bool]) -> Response:
        """Run a tool's function on a copy of the state, and return its response with the edits.

        `absent` tells whether a key is known not to exist. Raises Gap, or _NoSuchKey if the
        function took such a record for granted.
        """
        function = self.function(call.name)
        assert function
        tables = _Tables(state.tables, absent)
        offered = {"context": dict(state.context.caller), "now": state.context.now}
        taken = inspect.signature(function).parameters
        extras = {name: value for name, value in offered.items() if name in taken}
        try:
            arguments = extras | resolve_estimates(call.arguments)
            result = self.thread.run(lambda: function(tables, **arguments))
            result, after = as_json(result), as_tables(tables, "`state` must stay")
        except ToolError as refusal:
            return Response(error=str(refusal), refused=True)
        except _NoSuchKey:
            raise
        except Unknown as missing:
            raise Gap(f"{missing}: add it to the task's seed") from None
        except (Exception, SystemExit) as error:
            raise Gap(f"evals/tools.py raised {describe(error, self.root)}") from None
        before = {name: as_json(tables.as_given(name)) for name in [*state.tables, *after]}
        after = {name: after.get(name, {}) for name in before}
        return Response(result, edits=edits_between(before, after, state.tables, call.arguments))


class _NoSuchKey(KeyError):
    """A function asked for a record that is known not to exist."""

    def __init__(self, table: str, key: str) -> None:
        super().__init__(key)
        self.table, self.key = table, key


class _Tables(dict[str, "_Rows"]):
    """A copy of the state, in which any table may be asked for."""

    def __init__(self, tables: Tables, absent: Callable[[str, str], bool]) -> None:
        self._tables, self._absent = tables, absent
        super().__init__({name: _Rows(name, self.as_given(name), absent) for name in tables})

    def __missing__(self, name: str) -> "_Rows":
        self[name] = _Rows(name, {}, self._absent)
        return self[name]

    def as_given(self, name: str) -> dict[str, Record]:
        return {
            key: _guarded_copy(f"{name}.{key}", r) for key, r in self._tables.get(name, {}).items()
        }


class _Rows(dict[str, Record]):
    """One table's records. A key that may exist but was never seen raises Unknown."""

    def __init__(self, name: str, rows: Mapping[str, Record], absent: Callable[[str, str], bool]):
        super().__init__(rows)
        self._name, self._absent = name, absent

    def __missing__(self, key: object) -> Record:
        if not isinstance(key, str):
            return self[str(key)]
        if self._absent(self._name, key):
            raise _NoSuchKey(self._name, key)
        raise Unknown(f"{self._name}.{key} was mentioned but never seen")

    def __contains__(self, key: object) -> bool:
        return self.get(key) is not None

    def get(self, key: Any, default: Any = None, /) -> Any:
        try:
            return self[key]
        except _NoSuchKey:
            return default


def _guarded_copy(path: str, record: Record) -> Record:
    """Return a copy of a record, in which reading a field that is not known raises Unknown."""
    if isinstance(record, Partial) or not is_known(record):
        values = {name: resolve_estimates(v) if is_known(v) else v for name, v in record.items()}
        return KnownMapping(values, path, whole=not isinstance(record, Partial))
    return dict(resolve_estimates(record))


def rehearse_rules(
    calls: list[ToolCall], seed: Seed, rules: Rules, context: CallContext, said: Json
) -> Iterator[tuple[ToolCall, Answer]]:
    """Yield each recorded call with the answer that the rules give, without evals/tools.py."""
    simulator = RecordsSimulator(rules, ToolCode(Rules()), said)
    simulator.start(seed, context)
    return rehearse_each(calls, rules, simulator.rehearse)


def rehearse_each(
    calls: list[ToolCall], rules: Rules, rehearse: Callable[[Call], Answer]
) -> Iterator[tuple[ToolCall, Answer]]:
    """Yield each call that has arguments and a result, with the answer that `rehearse` gives.

    A poll is left out, since a trial gets the answers to polls in their recorded order.
    """
    last = None
    usable = (call for call in calls if call.answered and isinstance(call.arguments, dict))
    for step, call in enumerate(usable):
        answer = rehearse(Call.of(call, step))
        if not (last and _is_poll(last, call, rules)):
            yield call, answer
        last = call


def _is_poll(last: ToolCall, call: ToolCall, rules: Rules) -> bool:
    is_repeat = last.name == call.name and same(last.arguments, call.arguments)
    return is_repeat and not rules.may_write(call) and not same(last.result, call.result)


def fidelity(answer: Answer, real: ToolCall) -> Fidelity:
    """Return how an answer compares with the real one.

    It is wrong if it differs outside its estimated fields. With too many estimated fields, it
    counts as a gap.
    """
    if answer.source == "gap":
        return "gap"
    if differences(answer, real):
        return "wrong"
    if not answer.estimated:
        return "exact"
    fields = list(_leaf_paths(_reply(answer.result, answer.error), ""))
    guessed = sum(_is_within(path, answer.estimated) for path in fields)
    return "gap" if guessed > _MAX_ESTIMATED_SHARE * len(fields) else "estimated"


def differences(answer: Answer, real: ToolCall) -> list[tuple[str, Json, Json]]:
    """Return each differing path outside the estimates, with our value and the real one."""
    ours, theirs = _reply(answer.result, answer.error), _reply(real.result, real.error)
    if _is_wholly_estimated(answer) and type(ours) is type(theirs):
        return []
    return [one for one in _differing(ours, theirs, "") if not _is_within(one[0], answer.estimated)]


def is_equal(answer: Answer, real: ToolCall) -> bool:
    """Return whether an answer equals the real one, estimates included."""
    return same(_reply(answer.result, answer.error), _reply(real.result, real.error))


def _is_wholly_estimated(answer: Answer) -> bool:
    return isinstance(answer.result, list) and 0 < len(answer.result) == len(
        [p for p in answer.estimated if "." not in p]
    )


def _reply(result: Json, error: str | None) -> Json:
    # A trace keeps a text that is JSON, such as a file's, as the value that it spells.
    return decoded(result) if error is None else error


def _is_within(path: str, estimated: list[str]) -> bool:
    return any(not one or path == one or path.startswith(f"{one}.") for one in estimated)


def _differing(ours: Json, theirs: Json, path: str) -> Iterator[tuple[str, Json, Json]]:
    if isinstance(ours, list) and isinstance(theirs, list) and len(ours) == len(theirs):
        ours, theirs = dict(enumerate(ours)), dict(enumerate(theirs))
    if not isinstance(ours, dict) or not isinstance(theirs, dict):
        yield from () if same(ours, theirs) else [(path, ours, theirs)]
        return
    for key in ours | theirs:
        inner = f"{path}.{key}" if path else str(key)
        if key in ours and key in theirs:
            yield from _differing(ours[key], theirs[key], inner)
        else:
            yield inner, ours.get(key, "(absent)"), theirs.get(key, "(absent)")


def _leaf_paths(value: Json, path: str) -> Iterator[str]:
    if not value or not isinstance(value, dict | list):
        yield path
        return
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield from _leaf_paths(item, f"{path}.{key}" if path else str(key))
