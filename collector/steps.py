"""What a span means, in terms that are the same for every dialect."""

from dataclasses import dataclass, field, fields
from typing import TypeVar

from afterrun.model.transcript import ToolCall, ToolDefinition
from afterrun.model.values import Json


@dataclass(slots=True)
class ToolResult:
    value: Json
    call_id: str | None = None
    name: str | None = None
    failed: bool = False


@dataclass(slots=True)
class Said:
    """One message as a model received or produced it."""

    role: str
    text: str | None = None
    reasoning: str | None = None
    calls: list[ToolCall] = field(default_factory=list)
    results: list[ToolResult] = field(default_factory=list)


@dataclass(slots=True)
class Usage:
    """`input` includes both cache counts, and `output` includes reasoning."""

    input: int | None = None
    output: int | None = None
    cache_read: int | None = None
    cache_write: int | None = None


@dataclass(slots=True)
class ModelCall:
    model: str | None = None
    provider: str | None = None
    response_id: str | None = None
    inputs: list[Said] = field(default_factory=list)
    reply: Said | None = None
    tools: list[ToolDefinition] = field(default_factory=list)
    settings: dict[str, Json] = field(default_factory=dict)
    usage: Usage | None = None
    cost_usd: float | None = None


@dataclass(slots=True)
class ToolRun:
    name: str
    call_id: str | None = None
    arguments: Json = None
    result: ToolResult | None = None
    error: str | None = None
    tools: list[ToolDefinition] = field(default_factory=list)


@dataclass(slots=True)
class AgentRun:
    """A span around an agent or a workflow."""

    name: str | None = None
    input: str | None = None
    output: str | None = None
    tools: list[ToolDefinition] = field(default_factory=list)


Step = ModelCall | ToolRun | AgentRun
StepT = TypeVar("StepT", bound=Step)


def fill_in(step: StepT, other: StepT) -> None:
    """Completes a step from another account of the same thing."""
    for name in (item.name for item in fields(step)):
        if getattr(step, name) in (None, [], {}) and getattr(other, name) is not None:
            setattr(step, name, getattr(other, name))
