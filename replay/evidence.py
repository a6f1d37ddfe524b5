"""Recorded calls, arranged for the learner."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from afterrun.model.transcript import ToolCall
from afterrun.model.values import Json, as_text, dump_json, leaves
from afterrun.replay.refusals import found_nothing, is_accepted, is_refusal, says_not_found
from afterrun.replay.rules import Refusal, Rule, Rules, given
from afterrun.replay.templates import RECORD, generalise


@dataclass
class Sample:
    """An accepted call, with its record as read just before it and just after it."""

    arguments: dict[str, Json]
    result: Json
    before: dict[str, Json] | None
    after: dict[str, Json] | None


class Evidence:
    def __init__(self, conversations: Iterable[list[ToolCall]]) -> None:
        self.calls: dict[str, list[ToolCall]] = defaultdict(list)
        # For each call and each of its argument values: the calls around it with the same value.
        self._neighbours: dict[tuple[int, str], tuple[list[ToolCall], int]] = {}
        for conversation in conversations:
            threads: dict[str, list[ToolCall]] = defaultdict(list)
            for call in conversation:
                if not call.answered or not isinstance(call.arguments, dict):
                    continue
                self.calls[call.name].append(call)
                for value in () if is_refusal(call) else set(map(as_text, leaves(call.arguments))):
                    self._neighbours[id(call), value] = (threads[value], len(threads[value]))
                    threads[value].append(call)

    def accepted(self, tool: str) -> list[ToolCall]:
        return list(filter(is_accepted, self.calls[tool]))

    def samples(self, tool: str, key: str, table: str | None, rules: Rules) -> list[Sample]:
        def read_at(call: ToolCall, direction: int) -> dict[str, Json] | None:
            value = as_text(call.arguments[key])
            thread, at = self._neighbours[id(call), value]
            for position in range(at + direction, len(thread) if direction > 0 else -1, direction):
                other = thread[position]
                rule = rules.get(other.name, Rule())
                if not (rule.reads or rule.touches):
                    return None  # it may have written
                whole = rule.returns == RECORD and isinstance(other.result, dict)
                if rule.reads == table and whole and rule.key_in(other.arguments) == value:
                    return dict(other.result)
            return None

        return [
            Sample(given(call.arguments, key), call.result, read_at(call, -1), read_at(call, 1))
            for call in self.accepted(tool)
        ]

    def opens_the_work(self, tool: str, key: str) -> bool:
        """Whether the tool mostly comes first for its key, and other calls then use that key."""
        places = [self._neighbours[id(c), as_text(c.arguments[key])] for c in self.accepted(tool)]
        firsts = [thread for thread, at in places if at == 0]
        return 2 * len(firsts) >= len(places) and any(len(thread) > 1 for thread in firsts)

    def not_found(self, tool: str, reads: bool) -> Refusal | None:
        """The tool's usual words for a record that does not exist."""
        refused = filter(found_nothing if reads else says_not_found, self.calls[tool])
        wordings = [
            generalise({"error": c.error} if c.error else {"result": c.result}, c.arguments)
            for c in refused
        ]
        return Refusal(**commonest(wordings)) if wordings else None


def commonest(values: list[Json]) -> Json:
    counts = Counter(map(dump_json, values))
    return max(values, key=lambda value: counts[dump_json(value)])


def always_passed(calls: list[ToolCall]) -> list[str]:
    """The arguments that could be a key."""
    return [
        name
        for name in calls[0].arguments
        if all(type(call.arguments.get(name)) in (str, int) for call in calls)
    ]
