"""OpenTelemetry's GenAI conventions from 1.37 on: messages with parts."""

from afterrun.collector.attributes import (
    error_message,
    first,
    has_failed,
    number,
    sequence,
    settings,
    text,
    under,
)
from afterrun.collector.messages import (
    read_arguments,
    read_definitions,
    read_inputs,
    read_messages,
    read_reply,
    read_result,
    read_run_input,
    read_run_output,
)
from afterrun.collector.steps import (
    AgentRun,
    Dialect,
    ModelCall,
    Retrieval,
    Step,
    ToolRun,
    read_usage,
)
from afterrun.model.spans import Attributes, Span
from afterrun.model.transcript import ToolDefinition
from afterrun.model.values import decoded

CAPTURE = (
    "set OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT=SPAN_ONLY and "
    "OTEL_SEMCONV_STABILITY_OPT_IN=gen_ai_latest_experimental (older instrumentations take "
    "`true` for the first, and need their logs exported too)"
)

_MODEL_OPERATIONS = ("chat", "generate_content", "text_completion")
_DETAILS = "gen_ai.client.inference.operation.details"
_ALL_MESSAGES = "pydantic_ai.all_messages"
_AGENTS_CONTENT = (
    *("gen_ai.input.messages", "gen_ai.output.messages"),
    *("gen_ai.tool.definitions", "gen_ai.agent.tools"),
)
# Google's ADK adds a span that only sums up parallel calls.
_PHANTOM_TOOL = "(merged tools)"


def operation(span: Span) -> str | None:
    """Senders older than the attribute show what a span is by its other ones."""
    attributes = span.attributes
    if named := text(attributes, "gen_ai.operation.name"):
        return "chat" if named in _MODEL_OPERATIONS else named
    if "gen_ai.tool.name" in attributes:
        return "execute_tool"
    if "embed" in f"{span.name} {attributes.get('llm.request.type')}".lower():
        return "embeddings"
    is_call = attributes.get("llm.request.type") in ("chat", "completion") or any(
        key in attributes for key in ("gen_ai.request.model", "gen_ai.input.messages")
    )
    if is_call:
        return "chat"
    # As early pydantic-ai marks an agent's run.
    return "invoke_agent" if {"agent_name", "model_name"} <= attributes.keys() else None


def read(span: Span) -> Step | None:
    attributes = span.attributes
    for event in span.events:
        if event.name == _DETAILS:
            attributes = attributes | event.attributes
    match operation(span):
        case "chat":
            return _model_call(attributes)
        case "execute_tool" if attributes.get("gen_ai.tool.name") != _PHANTOM_TOOL:
            return _tool_run(span)
        case "invoke_agent" | "invoke_workflow":
            return _agent_run(attributes, has_failed(span))
        case "retrieval":
            documents = decoded(attributes.get("gen_ai.retrieval.documents"))
            return Retrieval(text(attributes, "gen_ai.retrieval.query.text"), documents)
    return None


def _model_call(attributes: Attributes) -> ModelCall:
    outputs = attributes.get("gen_ai.output.messages")
    return ModelCall(
        model=text(attributes, "gen_ai.response.model", "gen_ai.request.model"),
        provider=text(attributes, "gen_ai.provider.name", "gen_ai.system"),
        response_id=text(attributes, "gen_ai.response.id"),
        inputs=[
            *read_inputs(attributes.get("gen_ai.system_instructions"), "system"),
            *read_inputs(attributes.get("gen_ai.input.messages")),
        ],
        # Further output messages are alternatives to the first, not more of the reply.
        reply=read_reply(read_messages(sequence(outputs)[:1] or outputs, "assistant")),
        tools=read_definitions(first(attributes, "gen_ai.tool.definitions", "gen_ai.agent.tools")),
        settings=settings(attributes, "gen_ai.request."),
        usage=read_usage(under(attributes, "llm.usage.", "gen_ai.usage.")),
        cost_usd=number(attributes, "gen_ai.usage.cost", "operation.cost"),
    )


def _agent_run(attributes: Attributes, failed: bool) -> AgentRun:
    name = text(attributes, "gen_ai.agent.name", "agent_name")
    if attributes.keys().isdisjoint(_AGENTS_CONTENT):
        # pydantic-ai leaves the messages off a model call that fails.
        return AgentRun(name, read_run_input(attributes.get(_ALL_MESSAGES)) if failed else None)
    own_report = _model_call(attributes)
    return AgentRun(
        name=name,
        input=read_run_input(attributes.get("gen_ai.input.messages")),
        output=read_run_output(attributes.get("gen_ai.output.messages")),
        tools=own_report.tools,
        own_report=own_report if own_report.reply else None,
    )


def _tool_run(span: Span) -> ToolRun:
    attributes = span.attributes
    name = text(attributes, "gen_ai.tool.name") or span.name.removeprefix("execute_tool ")
    result = read_result(first(attributes, "gen_ai.tool.call.result", "tool_response"))
    schema = decoded(attributes.get("gen_ai.tool.json_schema"))
    description = text(attributes, "gen_ai.tool.description")
    return ToolRun(
        name=name,
        call_id=text(attributes, "gen_ai.tool.call.id", "gen_ai.tool.call_id"),
        arguments=read_arguments(first(attributes, "gen_ai.tool.call.arguments", "tool_arguments")),
        result=result,
        error=error_message(span, result and result.value),
        tools=[ToolDefinition(name, description, schema)] if schema else [],
    )


DIALECT = Dialect(
    "genai",
    read,
    CAPTURE,
    prefixes=(
        *("gen_ai.", "openai.", "event_loop.", "operation.cost", "pydantic_ai.", "logfire."),
        *("model_request_parameters", "final_result", "tool_arguments", "tool_response"),
        *("model_name", "agent_name", "anthropic."),
    ),
)
