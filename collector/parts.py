"""The parts of a message: text, reasoning, tool calls and their results, in providers' shapes."""

import ast
import warnings
from contextlib import suppress

from afterrun.collector.attributes import first, mapping, sequence, snake_case, text
from afterrun.collector.placeholders import (
    missing_as,
    missing_from_message,
    partly_missing,
    wholly_missing,
)
from afterrun.collector.steps import Said, ToolResult
from afterrun.model.transcript import ToolCall
from afterrun.model.values import Json, as_text, decoded, dump_json, encodable, parse_json

_TEXT = {"text", "input_text", "output_text", "refusal", "summary_text"}
_REASONING = {"reasoning", "thinking", "redacted_thinking", "reasoning_content"}
_CALL = {"tool_call", "tool_use", "function_call", "server_tool_call", "server_tool_use"}
_RESULT = {
    *("tool_call_response", "tool_result", "function_call_output", "function_response"),
    *("server_tool_call_response", "web_search_tool_result", "tool_error"),
}
_MEDIA = {
    *("blob", "uri", "file", "image", "image_url", "input_image", "audio", "input_audio"),
    *("binary", "document", "input_file", "inline_data", "file_data"),
}
_KNOWN = _TEXT | _REASONING | _CALL | _RESULT | _MEDIA
_RESULT_KEYS = ("response", "result", "output", "content", "server_tool_call_response")
_MAX_REPR = 200_000


def kind_of(part: Json) -> tuple[str, dict[str, Json]]:
    """A part's kind and its fields. Gemini and Bedrock name the kind by a key, not by a type."""
    if not isinstance(part, dict):
        return "", {}
    if named := text(part, "type"):
        return snake_case(named), part
    for key, value in part.items():
        if value is not None and (kind := snake_case(key)) in _KNOWN:
            if kind == "text" and part.get("thought") is True:
                kind = "reasoning"
            return kind, value if isinstance(value, dict) else part
    return "", part


def is_part(value: Json) -> bool:
    return kind_of(value)[0] in _KNOWN


def is_result(part: Json) -> bool:
    return kind_of(part)[0] in _RESULT


def add_part(said: Said, part: Json) -> None:
    kind, fields = kind_of(part)
    if kind in _TEXT:
        add_text(said, text(fields, "content", "text", "refusal"))
    elif kind in _REASONING:
        said.reasoning = joined(said.reasoning, _reasoning(fields))
    elif kind in _CALL:
        said.calls.append(read_call(fields))
    elif kind in _RESULT:
        failure = {"result": fields.get("error"), "is_error": True} if kind == "tool_error" else {}
        said.results += _result_part(fields | failure if failure else fields)
    elif kind in _MEDIA:
        said.text = joined(said.text, f"[{text(fields, 'modality') or kind}]")
    elif part is not None:
        add_text(said, as_text(part))


def add_text(said: Said, words: str | None) -> None:
    if missing := missing_from_message(words):
        said.hidden = missing
    elif words:
        said.text = f"{said.text}\n{words}" if said.text else words


def is_blank(content: Json) -> bool:
    """Whether it is empty outright. A part of text that has no text was stripped of it."""
    if isinstance(content, list):
        return all(map(is_blank, content))
    kind, fields = kind_of(content)
    return first(fields, "content", "text") == "" if kind in _TEXT else content in (None, "")


def read_call(call: dict[str, Json]) -> ToolCall:
    function = mapping(call.get("function")) or call
    arguments = first(function, "arguments", "args", "input", "server_tool_call", "tool.args")
    return ToolCall(
        name=text(function, "name", "toolName", "tool.name") or "",
        arguments={} if arguments == "" else if_whole(read_arguments(arguments)),
        id=text(call, "call_id", "toolCallId", "toolUseId", "id"),
    )


def if_whole(arguments: Json) -> Json:
    """None if any is masked, since a mask would be graded and replayed as the agent's value."""
    return None if partly_missing(arguments) else arguments


def read_arguments(value: Json) -> Json:
    """Decorators record a Python call as `args` and `kwargs`, and callbacks all that they got."""
    value = unwrapped(value)
    if isinstance(value, dict) and {"input_str", "kwargs"} <= value.keys():
        return unwrapped(first(value, "inputs", "input_str"))
    if isinstance(value, dict) and {"args", "kwargs"} <= value.keys():
        positional, named = sequence(value["args"]), mapping(value["kwargs"])
        if not positional:
            return named
        return positional[0] if len(positional) == 1 and not named else positional
    return value


def read_result(value: Json) -> ToolResult | None:
    """What a tool returned, out of the envelopes and the layers of text that it travelled in."""
    if value is None:
        return None
    result = ToolResult(unwrapped(value))
    fields = result.value if isinstance(result.value, dict) else {}
    if fields.keys() == {"output", "kwargs"}:  # all that a LangChain callback got
        return read_result(fields["output"]) or ToolResult(None)
    # LangChain records the message that carries the result.
    message = mapping(first(fields, "data", "kwargs", "output")) if len(fields) <= 4 else {}
    message = fields if "tool_call_id" in fields else message
    if "tool_call_id" in message and "content" in message:
        result.value, result.call_id = unwrapped(message["content"]), text(message, "tool_call_id")
        result.failed = message.get("status") == "error"
    elif isinstance(fields.get("content"), list) and fields.keys() <= _MCP_KEYS:
        result.value = first(fields, "structuredContent", "structured_content", "content")
        result.failed = is_marked_failed(fields)
    if (inside := _inside_blocks(result.value)) is not None:
        result.value = unwrapped(inside)
    if hidden := wholly_missing(result.value):
        result.value, result.hidden = None, hidden
    return result


_MCP_KEYS = {
    *("content", "structuredContent", "isError", "resultType", "_meta", "meta"),
    *("structured_content", "is_error", "result_type"),
}


def is_marked_failed(fields: dict[str, Json]) -> bool:
    return (
        True in (fields.get("is_error"), fields.get("isError")) or fields.get("status") == "error"
    )


def joined(before: str | None, more: str | None) -> str | None:
    if missing_as(more):
        return before
    return f"{before}\n{more}" if before and more else before or more or None


def _reasoning(fields: dict[str, Json]) -> str | None:
    found = first(fields, "content", "text", "thinking", "reasoning", "summary", "reasoningText")
    blocks = found if isinstance(found, list) else [found]
    texts = [text(block, "text") if isinstance(block, dict) else block for block in blocks]
    return "\n".join(as_text(piece) for piece in texts if piece) or None


def _result_part(fields: dict[str, Json]) -> list[ToolResult]:
    value = first(fields, *_RESULT_KEYS)
    if not fields.keys() & _RESULT_KEYS:
        return []
    failed = is_marked_failed(fields)
    if isinstance(value, dict) and value.get("type") == "execution-denied":  # Vercel's
        value, failed = text(value, "reason") or "execution denied", True
    if "toolCallId" in fields and isinstance(value, dict) and {"type", "value"} <= value.keys():
        value, failed = value["value"], as_text(value["type"]).startswith("error")
    result = read_result(value) or ToolResult(None)
    result.call_id = text(fields, "call_id", "tool_use_id", "toolCallId", "toolUseId", "id")
    result.name = text(fields, "name", "toolName")
    result.failed = result.failed or failed
    return [result]


def _inside_blocks(value: Json) -> Json:
    """The content of a list of text blocks; None for anything else, such as a list of records."""
    if not isinstance(value, list) or not value or not all(isinstance(b, dict) for b in value):
        return None
    if len(value) == 1 and value[0].keys() == {"json"}:
        return value[0]["json"]
    if all(block.get("type") == "text" or block.keys() == {"text"} for block in value):
        return "\n".join(text(block, "text", "content") or "" for block in value)
    return None


def unwrapped(value: Json) -> Json:
    """JSON may be encoded twice, and `str(result)` is a common way to pass Python values on."""
    value = decoded(value)
    if not isinstance(value, str) or not value.startswith(("{", "[")):
        return value
    if value.startswith(("{'", "[{'", "['")) and len(value) <= _MAX_REPR:
        failures = (ValueError, SyntaxError, TypeError, MemoryError, RecursionError)
        with suppress(*failures), warnings.catch_warnings(action="ignore"):
            return parse_json(encodable(dump_json(ast.literal_eval(value))))
    return decoded(value)
