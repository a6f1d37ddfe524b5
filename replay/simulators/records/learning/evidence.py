"""Recorded calls, arranged for the learner."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise

from afterrun.model.tool_status import found_nothing, is_accepted, is_refusal
from afterrun.model.transcript import ToolCall, Transcript
from afterrun.model.values import Json, as_text, dump_json, leaves
from afterrun.replay.simulators.protocol import CallContext
from afterrun.replay.simulators.records.expressions import Arguments
from afterrun.replay.simulators.records.gaps import Mentions
from afterrun.replay.simulators.records.results import given_arguments, scope_of

Parts = dict[str, Json]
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
    def uses(self) -> "list[Use]":
        usable = [c for c in self.calls if c.answered and isinstance(c.arguments, dict)]
        return [Use(call, self, at) for at, call in enumerate(usable)]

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
class Use:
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
        self.conversations = list(_once_each(conversations))
        self.uses: dict[str, list[Use]] = defaultdict(list)
        for conversation in self.conversations:
            for use in conversation.uses:
                self.uses[use.call.name].append(use)

    def accepted(self, tool: str) -> list[Use]:
        return [use for use in self.uses[tool] if use.accepted]

    def fruitful(self, tool: str) -> list[Use]:
        return [u for u in self.accepted(tool) if not found_nothing(u.call) and u.result != []]


def _once_each(conversations: Iterable[Conversation]) -> Iterator[Conversation]:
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


def distinct(values: Iterable[Json]) -> int:
    return len(set(map(dump_json, values)))


def mostly(verdicts: Iterable[object], share: float = 0.9) -> bool:
    """Production data moves between calls, so a few exceptions must not undo a rule."""
    found = list(map(bool, verdicts))
    return bool(found) and sum(found) >= share * len(found)


def arguments_of(uses: list[Use]) -> list[str]:
    return list(dict.fromkeys(name for use in uses for name in use.args))


def required(uses: list[Use]) -> list[str]:
    """The arguments that could be a key."""
    return [
        n for n in arguments_of(uses) if all(type(use.args.get(n)) in (str, int) for use in uses)
    ]


def usual_keys(values: list[dict[str, Json]], share: float = 0.5) -> list[str]:
    counts = Counter(name for value in values for name in value)
    return [name for name, count in counts.items() if count >= share * len(values)]
