"""Arranges recorded calls for the learner, and tests formulas against examples drawn from them."""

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
from afterrun.model.transcript import ToolCall, ToolDefinition, Transcript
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

_ROOTS = ("args", "item", "main", "record", "before", "context")
LOOKUP = "lookup("
"""The start of the scope keys that hold the other records which the arguments name."""
ABSENT: Json = object()
"""Stands for a value that is not there, as opposed to null."""
MAX_FIELDS = 60
"""How many fields of a mapping the learner considers."""


@dataclass(eq=False)
class Conversation:
    """The tool calls of one conversation, with who asked and what they said."""

    calls: list[ToolCall]
    context: CallContext = field(default_factory=CallContext)
    session: str | None = None
    user_text: str = ""
    """The user's messages."""
    delegating: list[ToolCall] = field(default_factory=list)
    """The calls inside which a sub-agent ran."""
    tools: list[ToolDefinition] = field(default_factory=list)
    """The tools that the agent declared. Their schemas and descriptions are only hints."""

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
        session = transcript.session_id and whose
        return cls(calls, CallContext.of(transcript), session, said, delegating, transcript.tools)

    @property
    def user(self) -> str:
        """Return a text that identifies the user.

        Without a user id, each session counts as a different user.
        """
        caller = self.context.caller
        return dump_json(caller) if "user_id" in caller else self.session or str(id(self))

    @cached_property
    def uses(self) -> "list[ToolUse]":
        """Return the calls that were answered and have a mapping of arguments."""
        usable = [c for c in self.calls if c.answered and isinstance(c.arguments, dict)]
        return [ToolUse(call, self, at) for at, call in enumerate(usable)]

    @cached_property
    def first_seen(self) -> dict[str, int]:
        """Map each value to where it first appeared: 2n in call n's arguments, or 2n + 1 in its
        result.
        """
        seen: dict[str, int] = {}
        for use in self.uses:
            for half, part in enumerate((use.call.arguments, use.result)):
                for leaf in leaves(part):
                    seen.setdefault(as_text(leaf), 2 * use.at + half)
        return seen

    @cached_property
    def first_shown(self) -> dict[str, int]:
        """Map each value or word to the first call, not refused, whose result held it."""
        shown: dict[str, int] = {}
        for use in (use for use in self.uses if not use.refused):
            for leaf in leaves(use.result):
                for text in {as_text(leaf), *re.findall(r"#?\w[\w-]*", as_text(leaf)[:1000])}:
                    shown.setdefault(text, use.at)
        return shown

    @cached_property
    def proper_nouns(self) -> set[str]:
        """Return the capitalised words in records and arguments, which may be a customer's data."""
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
    """One recorded tool call, with its place in its conversation."""

    call: ToolCall
    conversation: Conversation
    at: int
    """The call's position in `conversation.uses`."""

    @property
    def result(self) -> Json:
        return self.call.result

    @cached_property
    def args(self) -> Arguments:
        return given_arguments(self.call.arguments)

    @cached_property
    def values(self) -> set[str]:
        """Return every scalar in the arguments, as text."""
        return set(map(as_text, leaves(self.args)))

    @cached_property
    def refused(self) -> bool:
        return is_refusal(self.call)

    @cached_property
    def accepted(self) -> bool:
        """Return whether the tool accepted the call.

        An unclear reply is neither accepted nor refused.
        """
        return is_accepted(self.call)

    @cached_property
    def scope(self) -> dict[str, Json]:
        """Return the values and functions that a formula can use for this call."""
        return scope_of(self.args, self.conversation.context) | {"made_up": self._made_up}

    def was_shown(self, value: Json) -> bool:
        """Return whether the result of an earlier call held this value."""
        return self.conversation.first_shown.get(as_text(value), self.at) < self.at

    def _made_up(self, ids: Json) -> bool:
        said = Mentions(self.conversation.user_text, self.conversation.context.caller)
        return not all(self.was_shown(one) or one in said for one in leaves(ids))

    def introduces(self, value: Json) -> bool:
        """Return whether the conversation did not have this value before this call's result."""
        return self.conversation.first_seen.get(as_text(value), 2 * self.at + 1) > 2 * self.at


class Evidence:
    """The conversations to learn from, and their calls grouped by tool."""

    def __init__(self, conversations: Iterable[Conversation]) -> None:
        self.conversations = list(_without_earlier_turns(conversations))
        self.uses: dict[str, list[ToolUse]] = defaultdict(list)
        for conversation in self.conversations:
            for use in conversation.uses:
                self.uses[use.call.name].append(use)

    @cached_property
    def declared(self) -> dict[str, ToolDefinition]:
        return {tool.name: tool for one in reversed(self.conversations) for tool in one.tools}

    def accepted(self, tool: str) -> list[ToolUse]:
        return [use for use in self.uses[tool] if use.accepted]

    def with_results(self, tool: str) -> list[ToolUse]:
        """Return a tool's accepted calls that found something."""
        return [u for u in self.accepted(tool) if not found_nothing(u.call) and u.result != []]


def _without_earlier_turns(conversations: Iterable[Conversation]) -> Iterator[Conversation]:
    """Drop the turns whose calls a later turn of the same session repeats as its history."""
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
    """Return whether at least this share of the verdicts are true, and False if there are none.

    Production data changes between calls, so a few exceptions must not undo a rule.
    """
    found = list(map(bool, verdicts))
    return bool(found) and sum(found) >= share * len(found)


def arguments_of(uses: list[ToolUse]) -> list[str]:
    return list(dict.fromkeys(name for use in uses for name in use.args))


def possible_key_arguments(uses: list[ToolUse]) -> list[str]:
    """Return the arguments that every call gave as a string or an integer."""
    return [
        n for n in arguments_of(uses) if all(type(use.args.get(n)) in (str, int) for use in uses)
    ]


def usual_keys(values: list[dict[str, Json]], share: float = 0.5) -> list[str]:
    """Return the keys that at least this share of the mappings have."""
    counts = Counter(name for value in values for name in value)
    return [name for name, count in counts.items() if count >= share * len(values)]


@dataclass(frozen=True)
class Case:
    """An example for a formula to reproduce: a value, and what was known when it came about."""

    use: ToolUse
    scope: Scope
    value: Json
    earlier: Json = ABSENT
    """The value in the same place before the call."""

    def part(self, name: str) -> Self:
        """Return the case for one field of this case's value."""
        earlier = self.earlier.get(name, ABSENT) if isinstance(self.earlier, dict) else ABSENT
        value = self.value.get(name, ABSENT) if isinstance(self.value, dict) else ABSENT
        return replace(self, value=value, earlier=earlier)


def fits(template: Json, cases: list[Case]) -> bool:
    """Return whether a template reproduces the cases, with few or no exceptions."""
    return count_misses(template, cases) is not None


def count_misses(template: Json, cases: list[Case]) -> int | None:
    """Return how many cases a template gets wrong, or None if it gets too many wrong or none right.

    One in ten is allowed, because data also changes for reasons that the traces do not show.
    """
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
    """A value in a scope, and the path by which a formula can name it."""

    root: str
    path: tuple[str | int, ...]
    value: Json
    is_column: bool = False
    """Whether the value gathers one field from each item of a list."""

    @property
    def formula(self) -> str:
        return path_expression(self.root, self.path)

    @property
    def is_status(self) -> bool:
        """Return whether this is a field like `status` or `status.name`, but not an address's
        `state`.
        """
        steps = [step for step in self.path if isinstance(step, str)]
        named = steps[-2:] if self.name.lower() in ("name", "code", "value") else steps[-1:]
        is_region = isinstance(self.value, str) and len(self.value) == 2 and self.value.isupper()
        is_region = is_region or any("address" in words(step) for step in steps)
        return any(map(is_status, named)) and not is_region

    @property
    def is_plain(self) -> bool:
        """Return whether the value is near the top of its record, and not inside a list."""
        is_near = len(self.path) <= 2 + self.is_status
        return is_near and all(isinstance(step, str) for step in self.path)

    @property
    def name(self) -> str:
        return next((part for part in reversed(self.path) if isinstance(part, str)), "")


def places(scope: Scope, *roots: str, deepest: int = 4) -> Iterator[Place]:
    """Yield the values under these roots that a formula could name, the shallowest first."""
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
    """Return whether a key is the id of the record under it, and so is not a field name."""
    inner = mapping[name]
    return isinstance(inner, dict) and name in inner.values()


def evaluate_each(formula: str, scopes: Iterable[Scope]) -> list[Json]:
    """Evaluate a formula in each scope, skipping those that lack a value which it needs."""
    found = []
    for scope in scopes:
        with suppress(MissingValue):
            found.append(evaluate(formula, scope))
    return found


def never_held(condition: str, scopes: Iterable[Scope], at_least: int = 1) -> bool:
    """Return whether a condition could be evaluated this many times, and was always false."""
    verdicts = evaluate_each(condition, scopes)
    return len(verdicts) >= at_least and not any(verdicts)


def one_of_condition(formula: str, values: list[Json], negated: bool = False) -> str:
    """Return the condition that a formula equals one of these values, or with `negated`, none."""
    spelled = [repr(value) if isinstance(value, str) else as_text(value) for value in values]
    if len(values) == 1:
        return f"{formula} {'!=' if negated else '=='} {spelled[0]}"
    return f"{formula} {'not in' if negated else 'in'} [{', '.join(sorted(spelled))}]"


def unique(values: list[Json]) -> list[Json]:
    """Return the values without repeats, in order."""
    return list({repr(value): value for value in values}.values())
