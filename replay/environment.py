"""Answers an agent's tool calls from state, so that a changed agent can still be run."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Literal

from afterrun.collector.pairing import identity
from afterrun.model.outcome import Outcome
from afterrun.model.transcript import ToolCall
from afterrun.model.values import Json, as_text, leaves, quoted
from afterrun.replay.refusals import found_nothing, is_accepted, is_refusal
from afterrun.replay.rules import Refusal, Rule, Rules, reader_of
from afterrun.replay.seed import Seed
from afterrun.replay.state import State, no_rule
from afterrun.replay.templates import RECORD, NotThere, referenced, render


@dataclass(frozen=True)
class Answer:
    result: Json = None
    error: str | None = None
    """The tool's refusal. For a gap, why there is no answer."""
    source: Literal["state", "recorded", "gap"] = "state"
    estimated: list[str] = field(default_factory=list)


class _Gap(Exception):
    pass


class Environment:
    def __init__(
        self, seed: Seed, rules: Rules, recorded: list[ToolCall], said: list[Json]
    ) -> None:
        """`said` is what the agent is told at the start: the input, history and context."""
        self._seed = seed
        self._rules = rules
        self._state = State(seed, rules)
        self._recordings = _Recordings(recorded, rules)
        self._known_text = [*said, seed.tables]
        self._steps = 0

    @property
    def outcome(self) -> Outcome:
        return self._state.outcome

    def call(self, name: str, arguments: Mapping[str, Json] | None = None) -> Answer:
        call = ToolCall(name, deepcopy(dict(arguments or {})))
        rule = self._rules.get(name, Rule())
        try:
            answer = self._answer(call, rule)
            if answer.error is None and not is_refusal(_answered(call, answer)):
                self._known_text.append(answer.result)
        except _Gap as gap:
            cause = f"no answer for {name}({quoted(call.arguments)}): {gap}"
            answer = Answer(error=cause, source="gap")
            if not (rule.reads or rule.touches):
                self._state.lose_track(cause)
        self._steps += 1
        return deepcopy(answer)

    def _answer(self, call: ToolCall, rule: Rule) -> Answer:
        recording = self._recordings.take(call, [(w.tool, w.arguments) for w in self._state.writes])
        if recording and (is_refusal(recording) or not rule.table):
            if rule.is_empty and is_accepted(recording):
                self._state.lose_track(no_rule(call.name))
            return Answer(recording.result, recording.error, "recorded")
        if rule.table:
            return self._answer_from_state(call, rule, rule.table)
        if rule.is_empty:
            raise _Gap(no_rule(call.name))
        if rule.returns == RECORD:
            raise _Gap("this call was not recorded: give its rule a `returns` in evals/tools.yaml")
        return Answer(_render(rule.returns, call, {}), estimated=rule.estimated)

    def _answer_from_state(self, call: ToolCall, rule: Rule, table: str) -> Answer:
        if misfit := rule.misfit(call.arguments):
            raise _Gap(misfit)
        key = rule.key_in(call.arguments) or ""
        record = self._state.tables.get(table, {}).get(key)
        if record is None:
            if (table, key) not in self._recordings.absent and self._was_mentioned(key):
                raise _Gap(f"{table}.{key} was mentioned but never seen: add it to the task's seed")
            return self._not_found(call, rule)
        if (call.name, key) in self._recordings.only_refused and rule.updates:
            raise _Gap("the real tool refused this record, and no rule says when it does that")
        if rule.updates:
            self._state.write(call.name, call.arguments, table, key, self._steps)
        if rule.returns != RECORD or (table, key) not in self._seed.partial:
            return Answer(_render(rule.returns, call, record), estimated=rule.estimated)
        expected = (reader_of(self._rules, table) or rule).fields
        unseen = [name for name in expected if name not in record]
        if rule.reads and (unseen or not expected):
            raise _Gap(
                f"{table}.{key} was seen only in part: add {', '.join(unseen) or 'its fields'} "
                "to the task's seed, and take it off `partial`"
            )
        return Answer(record, estimated=[*rule.estimated, *unseen])

    def _not_found(self, call: ToolCall, rule: Rule) -> Answer:
        """In the tool's own words, or failing that in those of the tool that reads the table."""
        reader = reader_of(self._rules, rule.table)
        if rule.not_found is None and reader and reader.not_found and reader.key:
            words, arguments = reader.not_found, {reader.key: call.arguments[rule.key]}
            # A read may return nothing, which from a write would sound like success.
            if words.error or words.result:
                rule, call = reader, ToolCall(call.name, arguments)
        refusal = rule.not_found or Refusal(error="not found")
        error = refusal.error and as_text(_render(refusal.error, call, {}))
        return Answer(_render(refusal.result, call, {}), error)

    def _was_mentioned(self, key: str) -> bool:
        pattern = re.compile(rf"(?<!\w){re.escape(key)}(?!\w)")
        texts = (as_text(leaf) for leaf in leaves(self._known_text))
        return bool(key) and any(map(pattern.search, texts))


class _Recordings:
    """What the real tools answered, each with the writes that had come before it."""

    def __init__(self, calls: list[ToolCall], rules: Rules) -> None:
        self._by_call: dict[Hashable, list[ToolCall]] = defaultdict(list)
        self._served: Counter[Hashable] = Counter()
        self.absent: set[tuple[str | None, str | None]] = set()
        writes: list[tuple[str, Json]] = []
        refused: set[tuple[str, str | None]] = set()
        accepted: set[tuple[str, str | None]] = set()
        for call in calls:
            rule = rules.get(call.name, Rule())
            key = rule.key_in(call.arguments)
            if call.answered:
                self._by_call[self._key(call, writes)].append(call)
                (refused if is_refusal(call) else accepted).add((call.name, key))
            if found_nothing(call) and (rule.reads or is_refusal(call)):
                self.absent.add((rule.table, key))
            if rule.updates and is_accepted(call):
                writes.append((call.name, call.arguments))
        self.only_refused = refused - accepted

    def take(self, call: ToolCall, writes: list[tuple[str, Json]]) -> ToolCall | None:
        """Repeats of a call get its recordings in order, and then the last one again."""
        key = self._key(call, writes)
        if not (recordings := self._by_call.get(key)):
            return None
        self._served[key] += 1
        return recordings[min(self._served[key], len(recordings)) - 1]

    @staticmethod
    def _key(call: ToolCall, writes: list[tuple[str, Json]]) -> Hashable:
        return tuple(identity(ToolCall(*made)) for made in [*writes, (call.name, call.arguments)])


def _answered(call: ToolCall, answer: Answer) -> ToolCall:
    return ToolCall(call.name, call.arguments, answer.result, answer.error, answered=True)


def _render(template: Json, call: ToolCall, record: dict[str, Json]) -> Json:
    """A part of a reply whose argument was left out is left out too."""
    if isinstance(template, dict):
        template = {k: t for k, t in template.items() if not _lacks_argument(t, call)}
    try:
        return render(template, call.arguments, record)
    except NotThere as missing:
        raise _Gap(f"its rule needs ${missing}, which is not in the call or the seed") from None


def _lacks_argument(template: Json, call: ToolCall) -> bool:
    return any(name not in call.arguments for name in referenced(template, "args"))
