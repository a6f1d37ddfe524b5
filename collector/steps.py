"""What a span means, in terms that are the same for every dialect.

Token counts under their many names, with cache and reasoning each counted once.

What a model call cost: by the user's prices, else as reported, else by genai-prices' list.
"""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields
from datetime import UTC, datetime
from functools import lru_cache
from typing import TYPE_CHECKING, Any, TypeVar

from afterrun.collector.attributes import (
    FinishReason,
    Placeholder,
    count,
    has_failed,
    mapping,
    snake_case,
)
from afterrun.model.spans import Batch, Span
from afterrun.model.transcript import ToolCall, ToolDefinition
from afterrun.model.values import Json
from afterrun.project.settings import Price


@dataclass(slots=True)
class ToolResult:
    value: Json
    call_id: str | None = None
    name: str | None = None
    failed: bool = False
    hidden: Placeholder | None = None
    """What stood in place of the value."""


@dataclass(slots=True)
class RawMessage:
    """One message as a model received or produced it."""

    role: str
    text: str | None = None
    reasoning: str | None = None
    calls: list[ToolCall] = field(default_factory=list)
    results: list[ToolResult] = field(default_factory=list)
    hidden: Placeholder | None = None
    """What stood in place of its text, or of a part of that."""
    blank: bool = False
    """The sender shows that it was empty, as opposed to leaving its content out."""
    finish: FinishReason | None = None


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
    inputs: list[RawMessage] = field(default_factory=list)
    reply: RawMessage | None = None
    tools: list[ToolDefinition] = field(default_factory=list)
    settings: dict[str, Json] = field(default_factory=dict)
    usage: Usage | None = None
    cost_usd: float | None = None
    finish: FinishReason | None = None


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
class PlacedStep:
    """A step, and where in the trace it stands."""

    span: Span
    step: Step
    dialect: Dialect
    agent: str | None = None
    within_tool: "PlacedStep | None" = None
    within_model_call: "PlacedStep | None" = None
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
        if found is not None and (
            own in (None, [], {}) or (_lacks_content(own) and not _lacks_content(found))
        ):
            setattr(step, name, found)


def _lacks_content(value: object) -> bool:
    if isinstance(value, RawMessage):
        return not (value.text or value.calls or value.reasoning)
    return isinstance(value, ToolResult) and value.hidden is not None and not value.failed


def merge_calls(call: ModelCall, *others: ModelCall) -> ModelCall:
    for other in others:
        fill_in(call, other)
    return call


_INPUT = ("input_tokens", "prompt_tokens", "prompt", "input", "prompt_token_count")
_OUTPUT = ("output_tokens", "completion_tokens", "completion", "output", "candidates_token_count")
_TOTAL = ("total_tokens", "total", "total_token_count")
_CACHE_READ = (
    *("cache_read.input_tokens", "cache_read_input_tokens", "cache_read_tokens"),
    *("input_cached_tokens", "input_cache_read", "cached_input_tokens", "cached_tokens"),
    *("prompt_details.cache_read", "prompt_tokens_details.cached_tokens"),
    *("input_tokens_details.cached_tokens", "input_token_details.cache_read"),
    *("input_token_details.cache_read_tokens", "cached_content_token_count"),
    *("details.cache_read_tokens", "details.cache_read_input_tokens", "details.cached_tokens"),
)
_CACHE_WRITE = (
    *("cache_write.input_tokens", "cache_creation.input_tokens", "cache_creation_input_tokens"),
    *("cache_write_input_tokens", "cache_write_tokens", "cache_creation_tokens"),
    *("input_cache_creation", "prompt_details.cache_write", "input_token_details.cache_creation"),
    *("input_token_details.cache_write_tokens", "details.cache_write_tokens"),
    "details.cache_creation_input_tokens",
)
_REASONING = (
    *("reasoning.output_tokens", "reasoning_tokens", "output_reasoning_tokens", "output_reasoning"),
    *("completion_details.reasoning", "completion_tokens_details.reasoning_tokens"),
    *("output_tokens_details.reasoning_tokens", "output_token_details.reasoning"),
    *("output_token_details.reasoning_tokens", "details.reasoning_tokens"),
    *("details.thoughts_tokens", "thoughts_token_count"),
)


def read_usage(
    counts: Json, cache_apart: bool = False, reasoning_apart: bool = False
) -> Usage | None:
    """The flags say what this sender usually means. A reported total overrules them."""
    flat = _flattened(mapping(counts))
    input, output = count(flat, *_INPUT), count(flat, *_OUTPUT)
    if input is None or output is None or len(flat) == 2:
        return None if input is None and output is None else Usage(input, output)
    total = count(flat, *_TOTAL)
    read, write, thought = (count(flat, *n) for n in (_CACHE_READ, _CACHE_WRITE, _REASONING))
    cached, reasoning = (read or 0) + (write or 0), thought or 0

    usual = (cache_apart, reasoning_apart or "thoughts_token_count" in flat)
    readings = [usual, (False, False), (True, False), (False, True), (True, True)]
    fitting = [(c, r) for c, r in readings if input + output + c * cached + r * reasoning == total]
    cache_apart, reasoning_apart = fitting[0] if fitting else usual
    # A part cannot be larger than the whole that includes it.
    input += cached * (cache_apart or cached > input)
    output += reasoning * (reasoning_apart or reasoning > output)
    return Usage(input, output, read, write, thought)


def _flattened(counts: dict[str, Json]) -> dict[str, Json]:
    flat: dict[str, Json] = {}
    for key, value in counts.items():
        if isinstance(value, dict):
            flat |= {snake_case(f"{key}.{name}"): item for name, item in value.items()}
        else:
            flat[snake_case(key)] = value
    return flat


if TYPE_CHECKING:
    from genai_prices.types import ModelInfo

Prices = Mapping[str, Price]

_RATES = ("input_mtok", "output_mtok", "cache_read_mtok", "cache_write_mtok", "requests_kcount")


def cost_of(call: ModelCall, at: datetime | None, prices: Prices) -> float | None:
    used = call.usage
    if not call.model or not used or used.input is None or used.output is None:
        return call.cost_usd
    names = _model_spellings(call.model[:200])
    own = {name.lower(): price for name, price in prices.items()}
    if own and (price := next((own[name] for name in names if name in own), None)):
        return _cost(used, price.input, price.output, price.cache_read, price.cache_write)
    if call.cost_usd is not None or not (
        model := _listed_model(names, (call.provider or "")[:200])
    ):
        return call.cost_usd
    # The list's own calculation takes as long as all the rest of reading a trace.
    rates = vars(model.get_prices(at or datetime.now(UTC)))
    *of_tokens, of_1000_calls = [_rate(rates.get(name), used.input) for name in _RATES]
    return _cost(used, *of_tokens) + (of_1000_calls or 0) / 1000


def _cost(used: Usage, *rates: float | None) -> float:
    """Cached tokens cost as much as other input unless they have a rate."""
    of_input, of_output, of_read, of_write = rates
    read = 0 if of_read is None else used.cache_read or 0
    write = 0 if of_write is None else used.cache_write or 0
    return (
        ((used.input or 0) - read - write) * (of_input or 0)
        + (used.output or 0) * (of_output or 0)
        + read * (of_read or 0)
        + write * (of_write or 0)
    ) / 1e6


def _rate(listed: Any, input_tokens: int) -> float | None:
    """Past the start of a tier, all of a call's tokens have that tier's rate."""
    if hasattr(listed, "tiers"):
        reached = [tier.price for tier in listed.tiers if input_tokens > tier.start]
        listed = reached[-1] if reached else listed.base
    return None if listed is None else float(listed)


@lru_cache(maxsize=1024)
def _model_spellings(model: str) -> tuple[str, ...]:
    """From the name as sent to the name without its route, region, vendor and date."""
    routed = model.lower().rpartition("/")[2]
    plain = re.sub(r"^([a-z-]+\.){1,2}(?=[a-z])", "", routed)
    undated = re.sub(r"[-@]\d{4}-?\d{2}-?\d{2}.*|-v\d+:\d+$", "", plain)
    return tuple(dict.fromkeys([model.lower(), routed, plain, undated]))


@lru_cache(maxsize=1024)
def _listed_model(names: tuple[str, ...], provider: str) -> "ModelInfo | None":
    import genai_prices  # half a second, which commands that price nothing should not pay

    for name in names:
        # The provider names the client's API, which may front any model.
        for provider_id in dict.fromkeys([provider or None, None]):
            with suppress(LookupError, ValueError):
                tokens = genai_prices.Usage(input_tokens=1, output_tokens=1)
                return genai_prices.calc_price(tokens, name, provider_id=provider_id).model
    return None
