"""Reads Vercel's AI SDK up to version 6. Later versions use the GenAI conventions."""

from afterrun.collector.attributes import (
    error_message,
    first,
    mapping,
    sequence,
    settings,
    text,
    under,
)
from afterrun.collector.messages import (
    add_text,
    read_arguments,
    read_call,
    read_definitions,
    read_messages,
    read_result,
    read_run_input,
)
from afterrun.collector.steps import (
    AgentRun,
    Dialect,
    ModelCall,
    RawMessage,
    Step,
    ToolRun,
    read_usage,
)
from afterrun.model.spans import Attributes, Span

_RUNS = ("ai.generateText", "ai.streamText", "ai.generateObject", "ai.streamObject")


def read(span: Span) -> Step | None:
    attributes = span.attributes
    operation = text(attributes, "ai.operationId") or span.name
    if operation == "ai.toolCall":
        return ToolRun(
            name=text(attributes, "ai.toolCall.name") or span.name,
            call_id=text(attributes, "ai.toolCall.id"),
            arguments=read_arguments(first(attributes, "ai.toolCall.args", "ai.toolCall.input")),
            result=read_result(first(attributes, "ai.toolCall.result", "ai.toolCall.output")),
            error=error_message(span),
        )
    if operation in _RUNS:
        name = text(attributes, "ai.telemetry.functionId")
        return AgentRun(name, input=read_run_input(attributes.get("ai.prompt")))
    if operation.startswith(_RUNS):
        return _model_call(attributes)
    return None


def _model_call(attributes: Attributes) -> ModelCall:
    calls = sequence(attributes.get("ai.response.toolCalls"))
    reply = RawMessage(
        "assistant",
        reasoning=text(attributes, "ai.response.reasoning"),
        calls=[read_call(mapping(call)) for call in calls],
        blank=attributes.get("ai.response.text") == "",
    )
    add_text(reply, text(attributes, "ai.response.text", "ai.response.object"))
    return ModelCall(
        model=text(attributes, "ai.response.model", "ai.model.id"),
        provider=(text(attributes, "ai.model.provider") or "").partition(".")[0] or None,
        response_id=text(attributes, "ai.response.id"),
        inputs=read_messages(attributes.get("ai.prompt.messages")),
        reply=reply if reply.text or reply.calls or reply.blank or reply.hidden else None,
        tools=read_definitions(attributes.get("ai.prompt.tools")),
        settings=settings(attributes, "ai.settings."),
        usage=read_usage(under(attributes, "ai.usage.")),
    )


DIALECT = Dialect(
    "vercel-ai",
    read,
    "leave recordInputs and recordOutputs on in the telemetry settings",
    prefixes=("ai.", "operation.name", "resource.name"),
    metadata=("ai.telemetry.metadata", "ai.settings.context"),
    signs=(" ai.",),
)
