"""The GenAI conventions up to 1.36: messages in span events or in log records."""

from afterrun.collector.attributes import error_message, first, mapping, sequence, text
from afterrun.collector.dialects.genai import CAPTURE, operation
from afterrun.collector.messages import (
    read_arguments,
    read_message,
    read_request,
    read_response,
    read_result,
)
from afterrun.collector.steps import Dialect, ModelCall, RawMessage, Step, ToolRun, merge_calls
from afterrun.model.spans import Event, Span
from afterrun.model.values import Json, decoded

_ROLES = {f"gen_ai.{role}.message": role for role in ("system", "user", "assistant", "tool")}
_CHOICE = "gen_ai.choice"


def read(span: Span) -> Step | None:
    events = [(event.name, _payload(event)) for event in span.events]
    # Early pydantic-ai put the same events into one attribute.
    events += [
        (text(e, "event.name") or "", e)
        for e in map(mapping, sequence(span.attributes.get("events")))
    ]
    inputs = [(_ROLES[name], payload) for name, payload in events if name in _ROLES]
    choices = [payload for name, payload in events if name == _CHOICE and not payload.get("index")]
    if operation(span) == "execute_tool" and (inputs or choices):
        return _tool_run(span, inputs[0][1] if inputs else {}, choices[0] if choices else {})
    if operation(span) != "chat":
        return None
    whole = {
        key: value for _, payload in events for key, value in payload.items()
    } | span.attributes
    if not (inputs or choices or whole.keys() & {"gen_ai.prompt", "gen_ai.completion"}):
        return None
    call = ModelCall(
        inputs=[read_message({"role": role} | payload, role) for role, payload in inputs],
        reply=_reply(choices[0])
        if choices
        else read_response(whole.get("gen_ai.completion")).reply,
    )
    return merge_calls(call, read_request(whole.get("gen_ai.prompt")))


def _payload(event: Event) -> dict[str, Json]:
    carried = mapping(event.body) or mapping(event.attributes.get("gen_ai.event.content"))
    return carried or ({"content": event.body} if event.body else event.attributes)


def _reply(choice: dict[str, Json]) -> RawMessage:
    message = decoded(first(choice, "message", "content"))
    if message in (None, []):
        message = {} if message is None else {"content": []}
    elif not isinstance(message, dict):
        message = {"content": first(choice, "message", "content")}
    # The convention has the calls beside the message, and its examples inside it.
    beside = {key: choice.get(key) for key in ("tool_calls", "finish_reason")}
    return read_message({"role": "assistant"} | beside | message, "assistant")


def _tool_run(span: Span, asked: dict[str, Json], choice: dict[str, Json]) -> ToolRun:
    """Strands reuses the message events on a tool's span, for its arguments and its result."""
    result = read_result(choice.get("message"))
    return ToolRun(
        name=text(span.attributes, "gen_ai.tool.name") or span.name,
        arguments=read_arguments(asked.get("content")),
        result=result,
        error=error_message(span, result and result.value),
    )


DIALECT = Dialect(
    "genai-events",
    read,
    CAPTURE,
    prefixes=("events", "all_messages_events"),
    signs=(" events ", "gen_ai.prompt", "gen_ai.completion"),
)
