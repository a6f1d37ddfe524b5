"""Reads OpenLLMetry: Traceloop's decorators, and the indexed `gen_ai.prompt.N` form of messages."""

from afterrun.collector.attributes import error_message, mapping, text, unflattened
from afterrun.collector.dialects.genai import operation
from afterrun.collector.messages import (
    read_arguments,
    read_definitions,
    read_messages,
    read_reply,
    read_result,
    read_run_input,
    read_run_output,
)
from afterrun.collector.steps import AgentRun, Dialect, ModelCall, Step, ToolRun
from afterrun.model.spans import Attributes, Span
from afterrun.model.values import Json


def read(span: Span) -> Step | None:
    attributes = span.attributes
    name = text(attributes, "traceloop.entity.name")
    given, returned = (attributes.get(f"traceloop.entity.{end}") for end in ("input", "output"))
    match kind := attributes.get("traceloop.span.kind"):
        case "tool":
            return ToolRun(
                name=name or span.name.removesuffix(".tool"),
                call_id=text(mapping(mapping(given).get("kwargs")), "tool_call_id"),
                arguments=read_arguments(given),
                result=read_result(returned),
                error=error_message(span),
            )
        case "agent" | "workflow":
            return AgentRun(
                name if kind == "agent" else None, read_run_input(given), read_run_output(returned)
            )
    prompts = _indexed(attributes, "gen_ai.prompt", "gen_ai.input.messages")
    completions = _indexed(attributes, "gen_ai.completion", "gen_ai.output.messages")
    is_chat = attributes.get("llm.request.type") in ("chat", "completion")
    if operation(span) not in ("chat", None) or not (prompts or completions or is_chat):
        return None
    # Anthropic's thinking comes as a completion of its own; other later ones are alternatives.
    replies = read_messages(completions, "assistant")
    thinking = [raw.text or "" for raw in replies if raw.role == "thinking"]
    reply = read_reply([raw for raw in replies if raw.role != "thinking"][:1])
    if reply and thinking:
        reply.reasoning = "\n".join(thinking)
    return ModelCall(
        inputs=read_messages(prompts),
        reply=reply,
        tools=read_definitions(unflattened(attributes, "llm.request.functions")),
    )


def _indexed(attributes: Attributes, prefix: str, newer_form: str) -> list[Json]:
    """Return the messages in the indexed form, or none if the span has the newer form.

    Beside the newer form, these keys are partial or left over from an earlier call.
    """
    if newer_form in attributes:
        return []
    messages = map(mapping, unflattened(attributes, prefix))
    # Some releases write an empty text as JSON.
    return [m | {"content": ""} if m.get("content") == '""' else m for m in messages]


DIALECT = Dialect(
    "openllmetry",
    read,
    "set TRACELOOP_TRACE_CONTENT=true",
    prefixes=("traceloop.",),
    metadata=("traceloop.association.properties",),
    signs=("traceloop.", "gen_ai.prompt", "gen_ai.completion", "llm.request."),
)
