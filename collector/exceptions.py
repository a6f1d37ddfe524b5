"""What a span raised, and whether that was a fault. Frameworks also raise to pause or hand off."""

import re
from dataclasses import dataclass
from typing import Literal

from afterrun.collector.attributes import text
from afterrun.model.provider_errors import classify_error_text
from afterrun.model.spans import STATUS_ERROR, Span

Signal = Literal["paused", "cancelled", "handed off", "unknown"]
"""Why a span stopped, where that is no fault, or may be none."""

_LONGEST = 1000
_TRACEBACK = "Traceback (most recent call last)"
_REPR = re.compile(r"([A-Z]\w*)\((.*)\)", re.DOTALL)
_QUOTED = re.compile(r"(['\"])(.*)\1", re.DOTALL)
# The OpenAI Agents SDK's instrumentation puts words of its own around the message.
_WRAPPED = re.compile(r"Error [a-z ]+: \{'error': (['\"])(.*)\1\}", re.DOTALL)
_NAMED = re.compile(r"(?:\w+\.)*([A-Z][a-z]*[A-Z]\w*)(?::(?: |$)(.*))?", re.DOTALL)

_SIGNALS: dict[Signal, str] = {
    "paused": "GraphInterrupt NodeInterrupt GraphDrained ApprovalRequired CallDeferred "
    "InterruptException HumanFeedbackPending WaitingForEvent",
    "cancelled": "CancelledError GeneratorExit KeyboardInterrupt RunCancelled ClientDisconnect "
    "AbortError APIUserAbortError ResponseAborted CancellationException OperationCanceledException "
    "InputGuardrailTripwireTriggered OutputGuardrailTripwireTriggered",
    "handed off": "ParentCommand Command",
}
_BY_TYPE = {name: signal for signal, names in _SIGNALS.items() for name in names.split()}
# An application's own exception. Its name is only a hint.
_MAY_PAUSE = re.compile(
    r"(?:Approval|Confirmation|(?:Human|User)Input|HumanReview)(?:Required|Needed|Pending)"
    r"|(?:Needs|Awaiting|Pending|Requires)(?:Human)?(?:Approval|Confirmation)|(?:Run|Agent)Paused"
)
# Langfuse and the OpenAI Agents SDK's instrumentation give no type, and Go has none.
_BY_OPENING: dict[Signal, tuple[str, ...]] = {
    "paused": ("(Interrupt(value=", "[Interrupt(value="),
    "cancelled": ("Function span cancelled", "Guardrail tripwire triggered", "context canceled"),
}

# What is left of an outage where a sender drops the exception's type, or its message.
_BARE_OUTAGE = re.compile(
    r"Request timed out|Connection error|(?i:overloaded|timeout)$|(408|429|5\d\d)\b|TimeoutError"
    r"|(ModelOverloaded|ServiceUnavailable|Timeout)(Error)?(:|$)"
)
_PROVIDERS = ("openai.", "anthropic.", "litellm.", "google.genai.", "pydantic_ai.exceptions.Model")


@dataclass(frozen=True)
class Raised:
    type: str | None
    message: str
    by_provider: bool = False
    """Its type belongs to a model's client library."""

    def __str__(self) -> str:
        words = ": ".join(filter(None, [self.type, self.message]))
        return words[:_LONGEST] or "an error with no message"

    @property
    def signal(self) -> Signal | None:
        by_opening = (s for s, starts in _BY_OPENING.items() if self.message.startswith(starts))
        by_name: Signal | None = "unknown" if _MAY_PAUSE.search(self.type or "") else None
        return _BY_TYPE.get(self.type or "") or next(by_opening, by_name)

    @property
    def is_outage(self) -> bool:
        return self.by_provider and self.is_transient

    @property
    def is_transient(self) -> bool:
        """Of a model call: a throttle, a timeout or a server's fault, but no bad key or bill."""
        trouble = classify_error_text(str(self), is_from_model=True)
        return trouble == "outage" if trouble else bool(_BARE_OUTAGE.match(str(self)))


def has_failed(span: Span) -> bool:
    attributes = span.attributes
    return (
        span.status_code == STATUS_ERROR
        or bool(attributes.get("error.type"))
        or attributes.get("langfuse.observation.level") == "ERROR"
    )


def raised_in(span: Span) -> Raised | None:
    """The span's last exception, or what its status says. The span may have handled it."""
    events = [event.attributes for event in span.events if event.name == "exception"]
    event = events[-1] if events else {}
    stated = span.status_message or text(span.attributes, "langfuse.observation.status_message")
    if not (events or stated or has_failed(span)):
        return None
    full_type = text(event, "exception.type") or text(span.attributes, "error.type") or ""
    return read_exception(text(event, "exception.message") or stated or "", full_type)


def read_exception(message: str, full_type: str = "") -> Raised:
    name, message = full_type.rpartition(".")[2] or None, _without_traceback(message)
    by_provider = (full_type or message).startswith(_PROVIDERS)
    # LangSmith calls every exception `Exception`, and puts its repr in the message.
    named = _REPR.fullmatch(message) or _NAMED.fullmatch(message)
    if named and name in (None, "Exception", "Error", "_OTHER", named[1]):
        name, message = named[1], named[2] or ""
        if named.re is _REPR and name != "KeyError" and (inside := _QUOTED.fullmatch(message)):
            message = inside[2]
    elif wrapped := _WRAPPED.fullmatch(message):
        message = wrapped[2]
    return Raised(name, message, by_provider)


def signal_in(span: Span) -> Signal | None:
    attributes = span.attributes
    if "pydantic_ai.tool.deferral.name" in attributes:
        return "paused"
    if "strands.cancellation.type" in attributes:
        return "cancelled"
    if any(event.attributes.get("finish_reason") == "interrupt" for event in span.events):
        return "paused"  # Strands
    if attributes.get("http.response.status_code") == 499:  # the client closed the request
        return "cancelled"
    if attributes.get("langfuse.observation.status_message") == "" and not span.events:
        # Langfuse gives only an exception's message, and a cancellation has none.
        return "unknown" if has_failed(span) else None
    raised = raised_in(span)
    return raised.signal if raised else None


def _without_traceback(message: str) -> str:
    before, _, traceback = message.partition(_TRACEBACK)
    return (before.strip() or traceback.strip().rpartition("\n")[2])[: 2 * _LONGEST]
