"""Answers an agent's tool calls from state, so that a changed agent can still be run."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Literal

from afterrun.model.outcome import Outcome
from afterrun.model.refusals import is_refusal
from afterrun.model.transcript import ToolCall
from afterrun.model.unsure import Unsure, may_be_same, plain, unsure_in
from afterrun.model.values import Json, as_text, leaves
from afterrun.replay.rules import NO_RULE, Rules, Writing
from afterrun.replay.world.answering import ByRule, Response
from afterrun.replay.world.following import follow
from afterrun.replay.world.gaps import Gap
from afterrun.replay.world.mentions import Mentions
from afterrun.replay.world.own_code import Backend, NoSuchKey, OwnCode
from afterrun.replay.world.recordings import Recording, Recordings
from afterrun.replay.world.scope import Setting
from afterrun.replay.world.state import Seed, State

Source = Literal["state", "recorded", "code", "gap"]


@dataclass(frozen=True)
class Answer:
    result: Json = None
    error: str | None = None
    """The tool's refusal. For a gap, why there is no answer and what to add."""
    source: Source = "state"
    estimated: list[str] = field(default_factory=list)
    """Dotted paths into the result. The empty one is the whole answer."""


class Environment:
    def __init__(
        self, seed: Seed, rules: Rules, setting: Setting, said: Json, runs: list[list[Recording]]
    ) -> None:
        """`said` is what the agent is told: the user's turns and the history."""
        self._rules = rules
        self._code = OwnCode(rules)
        self._backend = Backend(self._code, seed.tables) if self._code.backend else None
        if self._backend:
            seed = Seed(self._backend.tables)
        self._state = State(seed, rules, setting)
        self._recordings = Recordings(runs, rules, setting)
        self._mentions = Mentions(said, setting.context, seed.tables)
        self._steps = 0

    @property
    def outcome(self) -> Outcome:
        return self._state.outcome

    def call(self, name: str, arguments: Mapping[str, Json] | None = None) -> Answer:
        call = ToolCall(name, deepcopy(dict(arguments or {})))
        try:
            response, source = self._respond(call)
        except Gap as gap:
            rule = self._rules[name]
            if self._has_code(name):
                self._state.lose_track(gap.headline(call))
            elif rule.written_table or rule.is_empty:
                self._state.doubt(call, self._steps, gap.headline(call))
            self._mentions.has_holes |= not rule.written_table
            self._steps += 1
            recorded = [recording.call for recording in self._recordings.of(name)]
            return Answer(error=gap.message(call, recorded), source="gap")
        if source == "recorded":
            follow(self._state, _answered(call, response), self._steps)
        elif response.edits:
            rule = NO_RULE if source == "code" else self._rules[name]
            self._state.commit(call, self._steps, response.edits, rule)
        elif (
            response.presumed and self._rules[name].written_table and self._is_blind(response, name)
        ):
            self._state.doubt(call, self._steps, None)
        self._finish(response)
        if source != "code" and self._may_be_stale(call, response):
            response = response.as_guess()
        return _as_answer(response, source)

    def close(self) -> None:
        """Needed only with a backend of the user's."""
        if self._backend:
            self._backend.close()

    def _rehearse(self, real: ToolCall) -> Answer:
        """Answers a recorded call, and then goes on from what the real tool answered."""
        if self._has_code(real.name):
            return self.call(real.name, real.arguments)
        try:
            answer = _as_answer(*self._respond(ToolCall(real.name, real.arguments)))
        except Gap as gap:
            answer = Answer(error=gap.headline(real), source="gap")
        follow(self._state, real, self._steps)
        self._finish(Response(real.result, refused=is_refusal(real)))
        return answer

    def _note(self, call: ToolCall) -> None:
        """Of a tool that ran for real."""
        self._finish(Response(call.result, refused=is_refusal(call)))

    def _hear(self, said: str) -> None:
        """Of a user's message that the task does not hold."""
        self._mentions.add(said)

    def _finish(self, response: Response) -> None:
        self._steps += 1
        if not response.refused:  # a refusal repeats the id that it refuses
            self._mentions.add(response.result)

    def _is_blind(self, refusal: Response, tool: str) -> bool:
        """Whether too little is known to be sure that the real tool would refuse this id too."""
        knows_no_record = not self._state.tables.get(self._rules[tool].table or "")
        return self._mentions.has_holes or (knows_no_record and isinstance(refusal.error, Unsure))

    def _may_be_stale(self, call: ToolCall, response: Response) -> bool:
        doubted = self._state.doubted.get(self._state.rule_for(call).table or "")
        told = leaves([call.arguments, plain(response.result)]) if doubted else ()
        return any(as_text(value) in (doubted or ()) for value in told)

    def _has_code(self, tool: str) -> bool:
        return bool(self._backend or self._code.function(tool))

    def _respond(self, call: ToolCall) -> tuple[Response, Source]:
        by_rule = ByRule(call, self._state, self._recordings, self._mentions)
        if self._backend:
            return self._backend.respond(call, self._state), "code"
        if self._code.function(call.name):
            try:
                return self._code.respond(call, self._state, by_rule.is_absent), "code"
            except NoSuchKey as missing:
                asked = Writing.model_construct(updates=missing.table, key=[])
                return by_rule.not_found(asked, missing.key), "code"
        recording = self._recordings.take(call, self._state.writes)
        real = recording.call if recording and recording.call.answered else None
        if real is None:
            return by_rule.respond(really_accepted=recording is not None), "state"
        as_recorded = Response(real.result, real.error, is_refusal(real))
        if as_recorded.refused or not self._rules[call.name].table:
            return as_recorded, "recorded"
        try:
            response = by_rule.respond(really_accepted=True)
        except Gap:
            return as_recorded, "recorded"
        # A task keeps a result for the parts that the rule cannot work out, or because the world
        # moved between two reads. In the first case, a clash means that the seed was edited.
        is_for_parts = response.edits or any(unsure_in(response.result))
        is_outdated = is_for_parts and not may_be_same(response.result, real.result)
        return (response, "state") if response.refused or is_outdated else (as_recorded, "recorded")


def _answered(call: ToolCall, response: Response) -> ToolCall:
    return ToolCall(call.name, call.arguments, response.result, response.error, answered=True)


def _as_answer(response: Response, source: Source) -> Answer:
    result = plain(response.result)
    value = response.error if isinstance(response.error, Unsure) else response.result
    estimated = [path for path, unsure in unsure_in(value) if not unsure.seen]
    if estimated == [""] and result and isinstance(result, dict | list):
        estimated = list(map(str, result if isinstance(result, dict) else range(len(result))))
    return Answer(result, plain(response.error), source, estimated)
