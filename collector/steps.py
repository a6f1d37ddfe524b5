"""What a span means, in terms that are the same for every dialect."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import TypeVar

from afterrun.collector.exceptions import has_failed
from afterrun.collector.finish_reasons import Finish
from afterrun.collector.placeholders import Missing
from afterrun.model.spans import Batch, Span
from afterrun.model.transcript import ToolCall, ToolDefinition
from afterrun.model.values import Json


@dataclass(slots=True)
class ToolResult:
    value: Json
    call_id: str | None = None
    name: str | None = None
    failed: bool = False
    hidden: Missing | None = None
    """What stood in place of the value."""


@dataclass(slots=True)
class Said:
    """One message as a model received or produced it."""

    role: str
    text: str | None = None
    reasoning: str | None = None
    calls: list[ToolCall] = field(default_factory=list)
    results: list[ToolResult] = field(default_factory=list)
    hidden: Missing | None = None
    """What stood in place of its text, or of a part of that."""
    blank: bool = False
    """The sender shows that it was empty, as opposed to leaving its content out."""
    finish: Finish | None = None


@dataclass(slots=True)
class Usage:
    """`input` includes both cache counts, and `output` includes reasoning."""

    input: int | None = None
    output: int | None = None
    cache_read: int | None = None
    cache_write: int | None = None
    reasoning: int | None = None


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
    finish: Finish | None = None


@dataclass(slots=True)
class ToolRun:
    name: str
    call_id: str | None = None
    arguments: Json = None
    result: ToolResult | None = None
    error: str | None = None
    request_id: str | None = None
    """An id that the spans at both ends of a remote call share."""
    tools: list[ToolDefinition] = field(default_factory=list)


@dataclass(slots=True)
class AgentRun:
    """A span around an agent or a workflow."""

    name: str | None = None
    input: str | None = None
    output: str | None = None
    tools: list[ToolDefinition] = field(default_factory=list)
    opaque: ModelCall | None = None
    """The run's own account of its model use, for when no span inside it gives one."""


@dataclass(slots=True)
class Retrieval:
    query: str | None = None
    documents: Json = None


Step = ModelCall | ToolRun | AgentRun | Retrieval
StepT = TypeVar("StepT", bound=Step)


@dataclass(frozen=True, eq=False)
class Dialect:
    name: str
    read: Callable[[Span], Step | None]
    capture: str
    """What to set so that its sender includes the text of messages."""
    prefixes: tuple[str, ...]
    """How its attributes start. All others are the application's own."""
    metadata: tuple[str, ...] = ()
    """The attributes under which it passes on the application's own."""
    bare_attributes: bool = False
    """Its attributes have no prefix, so none of its spans' are taken for the application's."""
    prepare: Callable[[Batch], Batch] | None = None
    """Rewrites a whole trace before its spans are read."""
    signs: tuple[str, ...] = ("",)
    """A trace of bare spans is passed over unless a name or a key in it holds one of these."""


@dataclass(slots=True, eq=False)
class Placed:
    """A step, and where in the trace it stands."""

    span: Span
    step: Step
    dialect: Dialect
    agent: str | None = None
    within_tool: "Placed | None" = None
    within_model_call: "Placed | None" = None
    outermost: bool = False
    depth: int = 0
    """How many tool calls it ran inside of."""

    @property
    def failed(self) -> bool:
        return has_failed(self.span) or self.span.attributes.get("success") is False


def fill_in(step: StepT, other: StepT) -> None:
    """Completes a step from another account of the same thing."""
    for name in (item.name for item in fields(step)):
        own, found = getattr(step, name), getattr(other, name)
        if found is not None and (own in (None, [], {}) or (_is_void(own) and not _is_void(found))):
            setattr(step, name, found)


def _is_void(value: object) -> bool:
    if isinstance(value, Said):
        return not (value.text or value.calls or value.reasoning)
    return isinstance(value, ToolResult) and value.hidden is not None and not value.failed


def merged(call: ModelCall, *others: ModelCall) -> ModelCall:
    for other in others:
        fill_in(call, other)
    return call
