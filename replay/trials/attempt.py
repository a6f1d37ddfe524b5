"""One agent's go at a task, as the environment saw it."""

import os
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Literal

from afterrun.collector.assembly import assemble
from afterrun.collector.attributes import text
from afterrun.collector.steps import Prices
from afterrun.model.grading import Episode
from afterrun.model.spans import Batch
from afterrun.model.transcript import Message, ToolCall, ToolDefinition, Transcript, calls_in
from afterrun.model.values import Json, resolve_path, split_path
from afterrun.replay.environment.environment import Answer
from afterrun.replay.simulators.records.expressions import look_up
from afterrun.replay.simulators.records.results import copy_statuses, mark_statuses
from afterrun.replay.tasks.task import Task, as_chat


@dataclass(frozen=True)
class Ending:
    """`outage` is a provider's fault and `broken` is ours; neither counts against the agent."""

    kind: Literal["answered", "crashed", "timed out", "outage", "broken"]
    text: str | None = None
    """The answer, or what went wrong."""


class Attempt:
    def __init__(self, task: Task, prices: Prices | None = None) -> None:
        self.task = task
        self.id = os.urandom(16).hex()  # an agent that seeds `random` repeats its trace ids
        self.started_at = datetime.now(UTC)
        self.duration_ms: float | None = None
        self.environment = task.environment()
        self.calls: list[ToolCall] = []
        self.messages = [Message("user", task.spec.input)]
        """The conversation up to the agent's last answer, with a message for each call."""
        self.first_gap: int | None = None
        self.estimates: list[Json] = []
        """The values in the environment's answers that it only guessed."""
        self.telemetry = Batch()
        self.user: Callable[[list[Message]], str | None] = self._recorded_user
        """From the conversation so far to the user's next message. None ends it."""
        self.user_cost_usd: float | None = 0.0
        self.user_waits_ms: list[float] = []
        """How long a simulated user took over each reply."""
        self.fault: Ending | None = None
        """Something of ours broke on the way, so the agent's own ending does not count."""
        self.warnings: list[str] = []
        self._prices = prices
        self._lock = threading.Lock()
        self._later_turns = iter(task.spec.turns)

    def call(self, name: str, arguments: dict[str, Json]) -> Answer:
        with self._lock:
            answer = self.environment.call(name, arguments)
            if answer.source == "gap" and self.first_gap is None:
                self.first_gap = len(self.calls)
            self.estimates += [_part(answer.result, path) for path in answer.estimated if path]
            call = ToolCall(name, arguments, answer.result, answer.error, True)
            if answer.source in ("state", "code"):
                call.status = "refused" if answer.refused else "ok"
            self._add(call)
            return answer

    def ran_for_real(self, call: ToolCall) -> None:
        with self._lock:
            self.environment.notice(call)
            self._add(call)

    def turned_down(self, call: ToolCall) -> None:
        """Of a call that was too malformed to reach a tool."""
        with self._lock:
            self.messages.append(Message("assistant", tool_calls=[call]))

    def briefing(self) -> dict[str, Json]:
        """The agent learns nothing of the seed, the graders or the reference."""
        return self.task.spec.model_dump(
            mode="json", include={"input", "history", "context", "now"}
        )

    def next_turn(self, answer: str | None) -> dict[str, Json]:
        """What the agent is called with after this answer. With no `input`, the trial is over."""
        reply = Message("assistant", answer)
        said = self.user([*self.messages, reply])
        with self._lock:
            if said is not None or self.fault:
                self.messages.append(reply)
            if said is None:
                return {"input": None}
            history = self.task.spec.history + as_chat(self.messages)
            self.messages.append(Message("user", said))
            self.environment.notice(said)
            return {"history": history, "input": said}

    @property
    def has_recorded_user(self) -> bool:
        return self.user == self._recorded_user

    def _recorded_user(self, _: list[Message]) -> str | None:
        return next(self._later_turns, None)

    def _add(self, call: ToolCall) -> None:
        self.calls.append(call)
        self.messages.append(Message("assistant", tool_calls=[call]))

    def take_telemetry(self, batch: Batch) -> None:
        self.telemetry.extend(batch)

    def rewound_to(self, length: int) -> "Attempt":
        """The same attempt, stopped after so many of its messages."""
        earlier, served = Attempt(self.task), set(map(id, self.calls))
        for message in self.messages[1:length]:
            call = message.tool_calls[0] if message.tool_calls else None
            if call is None or id(call) not in served:
                earlier.messages.append(message)
                if message.role == "user":
                    earlier.environment.notice(message.content or "")
            elif self.task.rules[call.name].real:
                earlier.ran_for_real(call)
            else:
                earlier.call(call.name, call.arguments)
        earlier.environment.close()
        return earlier

    def episode(self, answer: str | None, error: str | None = None) -> Episode:
        """`error` is why the agent crashed."""
        outcome, transcript = self.environment.outcome, self._transcript(answer, error)
        return Episode(transcript, lambda: outcome, self.task.reference_outcome)

    def _transcript(self, answer: str | None, error: str | None) -> Transcript:
        traced = assemble(self.id, self.telemetry, self._prices) or Transcript(self.id)
        messages = traced.messages
        if self.task.spec.turns or self.user_waits_ms or not self._tells_the_same_calls(traced):
            messages = self.messages
        self._settle_statuses(calls_in(messages))
        if answer is not None and (messages[-1].role, messages[-1].content) != (
            "assistant",
            answer,
        ):
            messages = [*messages, Message("assistant", answer)]
        return replace(
            traced,
            source="trial",
            started_at=self.started_at,
            duration_ms=self._agents_time(traced),
            tools=traced.tools or self._known_tools(),
            history=self.task.history,
            messages=messages,
            input=self.task.spec.input,
            final_message=answer,
            error=error,
            end_reason=traced.end_reason if traced.end_reason in ("length", "filtered") else None,
            calls_known=True,
            history_known=True,
            user_id=traced.user_id or text(self.task.spec.context, "user_id"),
            warnings=traced.warnings + self.warnings,
        )

    def _settle_statuses(self, told: list[ToolCall]) -> None:
        """The environment knows whether it refused. A recording is read as its trace was."""
        known = [call.status for call in self.calls]
        mark_statuses([self.calls], self.task.rules)
        for call, status in zip(self.calls, known, strict=True):
            call.status = status or call.status
        copy_statuses(self.calls, told)

    def _agents_time(self, traced: Transcript) -> float | None:
        # Spans end before the user's last reply.
        if traced.duration_ms:
            return max(0, traced.duration_ms - sum(self.user_waits_ms[:-1]))
        return self.duration_ms and max(0, self.duration_ms - sum(self.user_waits_ms))

    def _known_tools(self) -> list[ToolDefinition]:
        named = {name: ToolDefinition(name) for name in self.task.rules.tools}
        return list((named | {tool.name: tool for tool in self.task.spec.tools}).values())

    def _tells_the_same_calls(self, traced: Transcript) -> bool:
        """Spans may be missing or lack content, and then the environment's own record is better."""
        told = Counter(c.name for c in traced.tool_calls if c.answered and c.arguments is not None)
        return (
            traced.input is not None
            and bool(traced.messages)
            and Counter(call.name for call in self.calls) <= told
        )


def _part(value: Json, path: str) -> Json:
    with suppress(LookupError):
        return look_up(value, resolve_path(split_path(path), value))
    return None
