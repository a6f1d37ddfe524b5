"""OpenInference, as Arize Phoenix's instrumentors send it."""

from afterrun.collector.attributes import (
    count,
    error_of,
    mapping,
    number,
    sequence,
    settings,
    text,
    unflattened,
    usage,
)
from afterrun.collector.messages import read_definitions, read_messages, read_reply, result_value
from afterrun.collector.steps import AgentRun, ModelCall, Said, Step, ToolResult, ToolRun
from afterrun.model.spans import Attributes, Span
from afterrun.model.values import Json, decoded

NAME = "openinference"
PREFIXES: tuple[str, ...] = (
    "openinference.",
    "llm.",
    "tool.",
    "input.",
    "output.",
    "graph.",
    "agent.",
    "retrieval.",
    "metadata",
)
CAPTURE = "unset the OPENINFERENCE_HIDE_* variables"


def read(span: Span) -> Step | None:
    attributes = span.attributes
    match (text(attributes, "openinference.span.kind") or "").upper():
        case "LLM":
            return _model_call(attributes)
        case "TOOL":
            return _tool_run(span)
        case "AGENT" | "CHAIN":
            return AgentRun(
                name=text(attributes, "agent.name"),
                input=text(attributes, "input.value"),
                output=text(attributes, "output.value"),
            )
    return None


def _model_call(attributes: Attributes) -> ModelCall:
    def tokens(name: str) -> int | None:
        return count(attributes, f"llm.token_count.{name}")

    tools = [mapping(item).get("tool") for item in unflattened(attributes, "llm.tools")]
    return ModelCall(
        model=text(attributes, "llm.model_name", "llm.request.model_name"),
        provider=text(attributes, "llm.provider", "llm.system"),
        inputs=_messages(attributes, "llm.input_messages", "user"),
        reply=read_reply(_messages(attributes, "llm.output_messages", "assistant")),
        tools=read_definitions([mapping(tool).get("json_schema") or {} for tool in tools]),
        settings=settings(mapping(attributes.get("llm.invocation_parameters"))),
        usage=usage(
            input=tokens("prompt"),
            output=tokens("completion"),
            cache_read=tokens("prompt_details.cache_read"),
            cache_write=tokens("prompt_details.cache_write"),
            reasoning=tokens("completion_details.reasoning"),
            total=tokens("total"),
        ),
        cost_usd=number(attributes, "llm.cost.total"),
    )


def _messages(attributes: Attributes, prefix: str, role: str) -> list[Said]:
    flat = [mapping(mapping(item).get("message")) for item in unflattened(attributes, prefix)]
    return read_messages([_message(message, role) for message in flat], role)


def _message(message: dict[str, Json], role: str) -> dict[str, Json]:
    """In OpenAI's chat form."""
    parts = [mapping(item).get("message_content") for item in sequence(message.get("contents"))]
    calls = [mapping(item).get("tool_call") for item in sequence(message.get("tool_calls"))]
    if name := message.get("function_call_name"):
        calls.append({"name": name, "arguments": message.get("function_call_arguments_json")})
    # A tool_use part repeats a listed call, and the text may stand in both places.
    parts = [part for part in parts if mapping(part).get("type") != "tool_use"]
    if not any(mapping(part).get("type") == "text" for part in parts):
        parts.append(message.get("content"))
    return {
        "role": "tool" if "tool_call_id" in message else message.get("role", role),
        "content": parts[0] if len(parts) == 1 and not isinstance(parts[0], dict) else parts,
        "tool_calls": calls,
        "tool_call_id": message.get("tool_call_id"),
        "name": message.get("name"),
    }


def _tool_run(span: Span) -> ToolRun:
    attributes = span.attributes
    output = decoded(attributes.get("output.value"))
    call_id, failed = text(attributes, "tool.id", "tool_call.id"), False
    # LangChain records the message that carries the result, not the result.
    envelope = mapping(output) if mapping(output).get("type") == "tool" else {}
    if "tool_call_id" in (message := mapping(envelope.get("data")) or envelope):
        output, call_id = message.get("content"), text(message, "tool_call_id")
        failed = message.get("status") == "error"
    answered = "output.value" in attributes
    return ToolRun(
        name=text(attributes, "tool.name") or span.name,
        call_id=call_id,
        arguments=decoded(attributes.get("input.value")),
        result=ToolResult(result_value(output), failed=failed) if answered else None,
        error=error_of(span, output),
    )
