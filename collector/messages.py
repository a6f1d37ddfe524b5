"""Reads requests, responses, messages and tool calls in the shapes that providers and frameworks
use.

Dialects differ much more in where they put these than in how they look, so all share this module.
"""

import ast
import re
import warnings
from contextlib import suppress
from itertools import groupby

from pydantic_core import from_json

from afterrun.collector import built_in_tools
from afterrun.collector.attributes import (
    any_placeholder,
    finish_reason_in,
    first,
    first_choice,
    mapping,
    message_placeholder,
    only_placeholders,
    placeholder_kind,
    response_finish_reason,
    sequence,
    settings,
    snake_case,
    text,
    unless_placeholder,
)
from afterrun.collector.reprs import read_repr
from afterrun.collector.steps import ModelCall, RawMessage, ToolResult, read_usage
from afterrun.model.repeats import Memo, listed_objects
from afterrun.model.transcript import ToolCall, ToolDefinition
from afterrun.model.values import Json, as_text, decoded, dump_json, encodable, parse_json

_TEXT = {"text", "input_text", "output_text", "refusal", "summary_text"}
_REASONING = {"reasoning", "thinking", "redacted_thinking", "reasoning_content"}
_CALL = {
    *("tool_call", "tool_use", "function_call", "server_tool_call", "server_tool_use"),
    *("mcp_tool_use", *built_in_tools.CALL_KINDS),
}
_RESULT = {
    *("tool_call_response", "tool_result", "function_call_output", "function_response"),
    *("server_tool_call_response", "tool_error", *built_in_tools.RESULT_KINDS),
}
_MEDIA = {
    *("blob", "uri", "file", "image", "image_url", "input_image", "audio", "input_audio"),
    *("binary", "document", "input_file", "inline_data", "file_data"),
}
# What a provider notes for its own use. Leaving these out loses nothing that was said or done.
_BOOKKEEPING = {
    *("compaction", "compaction_trigger", "mcp_list_tools", "mcp_tool_listing", "fallback"),
    *("mcp_approval_request", "mcp_approval_response", "step_start"),
}
_KNOWN = _TEXT | _REASONING | _CALL | _RESULT | _MEDIA | _BOOKKEEPING
_THINKING = re.compile(r"\s*<(think|thinking)>(.*?)(?:</\1>\s*|\Z)", re.DOTALL)
_RESULT_KEYS = ("response", "result", "output", "content", "server_tool_call_response", "tools")
_MAX_REPR = 200_000
_DATA = re.compile(r"[\[{(]|\w+[=(]")

_MCP_KEYS = {
    *("content", "structuredContent", "isError", "resultType", "_meta", "meta"),
    *("structured_content", "is_error", "result_type"),
}
_BLOCK_EXTRAS = {"annotations", "meta", "_meta"}

# The role of the marker that ends a list of messages which a length limit cut off.
TRUNCATED_ROLE = "<cut>"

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

_inputs = Memo[tuple[bytes, str], list[RawMessage]](megabytes=1)
_latest_inputs: dict[str, tuple[str, list[RawMessage]]] = {}
_definitions = Memo[str, list[ToolDefinition]](megabytes=1)

_SYSTEM_KEYS = ("system", "instructions", "system_instruction", "systemInstruction")
_MESSAGE_KEYS = ("messages", "contents", "input", "prompt", "prompts")

# LangChain and OpenLIT may record a chat as one text, with a role at the start of each message.
_FIRST_SPEAKER = re.compile(r"(System|Human|system|developer|user): ")
_NEXT_SPEAKER = re.compile(r"\n(Human|AI|Tool|Function|user|assistant|tool): ")
_PRINTED_ITEM = re.compile(r"Response[A-Z]\w+\(")
_PRINTED_FIELD = re.compile(r"""(\w+)=('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")""")


# Whole requests and responses


def read_request(value: Json) -> ModelCall:
    """Read the body of a request to a model, or a bare list of messages."""
    body = read_arguments(value)
    if not isinstance(body, dict) or "role" in body or not body.keys() & _MESSAGE_KEYS:
        return ModelCall(inputs=read_prompt(body or None))
    options = body | mapping(body.get("config"))
    tools = first(options, "tools", "functions") or mapping(body.get("toolConfig")).get("tools")
    system = [
        RawMessage("system", s.text, hidden=s.hidden)
        for s in read_messages(first(options, *_SYSTEM_KEYS))
    ]
    return ModelCall(
        model=text(body, "model"),
        inputs=system + read_prompt(first(body, *_MESSAGE_KEYS)),
        tools=read_definitions(tools),
        settings=settings(options),
    )


def read_prompt(value: Json) -> list[RawMessage]:
    """Read a request's messages, which may have been printed as text."""
    listed = value if isinstance(value, list) else [value]
    if not listed or not all(isinstance(one, str) for one in listed):
        return read_messages(value)
    if all(one.startswith("role='") for one in listed):  # Agno's
        return read_messages(list(map(_printed_fields, listed)))
    if len(listed) > 1 or not (opening := _FIRST_SPEAKER.match(listed[0])):
        return read_messages(value)
    pieces = [opening[1], *_NEXT_SPEAKER.split(listed[0][opening.end() :])]
    pairs = zip(pieces[::2], pieces[1::2], strict=True)
    return read_messages([{"role": role, "content": words} for role, words in pairs])


def _printed_fields(printed: str) -> dict[str, Json]:
    """Return the fields that hold text in the `str()` of a Pydantic model."""
    pairs = reversed(_PRINTED_FIELD.findall(printed))
    return mapping(decode_nested("{" + ", ".join(f"'{k}': {v}" for k, v in pairs) + "}"))


def read_response(value: Json) -> ModelCall:
    """Read the body of a model's response, or its bare reply."""
    body = decoded(value)
    if not isinstance(body, dict):
        structured = isinstance(body, list) and not all(map(_is_message, body))
        raw = [_structured_reply(body)] if structured else read_messages(body, "assistant")
        return ModelCall(reply=read_reply(raw))
    counts = first(body, "usage", "usage_metadata", "usageMetadata")
    if "generations" in body:
        counts = counts or _langchain_counts(body)
    return ModelCall(
        model=text(body, "model", "model_version"),
        response_id=text(body, "id") if counts else None,
        reply=read_reply(_reply_items(body)),
        # Anthropic's own count of input tokens leaves the cache out.
        usage=read_usage(counts, cache_apart=body.get("type") == "message"),
        finish=response_finish_reason(body),
    )


def _langchain_counts(result: dict[str, Json]) -> Json:
    reply = _without_wrapper(mapping((first_choice(result) or {}).get("message")))
    summed = mapping(first(result, "llm_output", "llmOutput"))
    return reply.get("usage_metadata") or first(summed, "token_usage", "tokenUsage", "usage")


def read_run_input(value: Json) -> str | None:
    """Return the user's message from what an agent or a workflow was called with."""
    given = read_arguments(value)
    if isinstance(given, dict):
        # A lone argument of several words is the message, whatever its name. One word may be an id.
        [lone] = given.values() if len(given) == 1 else [None]
        is_prose = isinstance(lone, str) and " " in lone.strip()
        named = first(given, *_MESSAGE_KEYS, "task", "message", "query", "question")
        given = lone if is_prose else named
    return _last_text(given, "user")


def read_run_output(value: Json) -> str | None:
    """Return the answer from what an agent or a workflow returned. An empty message gives ""."""
    given = decoded(value)
    if isinstance(given, dict) and "role" not in given:
        given = first(given, "messages", "output", "answer")
    return _last_text(given, "assistant")


def _last_text(value: Json, role: str) -> str | None:
    if isinstance(value, str):
        return None if is_truncated_json(value) else unless_placeholder(value)
    messages = value if isinstance(value, list) else [value]
    raw = read_messages([message for message in messages if _is_message(message)], role)
    spoken = [message for message in raw if message.role == role and not message.results]
    if not spoken or spoken[-1].hidden:
        return None
    return "" if spoken[-1].blank else spoken[-1].text


def _is_message(value: Json) -> bool:
    keys = {"role", "parts", "content", "lc", "tool_calls"}
    return isinstance(value, dict) and bool(value.keys() & keys or _is_part(value))


def _reply_items(body: dict[str, Json]) -> list[RawMessage]:
    if (choice := first_choice(body)) is not None:
        return read_messages(first(choice, "message", "content", "delta", "text"), "assistant")
    output = body.get("output")
    if isinstance(output, dict):
        output = output.get("message", output)
    if isinstance(output, list) and body.get("object") == "response":
        return _read_items(output, "assistant")
    if isinstance(output, (dict, list, str)) and "role" not in body:
        return read_messages(output, "assistant")
    if _is_message(body):
        return read_messages(body, "assistant")
    return [_structured_reply(body)] if body and "error_code" not in body else []


def _structured_reply(output: Json) -> RawMessage:
    """Return JSON output as a reply, unless it is only a stream's insides or a mask."""
    hidden = "object" if any_placeholder(output) == "object" else only_placeholders(output)
    return RawMessage("assistant", None if hidden else as_text(output), hidden=hidden)


# Messages


def read_messages(value: Json, role: str = "user") -> list[RawMessage]:
    """Read one message or a list of them. `role` is for messages that name none."""
    if isinstance(value, dict):
        wrapped = None if "role" in value else value.get("messages")
        if isinstance(wrapped, list) and wrapped and all(map(_is_message, wrapped)):
            return read_messages(wrapped, role)
        return [read_message(value, role)]
    if isinstance(value, str):
        parsed = decoded(value)
        if is_truncated_json(parsed):
            return [*read_messages(_readable_start(value)[:-1], role), RawMessage(TRUNCATED_ROLE)]
        if isinstance(parsed, (dict, list)):
            return read_messages(parsed, role)
    if isinstance(value, list):
        if any(isinstance(item, dict) and ("role" in item or _is_part(item)) for item in value):
            return _read_items(value, role)
        return [raw for item in value for raw in read_messages(item, role)]
    if value is None:
        return []
    raw = RawMessage(role, blank=value == "")
    add_text(raw, as_text(value))
    return [raw]


def _read_items(items: list[Json], role: str) -> list[RawMessage]:
    """Read a list of messages, among which an object of unknown type is not someone's words."""
    found = []
    for item in items:
        kind = "" if not isinstance(item, dict) or "role" in item else _unknown_type(item)
        if kind and not kind.endswith("message") and "role" not in _without_wrapper(item):
            found.append(RawMessage("assistant", unread=(kind,)))
        else:
            found += read_messages(item, role)
    return found


def read_inputs(value: Json, role: str = "user") -> list[RawMessage]:
    """Read a model call's input messages.

    Each call repeats the messages before it, so each is read only once. The results are shared
    between calls and between traces, and must not be changed.
    """
    if not isinstance(value, str) or not value.startswith("[{"):
        return read_messages(value, role)
    # The next call's list usually is the last one with a few more messages.
    earlier, known = _latest_inputs.get(role, ("", []))
    if value == earlier:
        return list(known)
    start = earlier[:-1]
    is_longer = value.startswith((",{", ", {"), len(start)) and value.startswith(start)
    rest = "[" + value[len(earlier) :].lstrip() if is_longer else value
    try:
        if (items := listed_objects(rest)) is None:
            return read_messages(value, role)
        found = known * is_longer + [raw for item in items for raw in _read_input(item, role)]
    except ValueError:
        return read_messages(value, role)
    if value.endswith("]"):
        _latest_inputs[role] = value, found
    return list(found)


def _read_input(item: bytes, role: str) -> list[RawMessage]:
    if (known := _inputs.get(key := (item, role))) is not None:
        return known
    return _inputs.add(key, read_messages(parse_json(item.decode()), role), len(item))


def read_reply(messages: list[RawMessage]) -> RawMessage | None:
    """Join the items that a model produced for one reply into one message."""
    if not messages or messages[-1].role == TRUNCATED_ROLE:
        return None
    reply = RawMessage("assistant", blank=all(raw.blank for raw in messages))
    for raw in messages:
        reply.hidden, reply.finish = reply.hidden or raw.hidden, raw.finish or reply.finish
        reply.text = _join_text(reply.text, raw.text)
        reply.reasoning = _join_text(reply.reasoning, raw.reasoning)
        reply.calls += raw.calls
        reply.results += raw.results
        reply.unshown_results += raw.unshown_results
        reply.unread += raw.unread
    return reply


def read_message(message: dict[str, Json], role: str) -> RawMessage:
    is_bare = message.keys() <= _BARE_KEYS
    message = message if is_bare else _without_wrapper(message)
    named = (text(message, "role") or role).lower()
    raw = RawMessage(_ROLES.get(named, named))
    content = first(message, "parts", "content", "refusal")
    if not content and not is_bare:
        content = mapping(message.get("audio")).get("transcript") or content
    if message.keys().isdisjoint(("role", "parts", "tool_calls")) and (
        _is_part(message) or "type" in message or (message and "content" not in message)
    ):
        _add_part(raw, message)
        is_models = raw.calls or _part_kind(message)[0] in _REASONING | _BOOKKEEPING
        raw.role = "assistant" if is_models else raw.role
    elif raw.role == "tool" and not any(map(_is_result_part, sequence(content))):
        if result := read_result(content):
            result.call_id, result.name = text(message, "tool_call_id", "id"), text(message, "name")
            result.failed = result.failed or _is_marked_failed(message)
            raw.results.append(result)
    else:
        for part in _parts(content):
            if raw.role == "assistant" and part is not content and (kind := _unknown_type(part)):
                raw.unread += (kind,)
            else:
                _add_part(raw, part)
        is_empty = not raw.text and (raw.blank or _is_empty_content(content))
        raw.blank = is_empty and _holds_only_content(message)
    if raw.role == "assistant":
        notes = message.get("response_metadata")
        raw.finish = finish_reason_in(notes if notes and isinstance(notes, dict) else message)
    if is_bare:
        return raw
    listed = sequence(message.get("tool_calls")) or [message.get("function_call")]
    # Some senders repeat the listed calls among the parts.
    if calls := [read_call(call) for call in listed if isinstance(call, dict)]:
        raw.calls = calls if "role" in message or "tool_calls" in message else raw.calls
    raw.reasoning = raw.reasoning or text(message, "reasoning_content")
    return raw


def read_definitions(value: Json) -> list[ToolDefinition]:
    """Read a list of tool definitions. Those from one text are shared, and must not be changed."""
    if value is None:
        return []
    if isinstance(value, str):
        known = _definitions.get(value)
        return list(known or _definitions.add(value, read_definitions(sequence(value)), len(value)))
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


def is_truncated_json(value: Json) -> bool:
    """Return whether a value is the start of a JSON list or object that a length limit cut off."""
    if not isinstance(value, str) or not value.startswith(("[{", '{"', "[[{", "[\n", "{\n")):
        return False
    try:
        from_json(value)
    except ValueError as error:
        return str(error).startswith("EOF")
    return False


def _readable_start(cut: str) -> list[Json]:
    """Return the items of a cut list, or of a cut request's `messages`. The last may be partial."""
    with suppress(ValueError):
        start = decoded(dump_json(from_json(cut, allow_partial=True)))
        return sequence(start.get("messages") if isinstance(start, dict) else start)
    return []


def _holds_only_content(message: dict[str, Json]) -> bool:
    """Return whether a message has nothing under keys that are not read, such as audio."""
    others = [value for key, value in message.items() if key not in _NOT_CONTENT]
    is_filled = (any(v.values()) if isinstance(v, dict) else v for v in others)
    return not message.keys().isdisjoint(("parts", "content")) and not any(is_filled)


def _without_wrapper(message: dict[str, Json]) -> dict[str, Json]:
    """Unwrap a message. LangChain wraps one when it serialises it, and calls the role its type."""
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
    """Return a message's content as a list of parts. Flat attributes hold one as JSON text."""
    if isinstance(content, str) and content.startswith("[{"):
        parts = sequence(content)
        return parts if parts and all(map(_is_part, parts)) else [content]
    if not isinstance(content, list):
        return [content]
    is_cited = any(isinstance(part, dict) and part.get("citations") for part in content)
    return _rejoined(content) if is_cited else content


def _rejoined(parts: list[Json]) -> list[Json]:
    """Join the blocks into which Anthropic splits a sentence at each citation."""
    joined: list[Json] = []
    for is_text, run in groupby(parts, lambda part: mapping(part).get("type") == "text"):
        if is_text:
            words = "".join(text(mapping(part), "text", "content") or "" for part in run)
            joined.append({"type": "text", "text": words})
        else:
            joined += run
    return joined


# The parts of a message


def _part_kind(part: Json) -> tuple[str, dict[str, Json]]:
    """Return a part's kind and fields. Gemini and Bedrock name the kind by a key, not a type."""
    if not isinstance(part, dict):
        return "", {}
    if named := text(part, "type"):
        # Each tool that Anthropic hosts has its own type of result.
        return "tool_result" if named.endswith("_tool_result") else snake_case(named), part
    for key, value in part.items():
        if value is not None and (kind := snake_case(key)) in _KNOWN:
            if kind == "text" and part.get("thought") is True:
                kind = "reasoning"
            return kind, value if isinstance(value, dict) else part
    return "", part


def _is_part(value: Json) -> bool:
    return _part_kind(value)[0] in _KNOWN


def _unknown_type(part: Json) -> str:
    kind = _part_kind(part)[0]
    return "" if kind in _KNOWN else kind[:60]


def _is_result_part(part: Json) -> bool:
    return _part_kind(part)[0] in _RESULT


def _add_part(raw: RawMessage, part: Json) -> None:
    kind, fields = _part_kind(part)
    if kind in _TEXT:
        words = text(fields, "content", "text", "refusal")
        # CrewAI records a message with an image as one text, which is the JSON of its parts.
        inner = _parts(words) if raw.role == "user" else []
        if any(_part_kind(one)[0] in _MEDIA for one in inner):
            for one in inner:
                _add_part(raw, one)
        elif raw.role == "assistant" and (item := _printed_item(words)):
            _add_part(raw, item)
        else:
            add_text(raw, words)
    elif kind in _REASONING:
        raw.reasoning = _join_text(raw.reasoning, _reasoning(fields))
    elif kind in built_in_tools.CALL_KINDS:
        raw.calls.append(read_call(built_in_tools.as_call(kind, fields)))
        if built_in_tools.has_run(kind, fields):
            results = _result_part(built_in_tools.as_result(kind, fields))
            raw.results += results
            raw.unshown_results += not results
            if kind == "image_generation_call" and fields.get("status") != "failed":
                raw.text = _join_text(raw.text, "[image]")  # The image is the reply too.
    elif kind in _CALL:
        raw.calls.append(read_call(fields))
    elif kind in _RESULT:
        failure = {"result": fields.get("error"), "is_error": True} if kind == "tool_error" else {}
        raw.results += _result_part(fields | failure if failure else fields)
    elif kind in _MEDIA:
        raw.text = _join_text(raw.text, f"[{text(fields, 'modality') or kind}]")
    elif part is not None and kind not in _BOOKKEEPING:
        add_text(raw, as_text(part))


def _printed_item(words: str | None) -> dict[str, Json] | None:
    """Return an item of the Responses API, which OpenTelemetry's Agents SDK tracing may print."""
    item = read_repr(words) if words and _PRINTED_ITEM.match(words) else None
    return item if _is_part(item) else None


def add_text(raw: RawMessage, words: str | None) -> None:
    """Append text to a message, or note that it is a placeholder."""
    if words and raw.role == "assistant" and not raw.text and (inline := _THINKING.match(words)):
        raw.reasoning, words = _join_text(raw.reasoning, inline[2].strip()), words[inline.end() :]
        raw.blank = not words and f"</{inline[1]}>" in inline[0]
    if missing := message_placeholder(words):
        raw.hidden = missing
    elif words:
        raw.text = f"{raw.text}\n{words}" if raw.text else words


def _is_empty_content(content: Json) -> bool:
    """Return whether content is really empty. A text part with no text field was stripped."""
    if isinstance(content, list):
        return all(map(_is_empty_content, content))
    kind, fields = _part_kind(content)
    return first(fields, "content", "text") == "" if kind in _TEXT else content in (None, "")


def read_call(call: dict[str, Json]) -> ToolCall:
    """Read a tool call that a model asked for."""
    function = mapping(call.get("function")) or call
    arguments = first(function, "arguments", "args", "input", "server_tool_call", "tool.args")
    return ToolCall(
        name=text(function, "name", "toolName", "tool.name") or "",
        arguments={} if arguments == "" else unless_masked(read_arguments(arguments)),
        id=text(call, "call_id", "toolCallId", "toolUseId", "id"),
    )


def unless_masked(arguments: Json) -> Json:
    """Return the arguments, or None if any is masked.

    A mask would otherwise be graded and replayed as if the agent had sent it.
    """
    return None if any_placeholder(arguments) else arguments


def read_arguments(value: Json) -> Json:
    """Read a call's arguments out of their wrappers.

    Decorators record a Python call as `args` and `kwargs`, and callbacks record all that they got.
    """
    value = decode_nested(value)
    if isinstance(value, dict) and {"input_str", "kwargs"} <= value.keys():
        return decode_nested(first(value, "inputs", "input_str"))
    if isinstance(value, dict) and {"args", "kwargs"} <= value.keys():
        positional, named = sequence(value["args"]), mapping(value["kwargs"])
        if not positional:
            return named
        return positional[0] if len(positional) == 1 and not named else positional
    return value


def read_result(value: Json) -> ToolResult | None:
    """Read what a tool returned, out of the envelopes and the layers of text around it."""
    if value is None:
        return None
    result = ToolResult(decode_nested(value))
    fields = result.value if isinstance(result.value, dict) else {}
    if fields.keys() == {"output", "kwargs"}:  # all that a LangChain callback got
        return read_result(fields["output"]) or ToolResult(None)
    if "raw_output" in fields and "tool_name" in fields:
        return _llamaindex_result(fields)
    # LangChain records the message that carries the result.
    message = mapping(first(fields, "data", "kwargs", "output")) if len(fields) <= 4 else {}
    message = fields if "tool_call_id" in fields else message
    printed = fields["output"] if fields.keys() == {"output"} else result.value
    if isinstance(printed, str) and printed.startswith(("content='", 'content="')):
        message = _printed_fields(printed)
    if "tool_call_id" in message and "content" in message:
        result.value, result.call_id = (
            decode_nested(message["content"]),
            text(message, "tool_call_id"),
        )
        result.failed = message.get("status") == "error"
    elif isinstance(fields.get("content"), list) and fields.keys() <= _MCP_KEYS:
        result.value = first(fields, "structuredContent", "structured_content", "content")
        result.failed = _is_marked_failed(fields)
    if (inside := _inside_blocks(result.value)) is not None:
        result.value = decode_nested(inside)
    if hidden := only_placeholders(result.value):
        result.value, result.hidden = None, hidden
    return result


def _llamaindex_result(output: dict[str, Json]) -> ToolResult:
    """Read a `ToolOutput`, which has both the tool's value and the text that the model is shown.

    The text is the value's `str()`. For a query engine's response, that is only the answer.
    """
    value = output["raw_output"]
    shown = text(output, "content") or _inside_blocks(output.get("blocks"))
    is_plain = isinstance(value, (int, float)) or (value is None and shown == "None")
    is_data = isinstance(value, (dict, list)) and _DATA.match(as_text(shown))
    result = read_result(value if is_plain or is_data or not shown else shown) or ToolResult(None)
    result.failed |= _is_marked_failed(output)
    return result


def _is_marked_failed(fields: dict[str, Json]) -> bool:
    return (
        True in (fields.get("is_error"), fields.get("isError")) or fields.get("status") == "error"
    )


def _join_text(before: str | None, more: str | None) -> str | None:
    if placeholder_kind(more):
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
    failed = _is_marked_failed(fields)
    if isinstance(value, dict) and str(value.get("type")).endswith("_tool_result_error"):
        value, failed = text(value, "error_message", "error_code"), True  # Anthropic's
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
    """Return the content of a list of text blocks, or None for anything else, such as records."""
    if isinstance(value, dict) and value.keys() - _BLOCK_EXTRAS == {"type", "text"}:
        value = [value]  # The OpenAI Agents SDK gives an MCP tool's only block without a list.
    if not isinstance(value, list) or not value or not all(isinstance(b, dict) for b in value):
        return None
    if len(value) == 1 and value[0].keys() == {"json"}:
        return value[0]["json"]
    if all(block.get("type") == "text" or block.keys() == {"text"} for block in value):
        return "\n".join(text(block, "text", "content") or "" for block in value)
    return None


def decode_nested(value: Json) -> Json:
    """Parse text that is JSON, JSON encoded twice, or the `str()` of a Python value."""
    value = decoded(value)
    if not isinstance(value, str) or not value.startswith(("{", "[")):
        return value
    if value.startswith(("{'", "[{'", "['")) and len(value) <= _MAX_REPR:
        failures = (ValueError, SyntaxError, TypeError, MemoryError, RecursionError)
        with suppress(*failures), warnings.catch_warnings(action="ignore"):
            return parse_json(encodable(dump_json(ast.literal_eval(value))))
    return decoded(value)
