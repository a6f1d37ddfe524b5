"""What a simulator is: the protocol, the types in its signatures, and a helper for its outcome.

A simulator stands in for some of an agent's tools. It answers only what it can justify, the same
seed and calls give the same answers, and an effect that it cannot model is unknown, never empty.
"""

import re
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any, Literal, Protocol

from pydantic_core import to_jsonable_python

from afterrun.errors import AfterrunError
from afterrun.model.outcome import Effect, Outcome, Record, RecordId, RecordWrite, Tables, Write
from afterrun.model.transcript import ToolCall, Transcript
from afterrun.model.values import Json, dump_json

RECORDS_SIMULATOR = "records"
"""The name of the simulator that gets a task's `seed`, and every tool that no other claims."""

Source = Literal["state", "recorded", "code", "gap"]

_TENANT = re.compile(r"(^|[._])(tenant|org|organi[sz]ation|workspace)([._]?id)?$", re.IGNORECASE)


@dataclass(frozen=True)
class CallContext:
    """Who the agent is acting for, and when."""

    caller: dict[str, Json] = field(default_factory=dict)
    """The user's id and tenant, as under `context` in a task."""
    now: datetime | None = None
    may_run: bool = field(default=False, compare=False)
    """Whether a simulator may run programs in the sandbox, as only a task's environment does."""

    @classmethod
    def of(cls, transcript: Transcript) -> "CallContext":
        user = {"user_id": transcript.user_id} if transcript.user_id else {}
        tenant = {key: v for key, v in transcript.attributes.items() if _TENANT.search(key)}
        return cls(user | tenant, transcript.started_at)


@dataclass(slots=True)
class Call(ToolCall):
    """A tool call, with its position among the calls to all simulators."""

    step: int = 0
    origin: ToolCall | None = field(default=None, compare=False, repr=False)
    """The call that the agent made, if this one is a translation of it."""
    problem: str | None = None
    """Why that call could not be translated, so that this one is just a renamed copy."""
    accepted: bool = False
    """Whether the real result said that the call worked, in a part that this one lacks."""

    @classmethod
    def of(cls, call: ToolCall, step: int) -> "Call":
        if isinstance(call, Call):
            return replace(call, step=step)
        name, arguments, status = call.name, call.arguments, call.status
        return cls(
            name, arguments, call.result, call.error, call.answered, status=status, step=step
        )


@dataclass(frozen=True)
class Answer:
    """What the agent gets for one tool call."""

    result: Json = None
    error: str | None = None
    """The tool's refusal. For a gap, it says why there is no answer and what to add."""
    source: Source = "state"
    estimated: list[str] = field(default_factory=list)
    """Dotted paths to the parts of the result that are guesses. The empty path is all of it."""
    refused: bool = False
    """Whether the tool refused, by its `error` or by a result that says so."""


class Simulator(Protocol):
    """Stands in for some tools, and keeps the state that they act on.

    A trial uses `start`, `call` and `outcome`. Live grading uses `recover_seed`, `start`,
    `observe` and `outcome`, and `promote` uses `recover_seed`. All of them end with `close`.
    Except in `notice`, a simulator is given only the calls to its own tools.
    """

    tools: frozenset[str]
    """The names of the tools that it claims. No two simulators may claim the same one."""

    def recover_seed(
        self, history: list[ToolCall], calls: list[ToolCall], context: CallContext
    ) -> Json:
        """Return the state after the recorded `history` and before `calls`, as they show it."""

    def start(self, seed: Json, context: CallContext) -> None:
        """Set up fresh state from a seed, without changing it. A task with no seed gives None."""

    def call(self, call: Call) -> Answer:
        """Answer a call and apply its effect, or report a gap."""

    def observe(self, call: Call) -> None:
        """Apply a call that really happened. Believe its result, and cause no real effect."""

    def notice(self, event: Call | str) -> None:
        """Take note of a user's later message, or of a call that something else answered.

        Either may name an id, which the agent has then not made up. A gap is not `answered`.
        """

    def outcome(self) -> Outcome:
        """Return the state so far as tables, with the writes that led to it."""

    def close(self) -> None:
        """Release what `start` acquired. It may be called twice, or without `start`."""


def tool_owners(simulators: Mapping[str, Simulator]) -> dict[str, str]:
    """Return the name of each claimed tool's simulator. Raise if two claim the same tool."""
    owners: dict[str, str] = {}
    for name, simulator in simulators.items():
        for tool in sorted(simulator.tools):
            if owners.setdefault(tool, name) != name:
                raise AfterrunError(
                    f"the simulators {owners[tool]} and {name} both claim the tool {tool}. "
                    "Take it out of the `tools` of one."
                )
    return owners


def unknown_outcome(reason: str) -> Outcome:
    """Return an outcome that raises Unknown with this reason whenever it is read."""
    return Outcome(_hidden_by=reason, _comparable=False)


def as_json(value: Json) -> Json:
    """Return a value from the user's code as plain JSON data."""
    return to_jsonable_python(value, fallback=str, inf_nan_mode="strings")


def as_tables(value: Any, demand: str) -> Tables:
    """Return a value as tables, or raise a TypeError that starts with `demand`."""
    tables = as_json(value)
    if not isinstance(tables, dict) or not all(
        isinstance(rows, dict) and all(isinstance(row, dict) for row in rows.values())
        for rows in tables.values()
    ):
        raise TypeError(f"{demand} {{table: {{key: record}}}}")
    return tables


class TrackedTables:
    """Tables of records by key, which remember each write and so can give an outcome.

    The seed has the form `{table: {key: record}}`. Records are copied on the way in and out, so
    only `put` and `delete` change them.
    """

    def __init__(self, seed: Tables | None = None) -> None:
        self._seed = as_tables(seed or {}, "the seed of TrackedTables must be")
        self._tables = {table: dict(rows) for table, rows in self._seed.items()}
        self._effects: dict[RecordId, Effect] = {}
        self._writes: dict[int, Write] = {}
        self._log: list[str] = []

    def get(self, table: str, key: str) -> Record | None:
        """Return a record as it is now, or None if the tables do not hold it."""
        return deepcopy(self._tables.get(table, {}).get(key))

    def rows(self, table: str) -> dict[str, Record]:
        """Return a table's records by key, as they are now."""
        return deepcopy(self._tables.get(table, {}))

    def put(self, call: Call, table: str, key: str, record: Record) -> None:
        """Store a whole record as the effect of a call. A new key counts as a created record."""
        if not isinstance(key, str) or not isinstance(record, dict):
            raise TypeError("a key must be text, and a record a dictionary")
        self._write(call, table, key, as_json(record))

    def delete(self, call: Call, table: str, key: str) -> None:
        """Remove a record as the effect of a call. Raise KeyError if there is none."""
        self._write(call, table, key, None)

    def outcome(self) -> Outcome:
        """Return the state so far, with the changes and the writes that led to it."""
        return Outcome(self._seed, dict(self._effects), _calls=tuple(self._log))

    def _write(self, call: Call, table: str, key: str, after: Record | None) -> None:
        rows = self._tables.setdefault(table, {})
        before = rows.get(key)
        if after is None:
            del rows[key]
        else:
            rows[key] = after
        write = Write(call.name, deepcopy(call.arguments), call.step)
        old, new = before or {}, after or {}
        fields = frozenset(n for n in old | new if (n in old, old.get(n)) != (n in new, new.get(n)))
        # An outcome lists a call once, however many records it wrote.
        touch = RecordWrite(self._writes.setdefault(call.step, write), fields)
        effect = self._effects.get((table, key), Effect(before, before))
        self._effects[table, key] = replace(effect, after=after, touches=(*effect.touches, touch))
        self._log.append(dump_json([table, key, after]))
