"""One agent's go at a task, as the environment saw it."""

import os
import threading
from collections import Counter
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Literal

from afterrun.collector.assembly import assemble
from afterrun.collector.attributes import text
from afterrun.collector.prices import Prices
from afterrun.model.grading import Episode
from afterrun.model.spans import Batch
from afterrun.model.transcript import Message, ToolCall, ToolDefinition, Transcript
from afterrun.model.values import Json
from afterrun.replay.environment import Answer
from afterrun.replay.task import Task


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
        self.first_gap: int | None = None
        self.telemetry = Batch()
        self._prices = prices
        self._lock = threading.Lock()

    def call(self, name: str, arguments: dict[str, Json]) -> Answer:
        with self._lock:
            answer = self.environment.call(name, arguments)
            if answer.source == "gap" and self.first_gap is None:
                self.first_gap = len(self.calls)
            self.calls.append(ToolCall(name, arguments, answer.result, answer.error, True))
            return answer

    def take_telemetry(self, batch: Batch) -> None:
        self.telemetry.extend(batch)

    def rewound_to(self, step: int) -> "Attempt":
        """The same attempt, stopped before one of its calls."""
        earlier = Attempt(self.task)
        for call in self.calls[:step]:
            earlier.call(call.name, call.arguments)
        return earlier

    def episode(self, answer: str | None) -> Episode:
        outcome = self.environment.outcome
        return Episode(self._transcript(answer), lambda: outcome)

    def _transcript(self, answer: str | None) -> Transcript:
        traced = assemble(self.id, self.telemetry, self._prices) or Transcript(self.id)
        messages = traced.messages
        if not self._tells_the_same_calls(traced):
            steps = [Message("assistant", tool_calls=[call]) for call in self.calls]
            messages = [Message("user", self.task.spec.input), *steps]
        if answer is not None and (messages[-1].role, messages[-1].content) != (
            "assistant",
            answer,
        ):
            messages = [*messages, Message("assistant", answer)]
        return replace(
            traced,
            source="trial",
            started_at=self.started_at,
            duration_ms=traced.duration_ms or self.duration_ms,
            tools=traced.tools or [ToolDefinition(name) for name in self.task.rules],
            history=self.task.history,
            messages=messages,
            input=self.task.spec.input,
            final_message=answer,
            calls_known=True,
            history_known=True,
            user_id=traced.user_id or text(self.task.spec.context, "user_id"),
        )

    def _tells_the_same_calls(self, traced: Transcript) -> bool:
        """Spans may be missing or lack content, and then the environment's own record is better."""
        told = Counter(c.name for c in traced.tool_calls if c.answered and c.arguments is not None)
        return (
            traced.input is not None
            and bool(traced.messages)
            and Counter(call.name for call in self.calls) <= told
        )
