"""Whole requests and responses of model APIs, which several dialects record as they were."""

from afterrun.collector.attributes import first, mapping, settings, text
from afterrun.collector.finish_reasons import finish_in_response, first_choice
from afterrun.collector.messages import is_cut, read_definitions, read_messages, read_reply
from afterrun.collector.parts import is_part, joined, read_arguments
from afterrun.collector.placeholders import partly_missing, wholly_missing
from afterrun.collector.steps import ModelCall, Said
from afterrun.collector.tokens import read_usage
from afterrun.model.values import Json, as_text, decoded

_SYSTEM_KEYS = ("system", "instructions", "system_instruction", "systemInstruction")
_MESSAGE_KEYS = ("messages", "contents", "input", "prompt", "prompts")


def read_request(value: Json) -> ModelCall:
    body = read_arguments(value)
    if not isinstance(body, dict) or "role" in body or not body.keys() & _MESSAGE_KEYS:
        return ModelCall(inputs=read_messages(body or None))
    options = body | mapping(body.get("config"))
    tools = first(options, "tools", "functions") or mapping(body.get("toolConfig")).get("tools")
    system = [
        Said("system", s.text, hidden=s.hidden)
        for s in read_messages(first(options, *_SYSTEM_KEYS))
    ]
    return ModelCall(
        model=text(body, "model"),
        inputs=system + read_messages(first(body, *_MESSAGE_KEYS)),
        tools=read_definitions(tools),
        settings=settings(options),
    )


def read_response(value: Json) -> ModelCall:
    body = decoded(value)
    if not isinstance(body, dict):
        structured = isinstance(body, list) and not all(map(_is_message, body))
        said = [_structured(body)] if structured else read_messages(body, "assistant")
        return ModelCall(reply=read_reply(said))
    counts = first(body, "usage", "usage_metadata", "usageMetadata")
    return ModelCall(
        model=text(body, "model", "model_version"),
        response_id=text(body, "id") if counts else None,
        reply=read_reply(_reply_items(body)),
        # Anthropic's own count of input tokens leaves the cache out.
        usage=read_usage(counts, cache_apart=body.get("type") == "message"),
        finish=finish_in_response(body),
    )


def asked_in(value: Json) -> str | None:
    """The user's message in what an agent or a workflow was called with."""
    given = read_arguments(value)
    if isinstance(given, dict):
        given = first(given, *_MESSAGE_KEYS, "task", "message", "query", "question")
    return _last_text(given, "user")


def answered_in(value: Json) -> str | None:
    """The answer in what an agent or a workflow returned. It is "" for a message that is empty."""
    given = decoded(value)
    if isinstance(given, dict) and "role" not in given:
        given = first(given, "messages", "output", "answer")
    return _last_text(given, "assistant")


def _last_text(value: Json, role: str) -> str | None:
    if isinstance(value, str):
        return None if is_cut(value) else joined(None, value)
    messages = value if isinstance(value, list) else [value]
    said = read_messages([message for message in messages if _is_message(message)], role)
    spoken = [message for message in said if message.role == role and not message.results]
    if not spoken or spoken[-1].hidden:
        return None
    return "" if spoken[-1].blank else spoken[-1].text


def _is_message(value: Json) -> bool:
    keys = {"role", "parts", "content", "lc", "tool_calls"}
    return isinstance(value, dict) and bool(value.keys() & keys or is_part(value))


def _reply_items(body: dict[str, Json]) -> list[Said]:
    if (choice := first_choice(body)) is not None:
        return read_messages(first(choice, "message", "content", "delta", "text"), "assistant")
    output = body.get("output")
    if isinstance(output, dict):
        output = output.get("message", output)
    if isinstance(output, (dict, list, str)) and "role" not in body:
        return read_messages(output, "assistant")
    if _is_message(body):
        return read_messages(body, "assistant")
    return [_structured(body)] if body and "error_code" not in body else []


def _structured(output: Json) -> Said:
    """An answer in JSON, unless it is the insides of a stream that a sender wrote out."""
    hidden = "object" if partly_missing(output) == "object" else wholly_missing(output)
    return Said("assistant", None if hidden else as_text(output), hidden=hidden)
