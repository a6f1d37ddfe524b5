"""What the built-in simulators share: how one is declared, and how it gets a task's recordings.

The records simulator is not one of these, since it has rules and recordings of its own.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile
from typing import Any

from afterrun.errors import Unknown
from afterrun.model.outcome import Outcome
from afterrun.model.tool_status import is_refusal
from afterrun.model.transcript import ToolCall
from afterrun.model.values import Json
from afterrun.project.yaml_files import Section
from afterrun.replay.simulators.protocol import Answer, Call, CallContext, Simulator
from afterrun.replay.simulators.records.learning.evidence import Conversation
from afterrun.replay.simulators.records.recordings import Recording, call_key
from afterrun.replay.simulators.records.rules import Rules
from afterrun.replay.simulators.records.translation import Translation


def merge_mappings(own: Json, other: Json) -> Json:
    """Return `own`, with the keys that only `other` has added at every depth."""
    if isinstance(own, dict) and isinstance(other, dict):
        return {key: merge_mappings(own.get(key), other.get(key)) for key in own | other}
    return other if own is None else own


@dataclass(frozen=True)
class BuiltIn:
    """One kind of built-in simulator. Its functions take each tool's settings by tool name."""

    settings: type[Section]
    """The form of one tool's `settings` in evals/tools.yaml."""
    make: Callable[[dict[str, Any]], Simulator]
    propose: Callable[[list[Conversation], list[str], dict[str, Any]], Mapping[str, Section]]
    """Returns settings for those of the named tools whose calls it explains.

    It also gets the settings of the tools that it has already. Live grading runs it on single
    conversations, so it must be quick to pass over tools of other kinds.
    """
    merge: Callable[[Json, Json], Json] = merge_mappings
    """Adds to a seed what another seed shows of the same state. The first one wins."""
    only_reads: Callable[[Any, ToolCall], bool] = lambda settings, call: False
    """Returns whether a call to a tool with these settings is safe to send to a real backend."""
    takes_uncalled: bool = False
    """Whether `propose` is also offered the tools that were declared and never called."""
    shares_tables: bool = False
    """Whether record tools may have its tables too, since `SharedTables` follows their writes."""


@dataclass(frozen=True)
class TranslationKind:
    """One kind of translation in front of the records simulator."""

    settings: type[Translation]
    propose: Callable[[list[Conversation], list[str], dict[str, Any]], Mapping[str, Translation]]
    """Returns a translation for those of the named tools whose calls have its form.

    The conversations have been through the kinds before it. It also gets the translations that it
    has already, and may return one of those extended, if its plain calls stay as they were.
    """


class WithRecordings:
    """Wraps a built-in simulator, and answers from a task's recordings what that cannot.

    A task keeps a call's result only if the simulator does not give it exactly. That result is
    served for the same call in the same state, however the agent got there.
    """

    def __init__(
        self, make: Callable[[], Simulator], rules: Rules, runs: Sequence[list[Recording]] = ()
    ) -> None:
        self._make, self._rules = make, rules
        self._inner = make()
        self.tools = self._inner.tools
        own = ([one.call for one in run if one.call.name in self.tools] for run in runs)
        self._runs = [[c for c in run if isinstance(c.arguments, dict)] for run in own]
        self._answered = {_key(call) for run in self._runs for call in run if call.answered}
        self._whole_runs = runs

    def recover_seed(
        self, history: list[ToolCall], calls: list[ToolCall], context: CallContext
    ) -> Json:
        return self._inner.recover_seed(history, calls, context)

    def start(self, seed: Json, context: CallContext) -> None:
        if seed is None and self._runs and any(call.answered for call in self._runs[0]):
            # The task was promoted before its tools had a simulator, and holds their results.
            seed = self._inner.recover_seed([], self._runs[0], context) or None
        self._seed, self._context = seed, context
        self._served: Counter[int] = Counter()
        self._unknown_calls: list[tuple[str, int]] = []
        """The calls that were not understood, each with the count of writes here before it."""
        self._inner.start(seed, context)

    def call(self, call: Call) -> Answer:
        if real := self._recording_of(call):
            self._inner.observe(Call.of(real, call.step))
            is_stale = self._unknown_before(real) != [key for key, _ in self._unknown_calls]
            return Answer(real.result, real.error, "recorded", [""] * is_stale, is_refusal(real))
        answer = self._inner.call(call)
        if self._unknown_calls and answer.source != "gap":
            return replace(answer, estimated=[""])
        return answer

    def observe(self, call: Call) -> None:
        self._inner.observe(call)

    def notice(self, event: Call | str) -> None:
        if not isinstance(event, str) and not self._rules.understands(event):
            # A tool that is not understood may have changed anything, so its place counts.
            self._unknown_calls.append((_key(event), len(self._inner.outcome()._calls or ())))
        self._inner.notice(event)

    def outcome(self) -> Outcome:
        outcome = self._inner.outcome()
        if outcome._calls is None or not self._unknown_calls:
            return outcome
        return replace(outcome, _calls=(*outcome._calls, *map(str, self._unknown_calls)))

    def close(self) -> None:
        self._inner.close()

    def _unknown_before(self, real: ToolCall) -> list[str]:
        """Return the calls before a recorded one that were not understood."""
        run = next(run for run in self._whole_runs if any(one.call is real for one in run))
        earlier = takewhile(lambda call: call is not real, (one.call for one in run))
        return [_key(call) for call in earlier if not self._rules.understands(call)]

    def _recording_of(self, call: Call) -> ToolCall | None:
        """Return a recording of the call in this state. Repeats get their recordings in order."""
        key = _key(call)
        if key not in self._answered or (now := _state_of(self._inner)) is None:
            return None
        valid = [real for real, state in self._recorded if state == now and _key(real) == key]
        if not valid:
            return None
        self._served[id(valid[0])] += 1
        return valid[min(self._served[id(valid[0])], len(valid)) - 1]

    @cached_property
    def _recorded(self) -> list[tuple[ToolCall, object]]:
        """The recordings that have a result, each with the state in which it was made."""
        found = []
        for run in (run for run in self._runs if any(call.answered for call in run)):
            with closing(self._make()) as simulator:
                simulator.start(self._seed, self._context)
                for step, call in enumerate(run):
                    if call.answered:
                        found.append((call, _state_of(simulator)))
                    (simulator.observe if call.answered else simulator.call)(Call.of(call, step))
        return found


def _key(call: ToolCall) -> str:
    return call_key(call.name, call.arguments)


def _state_of(simulator: Simulator) -> object:
    """Return a value that is equal for equal states, or None if there is no telling.

    Where the changes are not known exactly, the calls that may have written stand for them. A
    simulator whose answers depend on more than its outcome has a method `state_beside_outcome`.
    """
    outcome = simulator.outcome()
    beside: object = getattr(simulator, "state_beside_outcome", tuple)()
    try:
        changes = outcome.changes
        if outcome._comparable and outcome._is_exact:
            return {(change.table, change.key): change.after for change in changes}, beside
    except Unknown:
        pass
    return outcome._calls
