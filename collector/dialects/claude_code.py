"""Reads Claude Code and the Claude Agent SDK: spans for the structure, log events for most content.

Their spans are optional, so `prepare` makes one for each log event that has none.
"""

from dataclasses import replace

from afterrun.collector.attributes import (
    error_message,
    first,
    mapping,
    number,
    text,
    unless_placeholder,
)
from afterrun.collector.messages import (
    read_arguments,
    read_request,
    read_response,
    read_result,
)
from afterrun.collector.steps import (
    AgentRun,
    Dialect,
    ModelCall,
    RawMessage,
    Step,
    ToolRun,
    merge_calls,
    read_usage,
)
from afterrun.model.spans import Attributes, Batch, LogRecord, Span

SPAN_PREFIX = "claude_code."

_TURN, _REQUEST, _TOOL = (SPAN_PREFIX + n for n in ("interaction", "llm_request", "tool"))
_SPAN_OF_EVENT = {
    "user_prompt": _TURN,
    **dict.fromkeys(("api_request", "api_error", "assistant_response"), _REQUEST),
    **dict.fromkeys(("api_request_body", "api_response_body"), _REQUEST),
    **dict.fromkeys(("tool_result", "tool_decision"), _TOOL),
}
_ID_OF = {_REQUEST: "request_id", _TOOL: "tool_use_id"}


def _event_kind(log: LogRecord) -> str | None:
    event = log.event
    is_ours = "prompt.id" in event.attributes or "claude_code." in f"{event.name} {event.body}"[:80]
    return event.name.removeprefix("claude_code.") if is_ours else None


def join_keys(record: Span | LogRecord) -> list[str]:
    """Return the keys that tie log events with no trace id to their spans."""
    is_ours = (
        record.name.startswith(SPAN_PREFIX) if isinstance(record, Span) else _event_kind(record)
    )
    attributes = record.attributes if isinstance(record, Span) else record.event.attributes
    names = ("prompt.id", *_ID_OF.values()) if is_ours else ()
    return [f"{name} {found}" for name in names if (found := text(attributes, name))]


def prepare(trace: Batch) -> Batch:
    """Return the trace with its log events merged into spans."""
    logs = [log for log in trace.logs if _event_kind(log) in _SPAN_OF_EVENT]
    if not logs and not any(span.name == _TOOL for span in trace.spans):
        return trace
    merger = _EventMerger([replace(span, events=list(span.events)) for span in trace.spans])
    for log in logs:
        merger.add(log)
    return Batch(merger.finished(), [log for log in trace.logs if _event_kind(log) is None])


class _EventMerger:
    """Moves each log event's attributes onto the span that it describes."""

    def __init__(self, spans: list[Span]) -> None:
        self._spans = spans
        self._turn = next((span for span in spans if span.name == _TURN), None)
        self._traced = bool(spans)
        self._by_id = {
            (span.name, text(span.attributes, _ID_OF[span.name])): span
            for span in sorted(spans, key=lambda span: span.start_ns)
            if span.name in _ID_OF
        }
        self._request_bodies: list[Attributes] = []

    def add(self, log: LogRecord) -> None:
        kind, details = _event_kind(log) or "", dict(log.event.attributes)
        if kind == "api_request_body":  # it names no request, so it goes with the next one
            self._request_bodies.append({"request_body": details.get("body")})
            return
        span = self._span_for(_SPAN_OF_EVENT[kind], log)
        if span is None:
            return
        if kind == "api_error":
            details["success"] = False
        if span.name == _REQUEST and self._request_bodies and "request_body" not in span.attributes:
            details |= self._request_bodies.pop(0)
        span.attributes = details | span.attributes

    def finished(self) -> list[Span]:
        by_id = {span.span_id: span for span in self._spans}
        for span in self._spans:  # only the span inside a tool's says how the call ended
            tool = by_id.get(span.parent_span_id or "")
            if tool and span.name.startswith(f"{_TOOL}."):
                details = {k: span.attributes.get(k) for k in ("success", "error", "decision")}
                details["error"] = details["error"] or error_message(span)
                tool.attributes = tool.attributes | {
                    k: v for k, v in details.items() if v is not None
                }
        return self._spans

    def _span_for(self, name: str, log: LogRecord) -> Span | None:
        if name == _TURN:
            self._turn = self._turn or self._new_span(name, log)
            return self._turn
        key = (name, text(log.event.attributes, _ID_OF[name]))
        if key[1] is None:  # older releases send no ids, so time has to decide
            began = [s for s in self._spans if s.name == name and s.start_ns <= log.event.time_ns]
            if self._traced or _event_kind(log) in ("assistant_response", "api_response_body"):
                return max(began, key=lambda span: span.start_ns, default=None)
            return None if _event_kind(log) == "tool_decision" else self._new_span(name, log)
        if key not in self._by_id:
            self._by_id[key] = self._new_span(name, log)
        return self._by_id[key]

    def _new_span(self, name: str, log: LogRecord) -> Span:
        at, parent = log.event.time_ns, self._turn.span_id if self._turn else None
        span_id = f"{len(self._spans):016x}"
        # A request is logged when its stream ends, which can be after its first tool has begun.
        took = number(log.event.attributes, "duration_ms") if name == _REQUEST else None
        start = max(at - int((took or 0) * 1e6), 0)
        span = Span(log.trace_id or "", span_id, parent, name, start, at, resource=log.resource)
        self._spans.append(span)
        return span


def read(span: Span) -> Step | None:
    attributes = span.attributes
    if span.name == _TURN:
        return AgentRun(input=unless_placeholder(text(attributes, "user_prompt", "prompt")))
    if span.name == _REQUEST:
        return _model_call(attributes)
    if span.name != _TOOL:
        return None
    outputs = [event.attributes for event in span.events if event.name == "tool.output"]
    result = read_result(first(outputs[0], "output", "content", "diff")) if outputs else None
    failed = attributes.get("success") in (False, "false") or attributes.get("decision") == "reject"
    return ToolRun(
        name=_tool_name(attributes) or span.name,
        call_id=text(attributes, "tool_use_id"),
        arguments=read_arguments(attributes.get("tool_input")),
        result=result,
        error=text(attributes, "error")
        or ("rejected or failed" if failed else error_message(span)),
    )


def _tool_name(attributes: Attributes) -> str | None:
    """Return a tool's name as the model knows it. Log events call every MCP tool `mcp_tool`."""
    name, details = text(attributes, "tool_name"), mapping(attributes.get("tool_parameters"))
    server, tool = text(details, "mcp_server_name"), text(details, "mcp_tool_name")
    return f"mcp__{server}__{tool}" if name == "mcp_tool" and server and tool else name


def _model_call(attributes: Attributes) -> ModelCall:
    stated = ModelCall(
        model=text(attributes, "model"),
        provider="anthropic",
        usage=read_usage(attributes, cache_apart=True),
        cost_usd=number(attributes, "cost_usd"),
    )
    # Only a reply's text is logged, so one that just calls tools leaves nothing.
    answer = unless_placeholder(text(attributes, "response", "response.model_output"))
    silent = attributes.get("stop_reason") == "tool_use" or attributes.get("success") is False
    logged = ModelCall(reply=RawMessage("assistant", answer) if answer or silent else None)
    body, request = attributes.get("body"), attributes.get("request_body")
    return merge_calls(stated, read_response(body), read_request(request), logged)


DIALECT = Dialect(
    "claude-code",
    read,
    "set OTEL_LOGS_EXPORTER=otlp, and set OTEL_LOG_USER_PROMPTS, OTEL_LOG_ASSISTANT_RESPONSES, "
    "OTEL_LOG_TOOL_DETAILS, OTEL_LOG_TOOL_CONTENT and OTEL_LOG_RAW_API_BODIES to 1",
    prefixes=("claude_code.",),
    prepare=prepare,
    bare_attributes=True,
    signs=("claude_code.",),
)
