"""Recorded calls, arranged for the learner.

Examples of a value with what was known when it came about, for formulas to be held against.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Self

from afterrun.model.naming import is_status, looks_like_id, words
from afterrun.model.outcome import estimates_in
from afterrun.model.tool_status import found_nothing, is_accepted, is_refusal
from afterrun.model.transcript import ToolCall, Transcript
from afterrun.model.values import Json, as_text, dump_json, leaves, same
from afterrun.replay.simulators.protocol import CallContext
from afterrun.replay.simulators.records.expressions import (
    Arguments,
    MissingValue,
    OmittedArgument,
    Scope,
    evaluate,
    path_expression,
    render,
)
from afterrun.replay.simulators.records.gaps import Mentions
from afterrun.replay.simulators.records.results import given_arguments, scope_of

RuleParts = dict[str, Json]
"""Some of the keys of a rule, as plain data."""


@dataclass(eq=False)
class Conversation:
    calls: list[ToolCall]
    setting: CallContext = field(default_factory=CallContext)
    session: str | None = None
    said: str = ""
    """The user's messages."""
    delegating: list[ToolCall] = field(default_factory=list)
    """The calls inside which a sub-agent ran."""

    @classmethod
    def of(cls, transcript: Transcript) -> "Conversation":
        calls = transcript.history_calls + transcript.tool_calls
        messages = transcript.history + transcript.messages
        said = "\n".join(m.content or "" for m in messages if m.role == "user")
        delegating = [
            call
            for message, inner in pairwise(messages)
            if inner.depth > message.depth and inner.role in ("user", "assistant")
            for call in message.tool_calls
        ]
        whose = dump_json([transcript.service, transcript.user_id, transcript.session_id])
        return cls(
            calls, CallContext.of(transcript), transcript.session_id and whose, said, delegating
        )

    @property
    def asker(self) -> str:
        """Conversations that name no user are taken for different users'."""
        context = self.setting.caller
        return dump_json(context) if "user_id" in context else self.session or str(id(self))

    @cached_property
    def uses(self) -> "list[ToolUse]":
        usable = [c for c in self.calls if c.answered and isinstance(c.arguments, dict)]
        return [ToolUse(call, self, at) for at, call in enumerate(usable)]

    @cached_property
    def first_seen(self) -> dict[str, int]:
        """For each value, the call that first showed it. Arguments come half a call earlier."""
        seen: dict[str, int] = {}
        for use in self.uses:
            for half, part in enumerate((use.call.arguments, use.result)):
                for leaf in leaves(part):
                    seen.setdefault(as_text(leaf), 2 * use.at + half)
        return seen

    @cached_property
    def first_shown(self) -> dict[str, int]:
        """For each value, the accepted call whose result first had it."""
        shown: dict[str, int] = {}
        for use in (use for use in self.uses if not use.refused):
            for leaf in leaves(use.result):
                for text in {as_text(leaf), *re.findall(r"#?\w[\w-]*", as_text(leaf)[:1000])}:
                    shown.setdefault(text, use.at)
        return shown

    @cached_property
    def proper_nouns(self) -> set[str]:
        """Capitalised words in the records and arguments, which may be a customer's."""
        results = [use.result for use in self.uses if not use.refused]
        parts = [use.call.arguments for use in self.uses] + [
            {k: v for k, v in result.items() if k != "message"}
            if isinstance(result, dict)
            else result
            for result in results
            if isinstance(result, dict | list)
        ]
        short = (leaf for leaf in leaves(parts) if isinstance(leaf, str) and len(leaf.split()) <= 6)
        return {word for text in short for word in re.findall(r"\w+", text) if word.istitle()}


@dataclass(eq=False)
class ToolUse:
    """One call, in its conversation."""

    call: ToolCall
    conversation: Conversation
    at: int

    @property
    def result(self) -> Json:
        return self.call.result

    @cached_property
    def args(self) -> Arguments:
        return given_arguments(self.call.arguments)

    @cached_property
    def values(self) -> set[str]:
        return set(map(as_text, leaves(self.args)))

    @cached_property
    def refused(self) -> bool:
        return is_refusal(self.call)

    @cached_property
    def accepted(self) -> bool:
        """A call whose reply is unclear is neither accepted nor refused."""
        return is_accepted(self.call)

    @cached_property
    def scope(self) -> dict[str, Json]:
        return scope_of(self.args, self.conversation.setting) | {"made_up": self._made_up}

    def was_shown(self, value: Json) -> bool:
        return self.conversation.first_shown.get(as_text(value), self.at) < self.at

    def _made_up(self, ids: Json) -> bool:
        said = Mentions(self.conversation.said, self.conversation.setting.caller)
        return not all(self.was_shown(one) or one in said for one in leaves(ids))

    def brings(self, value: Json) -> bool:
        """Whether its result is the first that the conversation has of a value."""
        return self.conversation.first_seen.get(as_text(value), 2 * self.at + 1) > 2 * self.at


class Evidence:
    def __init__(self, conversations: Iterable[Conversation]) -> None:
        self.conversations = list(_without_earlier_turns(conversations))
        self.uses: dict[str, list[ToolUse]] = defaultdict(list)
        for conversation in self.conversations:
            for use in conversation.uses:
                self.uses[use.call.name].append(use)

    def accepted(self, tool: str) -> list[ToolUse]:
        return [use for use in self.uses[tool] if use.accepted]

    def fruitful(self, tool: str) -> list[ToolUse]:
        return [u for u in self.accepted(tool) if not found_nothing(u.call) and u.result != []]


def _without_earlier_turns(conversations: Iterable[Conversation]) -> Iterator[Conversation]:
    """Each turn of a session repeats the calls of those before it."""
    longest: dict[str, list[Conversation]] = defaultdict(list)
    for one in sorted(conversations, key=lambda one: -len(one.calls)):
        others = longest[one.session] if one.session else []
        if not any(other.calls[: len(one.calls)] == one.calls for other in others):
            others.append(one)
            yield one


def commonest(values: list[Json]) -> Json:
    counts = Counter(map(dump_json, values))
    return max(values, key=lambda value: counts[dump_json(value)])


def count_distinct(values: Iterable[Json]) -> int:
    return len(set(map(dump_json, values)))


def mostly(verdicts: Iterable[object], share: float = 0.9) -> bool:
    """Production data moves between calls, so a few exceptions must not undo a rule."""
    found = list(map(bool, verdicts))
    return bool(found) and sum(found) >= share * len(found)


def arguments_of(uses: list[ToolUse]) -> list[str]:
    return list(dict.fromkeys(name for use in uses for name in use.args))


def possible_key_arguments(uses: list[ToolUse]) -> list[str]:
    """The arguments that could be a key."""
    return [
        n for n in arguments_of(uses) if all(type(use.args.get(n)) in (str, int) for use in uses)
    ]


def usual_keys(values: list[dict[str, Json]], share: float = 0.5) -> list[str]:
    counts = Counter(name for value in values for name in value)
    return [name for name, count in counts.items() if count >= share * len(values)]


_ROOTS = ("args", "item", "main", "record", "before", "context")
LOOKUP = "lookup("
"""A scope also holds the other records that the arguments name, each under its formula."""
ABSENT: Json = object()
MAX_FIELDS = 60


@dataclass(frozen=True)
class Case:
    use: ToolUse
    scope: Scope
    value: Json
    earlier: Json = ABSENT
    """What stood there before the call."""

    def part(self, name: str) -> Self:
        earlier = self.earlier.get(name, ABSENT) if isinstance(self.earlier, dict) else ABSENT
        value = self.value.get(name, ABSENT) if isinstance(self.value, dict) else ABSENT
        return replace(self, value=value, earlier=earlier)


def fits(template: Json, cases: list[Case]) -> bool:
    return count_misses(template, cases) is not None


def count_misses(template: Json, cases: list[Case]) -> int | None:
    """None for too many. One in ten is forgiven, since the world also moves by itself."""
    right = wrong = 0
    for case in cases:
        try:
            made = render(template, case.scope)
        except OmittedArgument:
            wrong += case.earlier is not ABSENT and not same(case.earlier, case.value)
        else:
            if not any(estimates_in(made)):
                is_right = same(made, case.value)
                right, wrong = right + is_right, wrong + (not is_right)
        if wrong > len(cases) // 10:
            return None
    return wrong if right and wrong <= right // 10 else None


@dataclass(frozen=True)
class Place:
    root: str
    path: tuple[str | int, ...]
    value: Json
    is_column: bool = False
    """One field of each item of a list."""

    @property
    def formula(self) -> str:
        return path_expression(self.root, self.path)

    @property
    def is_status(self) -> bool:
        """`status`, or `status.name`. The `state` of an address is none."""
        steps = [step for step in self.path if isinstance(step, str)]
        named = steps[-2:] if self.name.lower() in ("name", "code", "value") else steps[-1:]
        is_region = isinstance(self.value, str) and len(self.value) == 2 and self.value.isupper()
        is_region = is_region or any("address" in words(step) for step in steps)
        return any(map(is_status, named)) and not is_region

    @property
    def is_plain(self) -> bool:
        """Near the top of its record, and in no list."""
        is_near = len(self.path) <= 2 + self.is_status
        return is_near and all(isinstance(step, str) for step in self.path)

    @property
    def name(self) -> str:
        return next((part for part in reversed(self.path) if isinstance(part, str)), "")


def places(scope: Scope, *roots: str, deepest: int = 4) -> Iterator[Place]:
    """The values that a formula could name, the shallowest first."""
    wanted = [*(roots or _ROOTS)]
    if "record" in wanted:
        wanted += [root for root in scope if root.startswith(LOOKUP)]
    level = [Place(root, (), scope[root]) for root in wanted if root in scope]
    for _ in range(deepest):
        yield from (place for place in level if place.path or place.root == "item")
        level = [inner for place in level for inner in _children(place)]


def _children(place: Place) -> Iterator[Place]:
    value = place.value
    if place.is_column:
        return
    if isinstance(value, dict):
        for name in list(value)[:MAX_FIELDS]:
            if not (
                place.path and looks_like_id(name) and not name.isidentifier()
            ) and not _is_record_key(name, value):
                yield Place(place.root, (*place.path, name), value[name])
    elif isinstance(value, list) and value:
        if all(isinstance(item, dict) for item in value):
            for name in list(value[0])[:MAX_FIELDS]:
                yield Place(
                    place.root, (*place.path, name), [item.get(name) for item in value], True
                )
        for at in (0, -1):
            yield Place(place.root, (*place.path, at), value[at])


def _is_record_key(name: str, mapping: dict[str, Json]) -> bool:
    """The keys of a mapping of records are customers' values, not names of fields."""
    inner = mapping[name]
    return isinstance(inner, dict) and name in inner.values()


def evaluate_each(formula: str, scopes: Iterable[Scope]) -> list[Json]:
    """Where it can be worked out."""
    found = []
    for scope in scopes:
        with suppress(MissingValue):
            found.append(evaluate(formula, scope))
    return found


def never_held(condition: str, scopes: Iterable[Scope], at_least: int = 1) -> bool:
    """Return whether it could be worked out that often, and was false each time."""
    verdicts = evaluate_each(condition, scopes)
    return len(verdicts) >= at_least and not any(verdicts)


def one_of_condition(formula: str, values: list[Json], negated: bool = False) -> str:
    spelled = [repr(value) if isinstance(value, str) else as_text(value) for value in values]
    if len(values) == 1:
        return f"{formula} {'!=' if negated else '=='} {spelled[0]}"
    return f"{formula} {'not in' if negated else 'in'} [{', '.join(sorted(spelled))}]"


def unique(values: list[Json]) -> list[Json]:
    return list({repr(value): value for value in values}.values())
