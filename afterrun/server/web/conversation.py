"""Messages arranged for reading: calls numbered, sub-agents nested, long values cut."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count

from afterrun.model.grading import Grade
from afterrun.model.tool_status import is_refusal
from afterrun.model.transcript import Message, ToolCall, Transcript
from afterrun.model.values import same

LONGEST_VALUE = 50_000
_SHORTEST_CUT = 1000
_PAGE_CHARACTERS = 2_000_000
_DEEPEST = 6


@dataclass
class Step:
    number: int
    """As a grade counts it, from 0."""
    call: ToolCall
    refused: bool
    blamed_by: list[Grade]


@dataclass
class Entry:
    message: Message
    steps: list[Step]


@dataclass
class Nest:
    """What a sub-agent or a helper did."""

    agent: str | None
    inside: "list[Entry | Nest]" = field(default_factory=list)
    messages: int = 0
    is_blamed: bool = False


def arranged(
    messages: Sequence[Message], grades: Sequence[Grade] = (), first_step: int = 0
) -> list[Entry | Nest]:
    blames: dict[int | None, list[Grade]] = defaultdict(list)
    numbers = count(first_step)
    for grade in grades:
        blames[grade.step] += [grade] * (grade.verdict == "fail")
    nests = [Nest(None)]
    for message in messages:
        is_inside = message.nested and message.role != "retrieval"
        depth = min(max(message.depth, is_inside), _DEEPEST)
        del nests[depth + 1 :]
        if 0 < depth < len(nests) and nests[-1].agent != message.agent:
            nests.pop()
        while len(nests) <= depth:
            nests[-1].inside.append(inner := Nest(message.agent))
            nests.append(inner)
        calls = zip(message.tool_calls, numbers, strict=False)
        steps = [Step(number, call, is_refusal(call), blames[number]) for call, number in calls]
        nests[-1].inside.append(Entry(message, steps))
        for nest in nests:
            nest.messages += 1
            nest.is_blamed |= any(step.blamed_by for step in steps)
    return nests[0].inside


def room_for(transcripts: Sequence[Transcript]) -> int:
    """How many characters of each value to show, so that the page stays light."""
    messages = [message for one in transcripts for message in one.history + one.messages]
    values = sum(1 + len(message.tool_calls) for message in messages)
    return min(max(_PAGE_CHARACTERS // (values or 1), _SHORTEST_CUT), LONGEST_VALUE)


@dataclass
class Parting:
    common_calls: int
    calls_differ: bool
    at: tuple[int, int]
    """On each side, the first message that is its own."""


def parting(left: Transcript, right: Transcript) -> Parting:
    """Two runs seldom use the same words, so they part where their calls do, if those do."""
    calls = left.tool_calls, right.tool_calls
    common = _common_length(list(map(_same_call, *calls)))
    starts = [_after_calls(side.messages, common) for side in (left, right)]
    rests = left.messages[starts[0] :], right.messages[starts[1] :]
    more = _common_length(list(map(_same_message, *rests)))
    return Parting(common, common < max(map(len, calls)), (starts[0] + more, starts[1] + more))


def _common_length(alike: list[bool]) -> int:
    return [*alike, False].index(False)


def _after_calls(messages: list[Message], calls: int) -> int:
    """The place after the last message whose calls are all among the first so many."""
    place = 0
    for at, message in enumerate(messages, 1):
        calls -= len(message.tool_calls)
        if message.tool_calls and calls >= 0:
            place = at
    return place


def _same_call(one: ToolCall, other: ToolCall) -> bool:
    return one.name == other.name and same(one.arguments, other.arguments)


def _same_message(one: Message, other: Message) -> bool:
    is_alike = (one.role, one.content) == (other.role, other.content)
    return is_alike and not one.tool_calls and not other.tool_calls
