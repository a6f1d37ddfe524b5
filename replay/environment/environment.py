"""Answers an agent's tool calls from state, so that a changed agent can still be run."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import replace

from afterrun.model.naming import is_handoff
from afterrun.model.outcome import Estimated, Outcome, estimates_in, may_be_same, resolve_estimates
from afterrun.model.tool_status import found_nothing, is_accepted, is_refusal
from afterrun.model.transcript import ToolCall
from afterrun.model.values import Json, as_text, leaves
from afterrun.replay.simulators.custom import Backend, NoSuchKey, ToolCode
from afterrun.replay.simulators.protocol import Answer, CallContext, Source
from afterrun.replay.simulators.records import gaps
from afterrun.replay.simulators.records.answering import Response, RuleResponder
from afterrun.replay.simulators.records.gaps import Gap, Mentions
from afterrun.replay.simulators.records.recordings import (
    PossibleWrite,
    Recording,
    Recordings,
    has_unknown_effect,
    may_have_written,
    observe,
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
from afterrun.replay.simulators.records.state import Seed, State


class Environment:
    def __init__(
        self,
        seed: Seed,
        rules: Rules,
        setting: CallContext,
        said: Json,
        runs: list[list[Recording]],
    ) -> None:
        """`said` is what the agent is told: the user's turns and the history."""
        self._rules = rules
        mark_statuses([[recording.call for recording in run] for run in runs], rules)
        self._code = ToolCode(rules)
        self._backend = Backend(self._code, seed.tables) if self._code.backend else None
        if self._backend:
            seed = Seed(self._backend.tables)
        self._state = State(seed, rules, setting)
        self._recordings = Recordings(runs, rules, setting)
        # An id that a real tool gave or took exists, even if this agent has not been told of it.
        shown = [
            [call.arguments, call.result]
            for call in (recording.call for run in runs for recording in run)
            if is_accepted(call) and not found_nothing(call) and call.result != []
        ]
        self._mentions = Mentions(said, setting.caller, seed.tables, shown)
        self._clock = VolatileMarker(setting.now, said, seed.tables)
        self._steps = 0
        self._writes: list[PossibleWrite] = []
        self._is_simulated = True
        """No tool with an unknown effect has run for real."""
        self._is_stale = False
        """A call with an unknown effect came, so the state may no longer be the true one."""
        self._unnoticed: str | None = None
        """Why, if a recording answered that call, so that no gap has told of it yet."""

    @property
    def outcome(self) -> Outcome:
        calls = tuple(write.spelling for write in self._writes) if self._is_simulated else None
        return replace(self._state.outcome, _calls=calls)

    def call(self, name: str, arguments: Mapping[str, Json] | None = None) -> Answer:
        call = ToolCall(name, deepcopy(dict(arguments or {})))
        try:
            response, source, real = self._respond(call)
        except Gap as gap:
            return self._leave_open(call, gap)
        answer = self._as_answer(call, response, source)
        if real:
            self._observe(real)
            return answer
        if response.edits:
            rule = NO_RULE if source == "code" else self._rules[name]
            self._state.commit(call, self._steps, response.edits, rule)
            self._writes.append(PossibleWrite.of(call, self._rules))
            for edit in response.edits if response.in_doubt else ():
                self._state.doubted[edit.table].add(edit.key)
        elif response.refused and self._rules[name].written_table and self._is_blind(response):
            self._state.doubt(call, self._steps, None)
            self._writes.append(PossibleWrite.of(call, self._rules))
        self._finish(response)
        return answer

    def close(self) -> None:
        """Needed only with a backend of the user's."""
        if self._backend:
            self._backend.close()

    def _rehearse(self, real: ToolCall) -> Answer:
        """Answer a recorded call, and then go on from what the real tool answered."""
        if self._has_code(real.name):
            return self.call(real.name, real.arguments)
        call = ToolCall(real.name, real.arguments)
        try:
            answer = self._as_answer(call, *self._respond(call)[:2])
        except Gap as gap:
            answer = Answer(error=gap.headline(real), source="gap")
        self._observe(real)
        self._recordings.append(Recording(real))
        return answer

    def _note(self, call: ToolCall) -> None:
        """Record a real tool's result, so that its ids count as known. Nobody saw what it did."""
        if not self._rules.understands(call):
            self._state.lose_track(gaps.no_rule(call.name, self._rules[call.name]))
            self._writes.append(PossibleWrite.of(call, self._rules))
            self._is_simulated, self._is_stale = False, True
        self._finish(Response(call.result, refused=is_refusal(call)))

    def _observe(self, real: ToolCall) -> None:
        observe(self._state, real, self._steps)
        if may_have_written(real, self._rules):
            self._writes.append(PossibleWrite.of(real, self._rules))
        if has_unknown_effect(real, self._rules):
            self._is_stale = True
            self._unnoticed = self._unnoticed or why_unknown(real, self._rules)
        self._finish(Response(real.result, refused=is_refusal(real)))

    def _leave_open(self, call: ToolCall, gap: Gap) -> Answer:
        """Answer with a gap, and allow for whatever the real tool might have done."""
        if self._has_code(call.name) or not self._rules.understands(call):
            self._state.lose_track(gap.headline(call))
            self._is_stale |= not self._has_code(call.name)
        elif self._rules[call.name].written_table:
            self._state.doubt(call, self._steps, gap.headline(call))
        if self._has_code(call.name) or self._rules.may_write(call):
            self._writes.append(PossibleWrite.of(call, self._rules))
        self._mentions.has_holes |= not self._rules[call.name].written_table
        self._steps += 1
        recorded = [recording.call for recording in self._recordings.of(call.name)]
        return Answer(error=gap.message(call, recorded), source="gap")

    def _hear(self, said: str) -> None:
        """Of a user's message that the task does not hold."""
        self._mentions.add(said)

    def _finish(self, response: Response) -> None:
        self._steps += 1
        if not response.refused:  # a refusal repeats the id that it refuses
            self._mentions.add(response.result)

    def _is_blind(self, refusal: Response) -> bool:
        """Whether too little is known to be sure that the real tool would refuse the call too."""
        is_guess = refusal.in_doubt or isinstance(refusal.error, Estimated)
        return is_guess or (refusal.presumed and self._mentions.has_holes)

    def _uses_state(self, call: ToolCall) -> bool:
        """A fixed answer that was learned may be a view of state that no rule models."""
        rule = self._rules[call.name]
        is_fixed = rule.touches and rule.learned and not given_arguments(call.arguments)
        return self._rules.understands(call) and bool(
            rule.table or (is_fixed and not is_handoff(call))
        )

    def _may_be_stale(self, call: ToolCall, response: Response) -> bool:
        if self._is_stale and self._uses_state(call):
            return True
        rule = self._state.rule_for(call)
        table = rule.table or ""
        if self._state.doubted[table] and (rule.lists or rule.per_user):
            return True  # a record in doubt may have joined the list
        unexplained = {value for write in self._writes for value in write.unexplained}
        if unexplained and not rule.written_table and unexplained & values_in(call.arguments):
            return True
        if self._mentions.has_holes and rule.minds_other_records:
            return True
        twins = self._rules.twins_of(table) if self._writes else ()
        doubted = self._state.doubted[table] | {
            key.split("/")[0] for name, key in self._state.effects if name in twins
        }
        told = leaves([call.arguments, resolve_estimates(response.result)]) if doubted else ()
        return any(as_text(value) in doubted for value in told)

    def _has_code(self, tool: str) -> bool:
        return bool(self._backend or self._code.function(tool))

    def _respond(self, call: ToolCall) -> tuple[Response, Source, ToolCall | None]:
        """Return the response, with the real call if it is a recording. Raises Gap."""
        by_rule = RuleResponder(call, self._state, self._recordings, self._mentions)
        if self._backend:
            return self._backend.respond(call, self._state), "code", None
        if self._code.function(call.name):
            try:
                return self._code.respond(call, self._state, by_rule.is_absent), "code", None
            except NoSuchKey as missing:
                asked = Writing.model_construct(updates=missing.table, key=[])
                return by_rule.not_found(asked, missing.key), "code", None
        recording = self._recordings.take(call, self._writes)
        if recording and recording.call.answered:
            real = recording.call
            is_final = recording.overrides_rule or self._is_stale
            if not is_final and (newer := self._outdating(real, by_rule)):
                return self._hedged(call, newer), "state", None
            return Response(real.result, real.error, is_refusal(real)), "recorded", real
        if self._unnoticed and self._uses_state(call):
            raise gaps.after_unknown(call, self._unnoticed)
        response = by_rule.respond(really_accepted=recording is not None)
        if response.edits and not recording and self._repeats_the_unexplained(call):
            raise gaps.unrecorded(call, "it repeats a call whose effect is known only in part")
        return self._hedged(call, response), "state", None

    def _repeats_the_unexplained(self, call: ToolCall) -> bool:
        """Return whether the part that no rule follows may now stop the call, as it is done."""
        write = PossibleWrite.of(call, self._rules)
        return bool(write.unexplained) and write in self._writes

    def _hedged(self, call: ToolCall, response: Response) -> Response:
        return replace(response, in_doubt=True) if self._may_be_stale(call, response) else response

    def _outdating(self, real: ToolCall, by_rule: RuleResponder) -> Response | None:
        """Return the rule's response, if it shows that the seed was edited after the recording.

        A task keeps a result for the parts that the rule cannot work out, or because the world
        moved between two reads. Only in the first case does a clash mean an edit.
        """
        if not is_accepted(real) or not self._rules[real.name].table:
            return None
        try:
            response = by_rule.respond(really_accepted=True)
        except Gap:
            return None
        is_for_parts = response.edits or any(estimates_in(response.result))
        is_outdated = is_for_parts and not may_be_same(response.result, real.result)
        return response if response.refused or is_outdated else None

    def _as_answer(self, call: ToolCall, response: Response, source: Source) -> Answer:
        if source == "recorded":
            is_late = bool(self._writes) or self._rules.may_write(call)
            result = self._clock.marked(response.result, call.arguments, is_late)
            response = replace(response, result=result)
        result = resolve_estimates(response.result)
        value = response.error if isinstance(response.error, Estimated) else response.result
        estimated = [
            path
            for path, unsure in estimates_in(value)
            if not unsure.seen or is_volatile(unsure.guess)
        ]
        if response.in_doubt:
            estimated = ["", *_parts_of(result)]
        elif estimated == [""]:
            estimated = _parts_of(result) or estimated
        return Answer(
            result, resolve_estimates(response.error), source, estimated, response.refused
        )


def _parts_of(result: Json) -> list[str]:
    if isinstance(result, list):
        return list(map(str, range(len(result))))
    return list(result) if isinstance(result, dict) else []
