"""Messages in the shapes that model providers and frameworks use.

Dialects differ in where they put messages much more than in how messages look, so they share this.
"""

import ast
import warnings
from contextlib import suppress

from pydantic_core import from_json

from afterrun.collector.attributes import first, mapping, sequence, text
from afterrun.collector.steps import Said, ToolResult
from afterrun.model.transcript import ToolCall, ToolDefinition
from afterrun.model.values import Json, as_text, decoded, dump_json, encodable, parse_json

# The role of the mark left where a length limit cut a list of messages.
CUT = "<cut>"

_ROLES = {
    "human": "user",
    "ai": "assistant",
    "model": "assistant",
    "developer": "system",
    "function": "tool",
}
_TEXT = {"text", "input_text", "output_text", "refusal"}
_REASONING = {"reasoning", "thinking", "redacted_thinking"}
_CALL = {"tool_call", "tool_use", "function_call", "server_tool_call"}
_RESULT = {"tool_call_response", "tool_result", "function_call_output", "server_tool_call_response"}
_MEDIA = {"blob", "uri", "file", "image", "image_url", "input_image", "audio", "input_audio"}
_MAX_REPR = 200_000


def read_messages(value: Json, role: str = "user") -> list[Said]:
    """`role` is for messages that name none."""
    if isinstance(value, str):
        parsed = decoded(value)
        if is_cut(parsed):
            return [*read_messages(_whole_items(value), role), Said(CUT)]
        return (
            read_messages(parsed, role) if isinstance(parsed, dict | list) else [Said(role, value)]
        )
    if isinstance(value, list):
        return [said for item in value for said in read_messages(item, role)]
    if isinstance(value, dict):
        return [read_message(value, role)]
    return [] if value is None else [Said(role, as_text(value))]


def read_reply(messages: list[Said]) -> Said | None:
    """One reply from the items that a model produced for it."""
    if not messages or messages[-1].role == CUT:
        return None
    reply = Said("assistant")
    for said in messages:
        reply.text = _joined(reply.text, said.text)
        reply.reasoning = _joined(reply.reasoning, said.reasoning)
        reply.calls += said.calls
        reply.results += said.results
    return reply


def read_message(message: dict[str, Json], role: str) -> Said:
    named = (text(message, "role") or role).lower()
    said = Said(_ROLES.get(named, named))
    content = first(message, "parts", "content", "refusal")
    if not message.keys() & {"role", "parts", "tool_calls"} and (
        "type" in message or (message and "content" not in message)
    ):
        _add_part(said, message)
        said.role = "assistant" if said.calls or said.reasoning else said.role
    elif said.role == "tool" and not _holds_results(content):
        call_id, name = text(message, "tool_call_id", "id"), text(message, "name")
        failed = message.get("status") == "error"
        if content is not None:
            said.results.append(ToolResult(result_value(content), call_id, name, failed))
    else:
        for part in content if isinstance(content, list) else [content]:
            _add_part(said, part)
    listed = [_call(call) for call in sequence(message.get("tool_calls")) if isinstance(call, dict)]
    if listed:  # some senders repeat the same calls among the parts
        said.calls = listed
    return said


def read_definitions(value: Json) -> list[ToolDefinition]:
    definitions = []
    for item in map(decoded, sequence(value)):
        tool = mapping(item.get("function")) or item if isinstance(item, dict) else {"name": item}
        schema = first(tool, "parameters", "input_schema", "inputSchema", "parameters_json_schema")
        if name := text(tool, "name"):
            definitions.append(ToolDefinition(name, text(tool, "description"), decoded(schema)))
    return definitions


def result_value(value: Json) -> Json:
    """What a tool returned, out of the layers of text that it was passed on in."""
    blocks = value if isinstance(value, list) else []
    if blocks and all(isinstance(b, dict) and b.get("type") in ("text",) for b in blocks):
        value = "\n".join(text(block, "text", "content") or "" for block in blocks)
    value = decoded(value)
    if not isinstance(value, str):
        return value
    if value.startswith(("{", "[")):
        return decoded(value) if not value.startswith(("{'", "[{'", "['")) else _from_repr(value)
    return value


def is_cut(value: Json) -> bool:
    """Whether this text is the start of a JSON list or object, cut off by a length limit."""
    if not isinstance(value, str) or not value.startswith(("[{", '{"', "[[{", "[\n", "{\n")):
        return False
    try:
        from_json(value)
    except ValueError as error:
        return str(error).startswith("EOF")
    return False


def _whole_items(cut: str) -> list[Json]:
    with suppress(ValueError):
        return sequence(dump_json(from_json(cut, allow_partial=True)))[:-1]
    return []


def _from_repr(value: str) -> Json:
    """`str(result)` is a common way to pass a Python tool's result to the model."""
    if len(value) <= _MAX_REPR:
        failures = (ValueError, SyntaxError, TypeError, MemoryError, RecursionError)
        with suppress(*failures), warnings.catch_warnings(action="ignore"):
            return parse_json(encodable(dump_json(ast.literal_eval(value))))
    return value


def _kind(part: Json) -> str:
    return (text(part, "type") or "").replace("-", "_") if isinstance(part, dict) else ""


def _holds_results(content: Json) -> bool:
    return isinstance(content, list) and any(_kind(part) in _RESULT for part in content)


def _add_part(said: Said, part: Json) -> None:
    kind = _kind(part)
    if part is None:
        return
    if kind in _TEXT:
        said.text = _joined(said.text, text(part, "content", "text", "refusal"))
    elif kind in _REASONING:
        said.reasoning = _joined(said.reasoning, text(part, "content", "text", "thinking"))
    elif kind in _CALL:
        said.calls.append(_call(part))
    elif kind in _RESULT:
        said.results += _result(part)
    elif kind in _MEDIA:
        said.text = _joined(said.text, f"[{text(part, 'modality') or kind}]")
    else:
        said.text = _joined(said.text, as_text(part))


def _call(call: dict[str, Json]) -> ToolCall:
    function = mapping(call.get("function")) or call
    arguments = first(function, "arguments", "args", "input", "server_tool_call")
    return ToolCall(
        name=text(function, "name") or "",
        arguments={} if arguments == "" else decoded(arguments),
        id=text(call, "call_id", "id"),
    )


def _result(part: dict[str, Json]) -> list[ToolResult]:
    keys = ("response", "result", "output", "content", "server_tool_call_response")
    if not part.keys() & keys:
        return []
    call_id = text(part, "call_id", "tool_use_id", "id")
    value = result_value(first(part, *keys))
    return [ToolResult(value, call_id, text(part, "name"), part.get("is_error") is True)]


def _joined(before: str | None, more: str | None) -> str | None:
    return f"{before}\n{more}" if before and more else before or more or None
