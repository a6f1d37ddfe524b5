"""The records simulator of a project with translations, which takes and answers real calls."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from afterrun.model.tool_status import is_refusal
from afterrun.model.transcript import ToolCall
from afterrun.model.values import Json
from afterrun.replay.simulators.credentials import masked
from afterrun.replay.simulators.protocol import Answer, Call, Source
from afterrun.replay.simulators.records import gaps
from afterrun.replay.simulators.records.answering import Response
from afterrun.replay.simulators.records.recordings import Recording, call_key
from afterrun.replay.simulators.records.results import mark_statuses
from afterrun.replay.simulators.records.rules import Rules
from afterrun.replay.simulators.records.simulator import RecordsSimulator, ToolCode, is_equal
from afterrun.replay.simulators.records.translation import Untranslatable, real_of

_SOURCES: tuple[Source, ...] = ("recorded", "code", "state")


class TranslatingSimulator(RecordsSimulator):
    """Answers a call by answering its plain calls in order.

    A function in evals/tools.py that is named after the real tool gets the real call.
    """

    def __init__(
        self, rules: Rules, code: ToolCode, said: Json = None, runs: Sequence[list[Recording]] = ()
    ) -> None:
        mark_statuses([[recording.call for recording in run] for run in runs], rules)
        self._real: dict[str, list[list[ToolCall]]] = defaultdict(list)
        """For each real call that was recorded with a result, the plain calls of each recording."""
        self._rules = rules
        plain = [
            [replace(one, call=part) for one in run for part in self._remembered(one.call)]
            for run in runs
        ]
        super().__init__(rules, code, said, plain)

    def call(self, call: Call) -> Answer:
        if not self._translates(call):
            return super().call(call)
        parts = self._plain_calls(call)
        saved = (self._state.copy(), [*self._writes]) if len(parts) > 1 else None
        answer = self._answer(call, parts, super().call)
        if saved and answer.refused and not answer.estimated:
            self._state, self._writes = saved  # a call that is refused as a whole changes nothing
        return answer

    def observe(self, call: Call) -> None:
        for part in self._rules.plain([call]) if self._translates(call) else [call]:
            super().observe(Call.of(part, call.step))

    def notice(self, event: Call | str) -> None:
        if isinstance(event, str):
            return super().notice(event)
        for part in self._rules.plain([event]):
            super().notice(Call.of(part, event.step))
        return None

    def rehearse(self, real: Call) -> Answer:
        if not self._translates(real):
            return super().rehearse(real)
        answer = self._answer(real, self._rules.plain([real]), super().rehearse)
        self._remembered(real)
        return answer

    def _respond(self, call: Call) -> tuple[Response, Source, ToolCall | None]:
        if call.problem and not self._recordings.valid(call, self._writes):
            raise gaps.unrecorded(call, call.problem)
        return super()._respond(call)

    def _translates(self, call: Call) -> bool:
        return self._rules.translator.applies_to(call) and not self._code.function(call.name)

    def _remembered(self, real: ToolCall) -> list[ToolCall]:
        """Return a recorded call's plain calls, and keep them to find its own result again."""
        parts = self._rules.plain([real])
        if real.answered and parts and self._rules.translator.applies_to(real):
            self._real[_key(real)].append(parts)
        return parts

    def _plain_calls(self, call: Call) -> list[ToolCall]:
        """Return the plain calls, or the whole call if only a recording of it has its answer."""
        for first, *_ in self._real.get(_key(call), ()):
            if isinstance(first, Call) and first.problem:
                whole = Call(first.name, first.arguments, origin=call, problem=first.problem)
                if self._recordings.valid(whole, self._writes):
                    return [whole]
        return self._rules.plain([call])

    def _answer(self, call: Call, plain: list[ToolCall], ask: Callable[[Call], Answer]) -> Answer:
        parts, writes = [Call.of(part, call.step) for part in plain], len(self._writes)
        # The parts after a gap are made too, so that the records which they name are in doubt.
        answers = list(map(ask, parts))
        if gap := next((answer for answer in answers if answer.source == "gap"), None):
            return gap
        if parts and parts[0].problem:
            return answers[0]
        source = min(
            (answer.source for answer in answers), key=_SOURCES.index, default=_SOURCES[-1]
        )
        asked = ToolCall(call.name, call.arguments)
        if real := self._recording_with(call, answers):
            return Answer(
                real.result, real.error, source, self._estimated(asked, answers), is_refusal(real)
            )
        try:
            return replace(self._rules.translator.join(asked, iter(answers)), source=source)
        except Untranslatable as problem:
            unworded = gaps.unrecorded(call, str(problem))
            if len(self._writes) > writes:
                self._state.lose_track(unworded.headline(call))
            self._mentions.is_incomplete = True
            return Answer(error=unworded.message(call, self._recorded_like(call)), source="gap")

    def _recording_with(self, call: Call, answers: list[Answer]) -> ToolCall | None:
        """Return a recording of the call whose plain results are these, to keep its very words."""
        for parts in self._real.get(_key(call), ()):
            if len(parts) == len(answers) and all(map(is_equal, answers, parts)):
                return real_of(parts[0])
        return None

    def _estimated(self, call: ToolCall, answers: list[Answer]) -> list[str]:
        """Return the guessed parts of a recorded result. Its wording is not among them."""
        paths = [""]
        with suppress(Untranslatable):
            paths = self._rules.translator.join(call, iter(answers)).estimated
        return paths if "" not in paths or any(answer.estimated for answer in answers) else []


def _key(call: ToolCall) -> str:
    return call_key(call.name, masked(call.arguments))  # a task holds no real credential
