"""OpenTelemetry's GenAI semantic conventions."""

from afterrun.collector.attributes import count, error_of, number, sequence, settings, text, usage
from afterrun.collector.messages import read_definitions, read_messages, read_reply, result_value
from afterrun.collector.steps import AgentRun, ModelCall, Step, ToolResult, ToolRun, Usage
from afterrun.model.spans import Attributes, Span
from afterrun.model.values import decoded

NAME = "genai"
PREFIXES: tuple[str, ...] = ("gen_ai.", "pydantic_ai.", "logfire.", "operation.cost")
CAPTURE = (
    "set OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT=SPAN_ONLY and "
    "OTEL_SEMCONV_STABILITY_OPT_IN=gen_ai_latest_experimental"
)


def read(span: Span) -> Step | None:
    match text(span.attributes, "gen_ai.operation.name"):
        case "chat" | "generate_content" | "text_completion":
            return _model_call(span.attributes)
        case "execute_tool":
            return _tool_run(span)
        case "invoke_agent" | "invoke_workflow":
            return AgentRun(
                name=text(span.attributes, "gen_ai.agent.name"),
                tools=read_definitions(span.attributes.get("gen_ai.tool.definitions")),
            )
    return None


def _model_call(attributes: Attributes) -> ModelCall:
    outputs = attributes.get("gen_ai.output.messages")
    return ModelCall(
        model=text(attributes, "gen_ai.response.model", "gen_ai.request.model"),
        provider=text(attributes, "gen_ai.provider.name", "gen_ai.system"),
        response_id=text(attributes, "gen_ai.response.id"),
        inputs=[
            *read_messages(attributes.get("gen_ai.system_instructions"), "system"),
            *read_messages(attributes.get("gen_ai.input.messages")),
        ],
        # Further output messages are alternatives to the first, not more of the reply.
        reply=read_reply(read_messages(sequence(outputs)[:1] or outputs, "assistant")),
        tools=read_definitions(attributes.get("gen_ai.tool.definitions")),
        settings=settings(attributes, "gen_ai.request."),
        usage=_usage(attributes),
        cost_usd=number(attributes, "gen_ai.usage.cost", "operation.cost"),
    )


def _usage(attributes: Attributes) -> Usage | None:
    def tokens(*names: str) -> int | None:
        return count(attributes, *(f"gen_ai.usage.{name}" for name in names))

    return usage(
        input=tokens("input_tokens", "prompt_tokens"),
        output=tokens("output_tokens", "completion_tokens"),
        cache_read=tokens("cache_read.input_tokens", "cache_read_input_tokens"),
        cache_write=tokens("cache_write.input_tokens", "cache_creation.input_tokens"),
        reasoning=tokens("reasoning.output_tokens", "reasoning_tokens"),
        total=tokens("total_tokens"),
    )


def _tool_run(span: Span) -> ToolRun:
    attributes = span.attributes
    result = attributes.get("gen_ai.tool.call.result")
    return ToolRun(
        name=text(attributes, "gen_ai.tool.name") or span.name.removeprefix("execute_tool "),
        call_id=text(attributes, "gen_ai.tool.call.id"),
        arguments=decoded(attributes.get("gen_ai.tool.call.arguments")),
        result=None if result is None else ToolResult(result_value(result)),
        error=error_of(span, result),
    )
