"""Messages and tool definitions, in the shapes that model providers and frameworks use.

Dialects differ in where they put messages much more than in how messages look, so they share this.
"""

from contextlib import suppress
from functools import cache

import msgspec
from pydantic_core import from_json

from afterrun.collector.attributes import first, mapping, sequence, text
from afterrun.collector.finish_reasons import finish_in
from afterrun.collector.parts import (
    add_part,
    add_text,
    is_blank,
    is_marked_failed,
    is_part,
    is_result,
    joined,
    read_call,
    read_result,
)
from afterrun.collector.steps import Said
from afterrun.model.transcript import ToolDefinition
from afterrun.model.values import Json, as_text, decoded, dump_json, parse_json

# The role of the mark left where a length limit cut a list of messages.
CUT = "<cut>"

_ROLES = {
    "human": "user",
    "ai": "assistant",
    "aimessagechunk": "assistant",
    "model": "assistant",
    "developer": "system",
    "function": "tool",
}
_BARE_KEYS = {"role", "parts", "finish_reason"}
_NOT_CONTENT = _BARE_KEYS | {
    *("content", "type", "id", "name", "index", "status", "model", "usage", "timestamp"),
    *("stop_reason", "response_metadata", "usage_metadata", "reasoning_content"),
}
_LANGCHAIN_TYPES = ("human", "ai", "AIMessageChunk", "system", "tool")
_split = msgspec.json.Decoder(list[msgspec.Raw]).decode


def read_messages(value: Json, role: str = "user") -> list[Said]:
    """`role` is for messages that name none."""
    if isinstance(value, dict):
        return [read_message(value, role)]
    if isinstance(value, str):
        parsed = decoded(value)
        if is_cut(parsed):
            return [*read_messages(readable_start(value)[:-1], role), Said(CUT)]
        if isinstance(parsed, (dict, list)):
            return read_messages(parsed, role)
    if isinstance(value, list):
        return [said for item in value for said in read_messages(item, role)]
    if value is None:
        return []
    said = Said(role, blank=value == "")
    add_text(said, as_text(value))
    return [said]


def read_inputs(value: Json, role: str = "user") -> list[Said]:
    """Each model call repeats the messages before it, and each is read only once. So these are
    shared between calls, and must not be changed."""
    if isinstance(value, str) and value.startswith("[{"):
        with suppress(ValueError, RecursionError):
            return [said for item in _split(value) for said in _read_input(bytes(item), role)]
    return read_messages(value, role)


@cache
def _read_input(item: bytes, role: str) -> list[Said]:
    return read_messages(parse_json(item.decode()), role)


forget_inputs = _read_input.cache_clear


def read_reply(messages: list[Said]) -> Said | None:
    """One reply from the items that a model produced for it."""
    if not messages or messages[-1].role == CUT:
        return None
    reply = Said("assistant", blank=all(said.blank for said in messages))
    for said in messages:
        reply.hidden, reply.finish = reply.hidden or said.hidden, said.finish or reply.finish
        reply.text = joined(reply.text, said.text)
        reply.reasoning = joined(reply.reasoning, said.reasoning)
        reply.calls += said.calls
        reply.results += said.results
    return reply


def read_message(message: dict[str, Json], role: str) -> Said:
    is_bare = message.keys() <= _BARE_KEYS
    message = message if is_bare else _unwrapped(message)
    named = (text(message, "role") or role).lower()
    said = Said(_ROLES.get(named, named))
    content = first(message, "parts", "content", "refusal")
    if message.keys().isdisjoint(("role", "parts", "tool_calls")) and (
        is_part(message) or "type" in message or (message and "content" not in message)
    ):
        add_part(said, message)
        said.role = "assistant" if said.calls or said.reasoning else said.role
    elif said.role == "tool" and not any(map(is_result, sequence(content))):
        if result := read_result(content):
            result.call_id, result.name = text(message, "tool_call_id", "id"), text(message, "name")
            result.failed = result.failed or is_marked_failed(message)
            said.results.append(result)
    else:
        for part in _parts(content):
            add_part(said, part)
        said.blank = not said.text and is_blank(content) and _holds_only_content(message)
    if said.role == "assistant":
        notes = message.get("response_metadata")
        said.finish = finish_in(notes if notes and isinstance(notes, dict) else message)
    if is_bare:
        return said
    listed = sequence(message.get("tool_calls")) or [message.get("function_call")]
    # Some senders repeat the listed calls among the parts.
    if calls := [read_call(call) for call in listed if isinstance(call, dict)]:
        said.calls = calls if "role" in message or "tool_calls" in message else said.calls
    said.reasoning = said.reasoning or text(message, "reasoning_content")
    return said


def read_definitions(value: Json) -> list[ToolDefinition]:
    if value is None:
        return []
    definitions = []
    for item in map(decoded, sequence(value)):
        fields = item if isinstance(item, dict) else {"name": item}
        definitions += read_definitions(
            first(fields, "function_declarations", "functionDeclarations")
        )
        tool = mapping(first(fields, "function", "toolSpec")) or fields
        schema = first(tool, "parameters", "input_schema", "inputSchema", "parameters_json_schema")
        schema = mapping(schema).get("json") or decoded(schema)
        if name := text(tool, "name"):
            definitions.append(ToolDefinition(name, text(tool, "description"), schema))
    return definitions


def is_cut(value: Json) -> bool:
    """Whether this text is the start of a JSON list or object, cut off by a length limit."""
    if not isinstance(value, str) or not value.startswith(("[{", '{"', "[[{", "[\n", "{\n")):
        return False
    try:
        from_json(value)
    except ValueError as error:
        return str(error).startswith("EOF")
    return False


def readable_start(cut: str) -> list[Json]:
    """The items of a cut list, or of a cut request's `messages`. The last may be incomplete."""
    with suppress(ValueError):
        start = decoded(dump_json(from_json(cut, allow_partial=True)))
        return sequence(start.get("messages") if isinstance(start, dict) else start)
    return []


def _holds_only_content(message: dict[str, Json]) -> bool:
    """An answer may also come as audio, say, under a key that is not read."""
    others = [value for key, value in message.items() if key not in _NOT_CONTENT]
    is_filled = (any(v.values()) if isinstance(v, dict) else v for v in others)
    return not message.keys().isdisjoint(("parts", "content")) and not any(is_filled)


def _unwrapped(message: dict[str, Json]) -> dict[str, Json]:
    """LangChain wraps a message when it serialises one, and calls the role its type."""
    if isinstance(inner := message.get("content"), dict) and "parts" in inner:
        return inner
    if "lc" in message or message.keys() == {"type", "data"}:
        kind = as_text((sequence(message.get("id")) or [""])[-1]).partition("Message")[0].lower()
        message = {"type": message.get("type") if "data" in message else kind} | mapping(
            first(message, "kwargs", "data")
        )
    if "role" not in message and "content" in message and message.get("type") in _LANGCHAIN_TYPES:
        return message | {"role": message["type"]}
    return message


def _parts(content: Json) -> list[Json]:
    """Flat attributes can hold a list of parts only as JSON text."""
    if isinstance(content, str) and content.startswith("[{"):
        parts = sequence(content)
        return parts if parts and all(map(is_part, parts)) else [content]
    return content if isinstance(content, list) else [content]
